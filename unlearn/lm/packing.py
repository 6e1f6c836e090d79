"""Arrange token rows as the inputs of one forward pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unlearn.lm.attention import TreeLayout, build_additive_mask
from unlearn.lm.encoding import Row


@dataclass
class Pack:
    """A network's inputs. `paths[i][j]` is the flattened position of token j of row i.

    The last token of each row is omitted, because no prediction depends on it.
    """

    inputs: dict[str, Any]
    rows: Sequence[Row]
    paths: list[list[int]]

    @property
    def answer_positions(self) -> Tensor:
        """The positions that predict answer tokens, in row order."""
        answer_paths = (path[row.start - 1 :] for row, path in zip(self.rows, self.paths, strict=True))
        positions = [position for path in answer_paths for position in path]
        return torch.tensor(positions, device=self.inputs["input_ids"].device)


def build_tree_pack(
    rows: Sequence[Row], device: torch.device, dtype: torch.dtype, separate_subjects: bool = False
) -> Pack:
    """A prefix tree of `rows` as one unpadded sequence, in which each token attends only to its own row.

    With `separate_subjects`, rows share no position from their first subject token on, so each is editable alone.
    """
    nodes: dict[tuple[int, int, int], int] = {}  # (parent, token, owner) -> position
    paths = []
    for row_index, row in enumerate(rows):
        path = [-1]
        for depth, token in enumerate(row.ids[:-1]):
            owner = row_index if separate_subjects and depth in row.subject else -1
            path.append(nodes.setdefault((path[-1], token, owner), len(nodes)))
        paths.append(path[1:])
    mask = np.eye(len(nodes), dtype=bool)
    for position, (parent, _, _) in enumerate(nodes):
        if parent >= 0:
            mask[position] |= mask[parent]
    device_mask = torch.from_numpy(mask).to(device)
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor([[token for _, token, _ in nodes]], device=device),
        "position_ids": device_mask.sum(1)[None] - 1,
        "attention_mask": build_additive_mask(device_mask, dtype)[None, None],
        "layout": TreeLayout(paths, mask, device),
    }
    return Pack(inputs, rows, paths)


def build_padded_pack(rows: Sequence[Row], device: torch.device) -> Pack:
    """A right-padded batch, for architectures that compute incorrect logits from a tree pack."""
    padded_length = max(len(row.ids) for row in rows) - 1
    ids = torch.tensor([[*row.ids[:-1], *[0] * (padded_length + 1 - len(row.ids))] for row in rows], device=device)
    lengths = torch.tensor([len(row.ids) - 1 for row in rows], device=device)
    mask = torch.arange(padded_length, device=device) < lengths[:, None]
    paths = [
        [row_index * padded_length + index for index in range(len(row.ids) - 1)] for row_index, row in enumerate(rows)
    ]
    return Pack({"input_ids": ids, "attention_mask": mask.long()}, rows, paths)


def group_rows(rows: Sequence[Row], tokens_per_group: int) -> list[list[int]]:
    """Row indices in balanced groups of about `tokens_per_group` tokens, sorted to maximize shared prefixes."""
    sorted_indices = sorted(range(len(rows)), key=lambda index: rows[index].ids)
    token_counts = [len(rows[index].ids) for index in sorted_indices[:1]]
    for previous, row in itertools.pairwise(rows[index] for index in sorted_indices):
        token_counts.append(len(row.ids) - count_common_prefix(previous.ids, row.ids))
    total_tokens = sum(token_counts)
    group_count = -(-total_tokens // tokens_per_group)
    groups: list[list[int]] = [[] for _ in range(group_count)]
    end_offsets = itertools.accumulate(token_counts)
    for index, token_count, end_offset in zip(sorted_indices, token_counts, end_offsets, strict=True):
        midpoint = end_offset - token_count // 2
        groups[min(group_count - 1, midpoint * group_count // total_tokens)].append(index)
    return [group for group in groups if group]


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    mismatch_indices = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatch_indices, min(len(first), len(second)))
