"""A node's curves as arrays, from TensorBoard's files or from text."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuherd.agent.telemetry import tensorboard
from gpuherd.agent.telemetry.metric_logs import Series

from . import tags

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Places = NDArray[np.int64]
_BLOCK = 1 << 22


@dataclass(frozen=True)
class Curve:
    tag: str
    folder: str
    time: Array
    step: Array
    value: Array

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, part: slice | Mask) -> "Curve":
        return replace(self, time=self.time[part], step=self.step[part], value=self.value[part])

    @property
    def role(self) -> str:
        return tags.role(self.tag, self.folder)


def read(files: list[Path], node: Path) -> list[Curve]:
    """Read curves from TensorBoard's files.

    The files of one folder are one run. A later file replaces the steps that it does again.
    """
    parts: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for path in files:
        for tag, points in _read_file(path).items():
            parts[path.parent.relative_to(node).as_posix(), tag].append(points)
    curves = []
    for (folder, tag), attempts in sorted(parts.items()):
        attempts.sort(key=lambda points: points[0, 0])
        starts = [*(points[1, 0] for points in attempts[1:]), np.inf]
        kept = [points[:, points[1] < min(starts[index:])] for index, points in enumerate(attempts)]
        attempts.clear()
        time, step, value = np.concatenate(kept, axis=1)
        if (np.diff(step) < 0).any() or step[0] == step[-1] == 0:  # Counted anew in each epoch, or not at all.
            step = np.arange(1.0, len(step) + 1)
        curves.append(Curve(tag, os.fsencode(folder).decode(errors="replace"), time, step, value))
    return curves


def with_text(timed: list[Curve], series: list[Series]) -> list[Curve]:
    """Adds those from text, which have no times, unless TensorBoard has the same."""
    known = {curve.role or curve.tag for curve in timed}
    untimed = (
        Curve(
            tag,
            os.fsencode(folder).decode(errors="replace"),
            np.full(len(steps), np.nan),
            np.array(steps, float),
            np.array(values),
        )
        for folder, tag, steps, values, _ in series
    )
    return [*timed, *(curve for curve in untimed if (curve.role or curve.tag) not in known)]


def _read_file(path: Path) -> dict[str, Array]:
    """For each tag, three rows: time, step and value."""
    blocks: dict[str, list[Array]] = defaultdict(list)
    with path.open("rb") as file:
        rest = b""
        while more := file.read(max(_BLOCK, len(rest))):
            found, rest = _read_block(rest + more)
            for tag, points in found.items():
                blocks[tag].append(points)
    return {tag: np.concatenate(each, axis=1) for tag, each in blocks.items()}


def _read_block(data: bytes) -> tuple[dict[str, Array], bytes]:
    """The points in a block of records. Also returns what follows the last whole record.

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
    return {tag: each[:3, np.argsort(each[3])] for tag, each in joined.items()}, data[used:]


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
    """The curve for each role.

    Of several runs in one job, the last. Within it, validation before test, and then the most points.
    """
    chosen = {}
    for role in {curve.role for curve in curves} - {""}:
        rivals = [curve for curve in curves if curve.role == role]
        latest = {curve.tag: curve for curve in sorted(rivals, key=lambda curve: np.nan_to_num(curve.time[-1]))}
        chosen[role] = max(latest.values(), key=lambda curve: ("test" not in curve.tag.lower(), len(curve)))
    return chosen
