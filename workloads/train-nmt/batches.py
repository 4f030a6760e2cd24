"""Token-budget batches of one fixed shape, with several sentences packed into each row.

Random sentences padded to the longest are about 70% padding. Packed rows have a few percent, and a shape
that never changes lets a GPU run one compiled graph.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokens import PAD, START, Tokens
from torch import Tensor


class Batch(NamedTuple):
    """Each is [row, position]. Sentences are numbered from 1; padding is sentence 0."""

    source: Tensor
    source_position: Tensor
    source_sentence: Tensor
    target: Tensor  # the decoder's input: the labels, one place later
    target_position: Tensor
    target_sentence: Tensor
    labels: Tensor


class Place(NamedTuple):
    """Where a process is in the endless shuffled stream: all that a resume needs."""

    cursor: int = 0
    waiting: tuple[int, ...] = ()  # pairs that were drawn but have not fitted into a batch yet


def pack(lengths: NDArray[np.int64], rows: int, width: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Deal pairs, longest first, to the emptier half of the rows. Returns each one's row (or -1) and two columns.

    Placing one pair at a time would take Python longer than a fast GPU takes to train a small model on them.
    """
    room = np.full((2, rows), width)
    row_of, columns = np.full(len(lengths), -1), np.zeros((2, len(lengths)), np.int64)
    (sources, targets), (source_room, target_room), hand = lengths.T.copy(), room, max(1, rows // 2)
    # Within a hand, a pair whose source is the longer side goes to a row with more room for sources.
    order = np.argsort(-np.maximum(sources, targets), kind="stable")
    order = order[np.lexsort(((sources - targets)[order], np.arange(len(order)) // hand))]
    for start in range(0, len(order), hand):
        pairs = order[start : start + hand]
        takers = (-np.minimum(source_room, target_room)).argsort(kind="stable")[: len(pairs)]
        takers = takers[(source_room - target_room)[takers].argsort(kind="stable")]
        left = source_room[takers] - sources[pairs], target_room[takers] - targets[pairs]
        fits = np.minimum(*left) >= 0
        pairs, takers = pairs[fits], takers[fits]
        row_of[pairs] = takers
        for side in (0, 1):
            columns[side][pairs] = room[side][takers]
            room[side][takers] = left[side][fits]
    return row_of, width - columns.T


def assemble(tokens: Tokens, pairs: Sequence[int], rows: int, width: int) -> tuple[Tensor, list[int]]:
    """A Batch as one tensor of [row, field, position], which uploads in one copy, and the pairs that did not fit."""
    chosen = np.array(pairs)
    lengths = tokens.lengths[chosen].astype(np.int64)
    row_of, columns = pack(lengths, rows, width)
    fits = row_of >= 0
    fields = np.full((rows, len(Batch._fields), width), PAD, np.int32)
    flat, all_pieces = fields.ravel(), np.asarray(tokens.pieces)
    for side in (0, 1):
        length = lengths[fits, side]
        sentence = np.arange(1, len(length) + 1).repeat(length)
        position = np.arange(len(sentence)) - (length.cumsum() - length).repeat(length)
        pieces = all_pieces[tokens.starts[chosen[fits], side].repeat(length) + position]
        cells = (row_of[fits] * fields[0].size + columns[fits, side]).repeat(length) + position
        values = [pieces, position, sentence]
        if side == 1:
            values = [np.where(position == 0, START, np.roll(pieces, 1)), position, sentence, pieces]
        for field, value in enumerate(values, start=3 * side):
            flat[field * width :][cells] = value.astype(np.int32)
    return torch.from_numpy(fields), chosen[~fits].tolist()


def shuffled(tokens: Tokens, seed: int, cursor: int, stride: int) -> Iterator[NDArray[np.uint32]]:
    """Every `stride`-th pair from `cursor` on, an epoch at a time, each in a fresh order."""
    while True:
        epoch, start = divmod(cursor, len(tokens))
        order = np.arange(len(tokens), dtype=np.uint32)
        np.random.default_rng([seed, epoch]).shuffle(order)
        mine = order[start::stride]
        yield mine
        cursor += stride * len(mine)


def training_batches(
    tokens: Tokens, rows: int, width: int, seed: int, rank: int, world: int, place: Place
) -> Iterator[tuple[Tensor, Place]]:
    """This process's batches, each with the place that follows it."""
    cursor, waiting = place.cursor, list(place.waiting)
    epochs, capacity = shuffled(tokens, seed, cursor + rank, world), rows * width
    coming = next(epochs)
    while True:
        while len(coming) < capacity:
            coming = np.concatenate([coming, next(epochs)])
        # Draw until either side fills the batch. A sentence has two pieces at least, with its end.
        lengths = tokens.lengths.take(coming[: capacity // 2], axis=0)
        missing = capacity - tokens.lengths[waiting].sum(axis=0, dtype=np.int64)
        enough = min(int(lengths[:, side].cumsum(dtype=np.int64).searchsorted(missing[side])) for side in (0, 1))
        count = enough + 1 if missing.min() > 0 else 0
        waiting, coming, cursor = waiting + coming[:count].tolist(), coming[count:], cursor + count * world
        batch, waiting = assemble(tokens, waiting, rows, width)
        yield batch, Place(cursor, tuple(waiting))


def padded(sentences: Sequence[list[int]]) -> Tensor:
    """One sentence a row, for translating."""
    width = max(map(len, sentences))
    return torch.tensor([pieces + [PAD] * (width - len(pieces)) for pieces in sentences])


def unpacked(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> Batch:
    """A batch with one pair a row, for sentences of any length."""
    source, labels = padded(sources), padded(targets)
    target = padded([[START, *pieces[:-1]] for pieces in targets])
    source_position, target_position = (torch.arange(x.size(1)).expand_as(x) for x in (source, labels))
    return Batch(
        source,
        source_position,
        (source != PAD).long(),
        target,
        target_position,
        (labels != PAD).long(),
        labels,
    )
