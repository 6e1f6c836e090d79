"""List and hash a model's weight files."""

import hashlib
import json
from functools import cache
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from unlearn.errors import InputError

MODEL_FILE_NAMES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
ADAPTER_FILE_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def list_weight_files(source: str, file_names: tuple[str, ...] = MODEL_FILE_NAMES) -> list[Path]:
    """The files that Transformers or peft would load, downloaded from the hub if necessary."""
    for file_name in file_names:
        if path := cached_file(source, file_name, _raise_exceptions_for_missing_entries=False):
            if not file_name.endswith(".json"):
                return [Path(path)]
            indexed_names = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            return [Path(cached_file(source, name)) for name in indexed_names]
    raise InputError(f"Cannot load the model '{source}': it has no {file_names[0]}.")


def hash_file(path: Path) -> str:
    """The SHA-256 digest of `path`, cached until its size or modification time changes."""
    status = path.stat()
    return _hash_file_version(path, status.st_size, status.st_mtime_ns)


@cache
def _hash_file_version(path: Path, _size: int, _mtime_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
