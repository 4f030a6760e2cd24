"""Batches of one fixed shape, with several examples packed into each row.

Positions start again at each example. From that, transformers builds a mask that keeps the examples apart.
A long example has a row of its own. Batches are wide enough for it, but the model reads only what a row needs.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import lru_cache
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokens import Tokens
from torch import Tensor

NO_LABEL = -100
NARROWEST_ROW = 512  # narrower ones would end in more padding
WIDEST_SHARED_ROW = 1024  # masked attention costs by the row and not by the example
MOST_BATCH_TOKENS, FEWEST_STEPS = 8192, 100


class Batch(NamedTuple):
    ids: Tensor  # [row, position], as are the next two
    positions: Tensor
    labels: Tensor  # the next token, where that belongs to an answer
    lengths: Tensor  # of each row, without its padding


def row_width(longest: int, max_length: int, packed: bool) -> int:
    """Of the rows that hold no long example."""
    return min(max_length, WIDEST_SHARED_ROW, max(NARROWEST_ROW * packed, longest + -longest % 64))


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
        self.widths = [max(width, 1 + sum(lengths[index] for index in row)) for row in self.examples]
        self.widest = max(self.widths)

    def __len__(self) -> int:
        return len(self.examples)

    def most_answers(self) -> int:
        """The most tokens with a label that any row has."""
        counts = np.add.reduceat(self.tokens.is_answer, self.tokens.ends - self.tokens.lengths, dtype=np.int64)
        return max(int(counts[row].sum()) for row in self.examples)

    def rows_per_step(self, batch_tokens: int, rows_to_train: float) -> int:
        """Unless BATCH_TOKENS says, a power of two that leaves enough steps to learn in."""
        usual = median_low(self.widths)
        if batch_tokens:
            return max(1, batch_tokens // usual)
        most = max(1, min(MOST_BATCH_TOKENS // usual, int(rows_to_train / FEWEST_STEPS)))
        return 1 << most.bit_length() - 1

    def batch(self, rows: Sequence[int]) -> tuple[Batch, int]:
        """With the number of its tokens that are not padding."""
        ids, positions, labels = np.zeros((3, len(rows), self.widest), np.int64)
        labels[:], lengths = NO_LABEL, np.zeros(len(rows), np.int64)
        for at, row in enumerate(rows):
            end = 0
            for index in self.examples[row]:
                tokens, is_answer = self.tokens[index]
                cells, end = slice(end, end + len(tokens) - 1), end + len(tokens) - 1
                ids[at, cells], positions[at, cells] = tokens[:-1], np.arange(len(tokens) - 1)
                labels[at, cells] = np.where(is_answer[1:], tokens[1:], NO_LABEL)
            lengths[at] = end
        return Batch(*map(torch.from_numpy, (ids, positions, labels, lengths))), int(lengths.sum())

    def training_batch(self, number: int, rows: int, seed: int) -> tuple[Batch, int]:
        """A batch depends on its number alone, so a resume needs only the step. Epochs follow with no gap."""
        places = range(number * rows, (number + 1) * rows)
        return self.batch([shuffled(len(self), seed, place // len(self))[place % len(self)] for place in places])
