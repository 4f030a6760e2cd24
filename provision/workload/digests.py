"""Name the caller's files by content, reading only those that have been touched since the last time.

Each pass streams from one packed list to the next, so that a folder's size hardly shows in memory.
"""

import contextlib
import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.manifest import Entry, Manifest
from gpuherd.core.home import home_folder, write_atomically

from ..progress import QUIET, Meter, Sink

Found = tuple[str, os.stat_result]
Row = list[Any]
"""Path, mode, size, modification time, change time, and a file's digest if it is known."""
_SETTLING_NS = 2 * 10**9
"""A file can change again within one tick of a coarse clock, so the digest of a younger one is not kept."""


def describe(folder: Path, key: Path, found: Iterable[Found], with_times: bool, sink: Sink = QUIET) -> Manifest:
    """The manifest of these files.

    `found` comes depth first and by name. It is gone through to its end before any file is read.
    """
    kept = home_folder("cache", "digests") / manifest.digest(os.fsencode(key))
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
                digest = manifest.name_of(manifest.hash_file(f"{folder}/{row[0]}", advance=meter.advance))
                row[4:] = row[4] if row[4] < settled else None, digest
            yield row

    rows: Iterable[Row] = read(manifest.unpack(manifest.pack(listed())))
    if worth_keeping:
        write_atomically(kept, packed := manifest.pack(rows))
        rows = manifest.unpack(packed)
    return Manifest(manifest.pack(_entry(folder, row, with_times) for row in rows))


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
        yield old if old and old[:5] == row else [*row, ""]
        if old and old[0] == path:
            old = next(known, None)


def _entry(folder: Path, row: Row, with_times: bool) -> Entry:
    path, mode, size, mtime, _, digest = row
    if stat.S_ISREG(mode):
        mode = stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)
        return Entry(path, digest, size, mode, mtime // 10**9 if with_times else 0)
    if stat.S_ISDIR(mode):
        return Entry(path, "", 0, stat.S_IFDIR | 0o755, 0)
    link = folder / path
    return Entry(path, os.path.relpath(os.path.realpath(link), link.parent), 0, stat.S_IFLNK, 0)
