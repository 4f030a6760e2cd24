"""Whether a job that was started again has gone on from what it saved, or has done the same work over again.

It has gone on if it read a file that its last turn wrote, before writing to that file. It may also keep its
checkpoint somewhere else, so its log and the names of its files have a say as well.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
from pathlib import Path
from typing import Iterable, TypedDict

from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..system import disk
from ..telemetry import saved_work

_COUNTER = re.compile(rb"(?<![a-z])(epoch|step|iter|iteration|batch|fold|trial)\W{0,3}(\d+)", re.I)
_MOST_COUNTS = 50
_MOST_LOG_BYTES = 16 << 20
_MOST_WATCHED = 4096
_IN_ACCESS, _IN_MODIFY, _IN_CLOSE, _IN_ONESHOT = 0x1, 0x2, 0x18, 0x80000000
_USED = _IN_ACCESS | _IN_CLOSE
"""A file that is mapped into memory gives no sign of being read, other than being closed."""


class Turn(TypedDict, total=False):
    """What a job did between one start and the next."""

    version: int
    written: list[str]
    """The files that it saved, the newest first."""
    counts: list[str]
    """The first epochs and steps that its log names."""


class FirstUse:
    """Tells whether any of some files is read, on this machine, before it is written to."""

    def __init__(self, paths: Iterable[str]) -> None:
        library = ctypes.CDLL(None)
        self._events = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = ctypes.c_uint32(_USED | _IN_MODIFY | _IN_ONESHOT)
        watches = [library.inotify_add_watch(self._events, os.fsencode(path), mask) for path in paths]
        self._is_complete = self._events >= 0 and all(watch >= 0 for watch in watches)

    def none_was_read(self) -> bool:
        """False also if that is not known. It can be asked once."""
        if self._events < 0:
            return False
        events = b""
        with contextlib.suppress(BlockingIOError):
            events = os.read(self._events, 64 * _MOST_WATCHED)
        os.close(self._events)
        return self._is_complete and not any(mask & _USED for _, mask, _, _ in struct.iter_unpack("iIII", events))


def counts_in(log: Path, offset: int) -> list[str]:
    """Such as `epoch 1 step 200`, for the first lines from `offset` on that name any, each once."""
    text = b""
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(offset)
        text = file.read(_MOST_LOG_BYTES)
    found: dict[str, None] = {}
    for line in text.splitlines():
        if counters := _COUNTER.findall(line):
            found[" ".join(f"{word.decode().lower()} {number.decode()}" for word, number in counters)] = None
        if len(found) == _MOST_COUNTS:
            break
    return list(found)


class RepeatWatch:
    """Follows one turn of a job on its first node."""

    def __init__(self, job: JobFolder) -> None:
        self.job, self._record, self._log = job, job.folder / "turn.json", job.folder / "log.txt"
        self._last = disk.read_record(self._record, Turn)
        self._before = saved_work.stamps(job)
        self._logged = self._log.stat().st_size if self._log.exists() else 0
        self._first_use: FirstUse | None = None

    def script_starts(self) -> None:
        """To be called after the set-up, which itself reads the saved files to copy them."""
        if self._first_use is None and self._last.get("written"):
            saved = results.saved(self.job)
            self._first_use = FirstUse(saved[path][0] for path in self._last["written"] if path in saved)

    def made_progress(self) -> bool:
        """Whether the turn has saved something, and has not repeated the last. To be called once, at its end."""
        after = saved_work.stamps(self.job)
        written = [path for path, stamp in after.items() if stamp != self._before.get(path)]
        written.sort(key=lambda path: after[path][1], reverse=True)
        turn = Turn(version=1, written=written[:_MOST_WATCHED], counts=counts_in(self._log, self._logged))
        if written:
            with contextlib.suppress(OSError):
                disk.write_json(self._record, turn)
        if after == self._before:
            return False
        if not (self._first_use and self._first_use.none_was_read()):
            return True
        pairs = list(zip(turn["counts"], self._last.get("counts", [])))
        if any(now != then for now, then in pairs):
            return True
        counted_alike = len(pairs) > 1
        return not counted_alike and bool(after.keys() - self._before.keys())
