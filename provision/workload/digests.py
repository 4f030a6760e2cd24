"""Name the caller's files by content, reading only those that have been touched since the last time.

Each pass streams from one packed list to the next, so that a folder's size hardly shows in memory.
"""

import contextlib
import itertools
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol import credentials, manifest
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.core.home import home_folder, write_atomically

from ..progress import QUIET, Meter, Sink

Found = tuple[str, os.stat_result]
Row = list[Any]
"""Path, mode, size, modification time, change time, a file's digest if it is known, and whether it holds secrets."""
_ROW_VERSION = b"2"
_UNPACKED_ROWS = 20_000
"""So many take little memory as they are, and packing them would only take time."""
_SETTLING_NS = 2 * 10**9
"""A file can change again within one tick of a coarse clock, so the digest of a younger one is not kept."""


def describe(
    folder: Path,
    key: Path,
    found: Iterable[Found],
    with_times: bool,
    sink: Sink = QUIET,
    is_public: Callable[[Path], bool] = lambda file: False,
) -> Iterator[Entry]:
    """The entries of a manifest for these files.

    `found` comes depth first and by name. It is gone through to its end before this returns or any file is read.
    `is_public` is asked about each file that looks like a secret.
    """
    kept = home_folder("cache", "digests") / manifest.digest(_ROW_VERSION + os.fsencode(key))
    meter, settled, worth_keeping = Meter("Reading", sink), time.time_ns() - _SETTLING_NS, False

    def listed() -> Iterator[Row]:
        nonlocal worth_keeping
        for row in _recall(found, _kept_rows(kept)):
            if stat.S_ISREG(row[1]) and not row[5]:
                meter.expect(row[2])
                worth_keeping |= row[4] < settled
            yield row

    def read(rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if stat.S_ISREG(row[1]) and not row[5]:
                row[4:] = row[4] if row[4] < settled else None, *_examine(f"{folder}/{row[0]}", row[2], meter)
            yield row

    rows: Iterable[Row] = read(_collected(listed()))
    if worth_keeping:
        write_atomically(kept, packed := manifest.pack(rows))
        rows = manifest.unpack(packed)
    return (_entry(folder, row, with_times, is_public) for row in rows)


def _collected(rows: Iterator[Row]) -> Iterator[Row]:
    """The same rows, all of which have been made by the time that this returns."""
    first = list(itertools.islice(rows, _UNPACKED_ROWS))
    return itertools.chain(first, manifest.unpack(manifest.pack(rows)))


def _examine(path: str, size: int, meter: Meter) -> tuple[str, bool]:
    """A file's digest, and whether it holds secrets."""
    content = bytearray()

    def look(data: bytes) -> None:
        meter.advance(len(data))
        if size <= credentials.LARGEST_KEY_FILE:
            content.extend(data)

    digest = manifest.name_of(manifest.hash_file(path, look=look))
    return digest, credentials.is_secret_file(path, bytes(content))


def _kept_rows(kept: Path) -> Iterator[Row]:
    with contextlib.suppress(OSError, ValueError, zlib.error):
        yield from manifest.unpack(kept.read_bytes())


def _recall(found: Iterable[Found], known: Iterator[Row]) -> Iterator[Row]:
    """Rows for the files, with the digests that are known.

    Both are in the same order, so they are read side by side.
    """
    old = next(known, None)
    for path, status in found:
        while old and old[0] != path and old[0].split("/") < path.split("/"):
            old = next(known, None)
        row = [path, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        yield old if old and old[:5] == row else [*row, "", False]
        if old and old[0] == path:
            old = next(known, None)


def _entry(folder: Path, row: Row, with_times: bool, is_public: Callable[[Path], bool]) -> Entry:
    path, mode, size, mtime, _, digest, holds_secrets = row
    if stat.S_ISREG(mode):
        mode = stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)
        if holds_secrets and not is_public(folder / path):
            mode = manifest.SECRET_MODE
        return Entry(path, digest, size, mode, mtime // 10**9 if with_times else 0)
    if stat.S_ISDIR(mode):
        return Entry(path, "", 0, stat.S_IFDIR | 0o755, 0)
    link = folder / path
    return Entry(path, os.path.relpath(os.path.realpath(link), link.parent), 0, stat.S_IFLNK, 0)
