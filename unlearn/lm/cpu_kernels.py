"""Faster, numerically equivalent matrix multiplication on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class _OneDnnLinearMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and args[0].dtype == args[1].dtype == torch.float32:
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


class _Float32MatmulMode(TorchDispatchMode):
    MATMUL_OPS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in self.MATMUL_OPS and args[0].dtype == torch.bfloat16 and "out" not in (kwargs or {}):
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


def use_fast_matmul(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A context manager for a forward or backward pass through weights of `dtype` on `device`."""
    if device.type != "cpu":
        return nullcontext()
    if dtype == torch.bfloat16:
        # Without AVX-512 BF16, PyTorch's bf16 matmul is dozens of times slower. Both kernels accumulate in float32.
        return nullcontext() if cpu_has_bf16() else _Float32MatmulMode()
    # PyTorch's default for float32, MKL, runs at half of oneDNN's speed on AMD processors.
    is_inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnnLinearMode() if is_inference and has_avx512 else nullcontext()
