"""Find where a log's last lines begin, reading only its end."""

from __future__ import annotations

from typing import Callable

_BLOCK = 1 << 16


def offset(size: int, lines: int, read: Callable[[int, int], bytes]) -> int:
    """Where the last `lines` begin.

    `read` takes a start and a length. At most 64 kB a line are shown, since a progress bar's has no end.
    """
    if not lines:
        return size
    end, least = size - 1, max(0, size - lines * _BLOCK)  # The last byte ends a line, or is part of one.
    while end > least:
        start = max(least, end - _BLOCK)
        data = read(start, end - start)
        if data.count(b"\n") >= lines:
            return start + len(data.rsplit(b"\n", lines)[0]) + 1
        lines, end = lines - data.count(b"\n"), start
    return least
