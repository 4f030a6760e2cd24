"""A node's curves as arrays, and a faster way to decode TensorBoard's files than the agent has."""

import os
from array import array
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuherd.agent.telemetry import metric_names, tensorboard
from gpuherd.agent.telemetry.run_reader import RunMetrics

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Places = NDArray[np.int64]


@dataclass(frozen=True)
class Curve:
    tag: str
    folder: str
    time: Array
    """NaN unless it is TensorBoard's."""
    step: Array
    value: Array

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, part: slice | Mask) -> "Curve":
        return replace(self, time=self.time[part], step=self.step[part], value=self.value[part])

    @property
    def role(self) -> str:
        return metric_names.role(self.tag)


def of_run(run: RunMetrics) -> list[Curve]:
    found = []
    for name, (folder, series, _) in run.curves.items():
        time = np.frombuffer(series.times) if series.times else np.broadcast_to(np.nan, len(series))
        tag, folder = (os.fsencode(text).decode(errors="replace") for text in (name, folder))
        found.append(Curve(tag, folder, time, np.frombuffer(series.steps), np.frombuffer(series.values)))
    return found


def decode_events(data: bytes) -> tuple[dict[str, tensorboard.Points], int]:
    """As `tensorboard.points`."""
    blocks, used = _read_block(data)
    found = {}
    for tag, (times, steps, values) in blocks.items():
        rising = bool((np.diff(steps) > 0).all())
        found[tag] = tensorboard.Points(_plain(values), _plain(steps), _plain(times), rising)
    return found, used


def _plain(numbers: Array) -> "array[float]":
    return array("d", numbers.tobytes())


def _read_block(data: bytes) -> tuple[dict[str, Array], int]:
    """For each tag in a block of records, three rows: time, step and value. Also where the last whole record ends.

    A week of training is millions of records, nearly all plain: a time, a step, a tag and a float, in that order.
    Only the first of each tag is parsed. The others have the same bytes between step and float, and are read as arrays.
    """
    raw = np.frombuffer(data + bytes(256), np.uint8)
    starts, others, used = _sort_out(data, raw)
    ends = starts + raw[starts - tensorboard.HEADER]
    digits = sliding_window_view(raw, 8)[starts + 10]
    count = np.argmax(digits < 0x80, axis=1) + 1
    steps = np.zeros(len(starts))
    for place in range(count.max(initial=0)):
        steps += (digits[:, place] & 0x7F) * (place < count) * 128.0**place
    times = sliding_window_view(raw, 8)[starts + 1].view("<f8")[:, 0]
    values = sliding_window_view(raw, 4)[ends - 4].view("<f4")[:, 0]
    points, middles = np.array([times, steps, values, starts]), starts + 10 + count

    parts: dict[str, list[Array]] = defaultdict(list)
    for size in np.unique(sizes := ends - 4 - middles):
        rows = np.flatnonzero(sizes == size)
        labels = sliding_window_view(raw, size)[middles[rows]].view(f"S{size}")[:, 0]
        while len(rows):
            alike, found = labels == labels[0], tensorboard.scalars(data[starts[rows[0]] : ends[rows[0]]])
            if len(found) == 1 and labels[0][:1] == b"\x2a" and labels[0].endswith(found[0].tag.encode() + b"\x15"):
                parts[found[0].tag].append(points[:, rows[alike]])
            else:
                others += zip(starts[rows[alike]].tolist(), ends[rows[alike]].tolist(), strict=True)
            rows, labels = rows[~alike], labels[~alike]
    parsed = defaultdict(list)
    for start, end in others:
        for scalar in tensorboard.scalars(data[start:end]):
            parsed[scalar.tag].append((scalar.time, scalar.step, scalar.value, start))
    for tag, each in parsed.items():
        parts[tag].append(np.array(each).T)
    joined = {tag: np.concatenate(each, axis=1) for tag, each in parts.items()}
    return {tag: each[:3, np.argsort(each[3])] for tag, each in joined.items()}, used


def _sort_out(data: bytes, raw: NDArray[np.uint8]) -> tuple[Places, list[tuple[int, int]], int]:
    """Where the messages that look plain start, where the others start and end, and where the last record ends."""
    heads = np.flatnonzero(raw[tensorboard.HEADER : len(data)] == 0x09)
    lengths = sliding_window_view(raw, 8)[heads].view("<i8")[:, 0]
    short = (lengths > 22) & (lengths < 256)
    heads, ends = heads[short], heads[short] + tensorboard.HEADER + lengths[short]
    likely = (
        (ends + tensorboard.FOOTER <= len(data))
        & (raw[heads + tensorboard.HEADER + 9] == 0x10)
        & (raw[ends - 5] == 0x15)
    )
    heads, following = heads[likely], ends[likely] + tensorboard.FOOTER
    # Such bytes can also lie inside a picture. They count only where the records before them lead.
    last_in_row = np.flatnonzero(following != np.append(heads[1:], -1))
    plain, others, at = np.zeros(len(heads), bool), [], 0
    while True:
        first = heads.searchsorted(at)
        if first < len(heads) and heads[first] == at:
            last = last_in_row[np.searchsorted(last_in_row, first)]
            plain[first : last + 1], at = True, int(following[last])
        elif record := next(tensorboard.records(data, at), None):
            others.append(record)
            at = record[1] + tensorboard.FOOTER
        else:
            return heads[plain] + tensorboard.HEADER, others, at


def by_role(curves: list[Curve]) -> dict[str, Curve]:
    """The curve for each role: of validation before test data, with times before one without, and then the longest."""

    def merit(curve: Curve) -> tuple[object, ...]:
        said = metric_names.meaning(curve.tag)
        plain = -len(said.measure) if curve.role in ("bleu", "accuracy") else 0
        return said.split != metric_names.TEST, plain, bool(np.isfinite(curve.time[-1])), len(curve)

    return {curve.role: curve for curve in sorted(curves, key=merit) if curve.role}
