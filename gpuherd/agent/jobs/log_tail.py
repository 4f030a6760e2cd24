"""Find where a log's last lines begin, reading only its end."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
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


def last_line(job_folder: Path) -> str:
    """The last thing that a job's script printed, or else its set-up."""
    for name in ("log.txt", "setup.txt"):
        with contextlib.suppress(OSError, IndexError), (job_folder / name).open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - (1 << 14)))
            return log.read().decode(errors="replace").strip().splitlines()[-1][:200]
    return ""
