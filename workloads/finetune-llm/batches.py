"""Batches of one fixed shape, with several examples packed into each row.

Positions start again at each example. From that, transformers builds a mask that keeps the examples apart.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokens import Tokens
from torch import Tensor

NO_LABEL = -100
NARROWEST_ROW = 512  # narrower ones would end in more padding
MOST_BATCH_TOKENS, FEWEST_STEPS = 8192, 100


class Batch(NamedTuple):
    """Each is [row, position]."""

    ids: Tensor
    positions: Tensor
    labels: Tensor  # the next token, where that belongs to an answer


def row_width(longest: int, max_length: int, packed: bool) -> int:
    """No wider than needed, since attention costs by the row and not by the example."""
    return min(max_length, max(NARROWEST_ROW * packed, longest + -longest % 64))


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The examples of each row: longest first, each into the fullest row that has room for it."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # what is left of each row, in order
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect_left(spaces, (lengths[index], 0))
        left, row = spaces.pop(at) if at < len(spaces) else (room, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        insort(spaces, (left - lengths[index], row))
    return rows


@lru_cache(maxsize=2)
def shuffled(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Rows:
    def __init__(self, tokens: Tokens, width: int, packed: bool) -> None:
        self.tokens, self.width = tokens, width
        # An example's last token is only a label. Every row keeps one cell of padding, because transformers
        # drops the mask for a batch with no boundary in it, and compiled code must always get one.
        lengths = (tokens.lengths - 1).tolist()
        self.examples = pack(lengths, width - 1) if packed else [[index] for index in range(len(tokens))]

    def __len__(self) -> int:
        return len(self.examples)

    def rows_per_step(self, batch_tokens: int, rows_to_train: float) -> int:
        """Unless BATCH_TOKENS says, a power of two that leaves enough steps to learn in."""
        if batch_tokens:
            return max(1, batch_tokens // self.width)
        most = max(1, min(MOST_BATCH_TOKENS // self.width, int(rows_to_train / FEWEST_STEPS)))
        return 1 << most.bit_length() - 1

    def batch(self, rows: Sequence[int]) -> tuple[Batch, int]:
        """With the number of its tokens that are not padding."""
        ids, positions, labels = np.zeros((3, len(rows), self.width), np.int64)
        labels[:], count = NO_LABEL, 0
        for at, row in enumerate(rows):
            end = 0
            for index in self.examples[row]:
                tokens, is_answer = self.tokens[index]
                cells, end = slice(end, end + len(tokens) - 1), end + len(tokens) - 1
                ids[at, cells], positions[at, cells] = tokens[:-1], np.arange(len(tokens) - 1)
                labels[at, cells] = np.where(is_answer[1:], tokens[1:], NO_LABEL)
            count += end
        return Batch(*map(torch.from_numpy, (ids, positions, labels))), count

    def training_batch(self, number: int, rows: int, seed: int) -> tuple[Batch, int]:
        """A batch depends on its number alone, so a resume needs only the step. Epochs follow with no gap."""
        places = range(number * rows, (number + 1) * rows)
        return self.batch([shuffled(len(self), seed, place // len(self))[place % len(self)] for place in places])
