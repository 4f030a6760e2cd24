"""Recognise what a killed writer has left. Its file is closed like any other, so only the size gives it away.

Entries are those of a file set's index.
"""

from __future__ import annotations

import os
import re

from ..jobs.results import Listing, only_grows
from ..protocol.store_records import StoredFile

PARTIAL = ".partial"
"""Added to the name of a file that looks cut short, so that the whole one keeps its own."""
_ONE_WRITE = 1 << 16


def _much_smaller(size: int, than: StoredFile) -> bool:
    return bool(than["stamp"][0] > _ONE_WRITE and size < 0.9 * than["stamp"][0])


def cut_short(old: StoredFile, inode: int, size: int) -> bool:
    """Whether a file that was whole has shrunk where it stood."""
    if not old["whole"] or old["inode"] != inode or size >= old["stamp"][0]:
        return False
    return bool(old.get("seen_open") or size == 0 or _much_smaller(size, old))


def deleted_too_soon(files: dict[str, StoredFile], listing: Listing) -> set[str]:
    """The files that are gone, and succeeded only by much smaller ones with another number in their names."""
    gone = {path: _series(path) for path in files.keys() - listing.keys() if files[path]["whole"]}
    largest: dict[str, int] = {}
    for path, (_, status) in listing.items() if gone else ():
        series = _series(path)
        largest[series] = max(largest.get(series, 0), status.st_size)
    return {path for path, series in gone.items() if series in largest and _much_smaller(largest[series], files[path])}


def _series(path: str) -> str:
    return re.sub(r"\d+", "0", path)


def better_in_store(files: dict[str, StoredFile], listing: Listing) -> list[str]:
    """The paths of which the store has a whole version and the node has not."""

    def torn(path: str, status: os.stat_result) -> bool:
        return path in files and not only_grows(path) and cut_short(files[path], status.st_ino, status.st_size)

    return sorted(
        {path for path, (_, status) in listing.items() if torn(path, status)} | deleted_too_soon(files, listing)
    )
