"""Read the scalars in TensorBoard event files, with no TensorFlow and no protobuf library.

A file is a run of records: a length, its checksum, an `Event` message and that one's checksum.
"""

from __future__ import annotations

import functools
import operator
import re
import struct
from array import array
from typing import Iterator, NamedTuple

HEADER, FOOTER = 12, 4
_MAYBE_HEADER = re.compile(rb"(?=[^\0].{3}\0{4}|\0[^\0].{2}\0{4})", re.DOTALL)
_PLAIN = re.compile(rb"\x09.{8}\x10([\x80-\xff]{,8}[\0-\x7f])(\x2a.{,200}\x15).{4}", re.DOTALL)
"""A message with a time, a step, a label that ends in its tag, and a float."""
_FLOAT, _DOUBLE = struct.Struct("<f").unpack_from, struct.Struct("<d").unpack_from
_TENSOR_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e"}


class Scalar(NamedTuple):
    tag: str
    time: float
    step: int
    value: float


class Points(NamedTuple):
    """Those of one tag, in the order in which they were logged."""

    values: array[float]
    steps: array[float]
    times: array[float]
    rising: bool
    """Whether each step is higher than the one before."""


def is_event_file(name: str) -> bool:
    return "tfevents" in name.rpartition("/")[2]


@functools.lru_cache(maxsize=4096)
def _length(header: bytes) -> int:
    """The length in a record's header. Zero unless its checksum, a masked CRC-32C, is right."""
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    length, checksum = struct.unpack("<QI", header)
    return int(length) if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == checksum else 0


def records(data: bytes, at: int = 0) -> Iterator[tuple[int, int]]:
    """Where each whole message starts and ends. `data` may begin or end in mid-record, or have a damaged stretch."""
    last = len(data) - FOOTER
    while at + HEADER <= last:
        start = at + HEADER
        end = start + _length(data[at:start])
        if end > last:
            return
        if start < end:
            yield start, end
            at = end + FOOTER
        else:
            found = _MAYBE_HEADER.search(data, at + 1)
            at = found.start() if found else last


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value - (value >> 63 << 64), at + count + 1
    raise ValueError("a number has no end")


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """A protobuf message's field numbers, each with its bytes."""
    at = 0
    while at < len(data):
        key, start = _varint(data, at)
        if key & 7 == 0:
            at = _varint(data, start)[1]
        elif key & 7 == 2:
            size, start = _varint(data, start)
            at = start + abs(size)
        else:
            at = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[start:at]


def _tensor(data: bytes) -> float | None:
    """A tensor's one value. TensorFlow 2 and Keras store a scalar as a tensor with no shape."""
    fields = dict(_fields(data))
    layout = _TENSOR_FORMATS.get(_varint(fields.get(1, b"\0"), 0)[0])
    content = fields.get(4) or fields.get(5) or fields.get(6)
    return struct.unpack(layout, content)[0] if layout and content and not fields.get(2) else None


def scalars(message: bytes) -> list[Scalar]:
    """Those of one `Event`. Images, histograms, text and damaged messages have none."""
    found = []
    try:
        event = dict(_fields(message))
        (time,), step = struct.unpack("<d", event.get(1, bytes(8))), _varint(event.get(2, b"\0"), 0)[0]
        for _, entry in _fields(event.get(5, b"")):
            fields = dict(_fields(entry))
            value = struct.unpack("<f", fields[2])[0] if 2 in fields else _tensor(fields.get(8, b""))
            if value is not None:
                found.append(Scalar(fields.get(1, b"").decode(errors="replace"), time, step, float(value)))
    except (ValueError, struct.error):
        return []
    return found


def points(data: bytes) -> tuple[dict[str, Points], int]:
    """The points of each tag in some records, and where the last whole record ends.

    Nearly all messages are plain. Only the first with each label is parsed, since the others have the same tag.
    """
    by_tag: dict[str, tuple[list[float], list[float], list[float]]] = {}
    by_label: dict[bytes, tuple[list[float], list[float], list[float]]] = {}
    end = -FOOTER
    for start, end in records(data):
        plain = _PLAIN.fullmatch(data, start, end)
        if plain and (known := by_label.get(plain[2])):
            step = 0
            for byte in reversed(plain[1]):
                step = step << 7 | byte & 0x7F
            known[0].append(_FLOAT(data, end - 4)[0])
            known[1].append(step)
            known[2].append(_DOUBLE(data, start + 1)[0])
            continue
        parsed = scalars(data[start:end])
        for scalar in parsed:
            values, steps, times = by_tag.setdefault(scalar.tag, ([], [], []))
            values.append(scalar.value)
            steps.append(scalar.step)
            times.append(scalar.time)
        if plain and len(parsed) == 1 and plain[2].endswith(parsed[0].tag.encode() + b"\x15"):
            by_label[plain[2]] = by_tag[parsed[0].tag]
    found = {}
    for tag, (values, steps, times) in by_tag.items():
        rising = all(map(operator.lt, steps, steps[1:]))
        found[tag] = Points(array("d", values), array("d", steps), array("d", times), rising)
    return found, end + FOOTER
