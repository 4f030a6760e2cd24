"""Notice a job that shows nothing new, and tell one that computes from one that is stuck.

A job that waits in a collective keeps its GPUs and a core for each of them busy, so it never looks idle. But the kernel
that waits only polls a flag: it leaves the card's memory alone and draws little power.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.errors import HerdError
from ..protocol.records import JobDescription
from ..system import load, processes, sockets
from ..telemetry import readings

REPORTED_AFTER = 1800.0
"""Seconds. Where the job has a shorter `hang_timeout`, it is half of that."""
ENDED_AFTER = 3600.0
"""Seconds without output or work, for a job on a priced node that sets no `hang_timeout`."""
_NEVER = float("inf")
_OWN_LINE = re.compile(rb"gpuherd: .*\n")
_MOST_OWN_BYTES = 1 << 16
_SPINNING_PERCENT = 95
_WORKING_POWER = 0.3
"""Of a card's limit. An H100 draws 18% while a kernel polls, and 37% for arithmetic that stays in its registers."""
_WORKING_WATTS = 50
"""A small card draws more than that share of its limit for just being awake."""


class Patience(NamedTuple):
    """The seconds after which a job is reported or ended."""

    reported: float
    silent: float
    """Ended, if it has shown nothing new for so long."""
    stuck: float
    """Ended, if it has done no work either."""

    @classmethod
    def of(cls, about: JobDescription) -> Patience:
        asked = about.get("hang_timeout")
        if asked is None and about["hourly_usd"]:
            return cls(REPORTED_AFTER, _NEVER, ENDED_AFTER)
        return cls(min(REPORTED_AFTER, (asked or _NEVER) / 2), asked or _NEVER, _NEVER)

    def verdict(self, silent: float, idle: float) -> HerdError | None:
        """Why a job must end that has shown nothing for `silent` seconds, and done no work for `idle`."""
        if silent >= self.silent:
            cause = f"The job has probably hung: it wrote no log line, file or metric for {silent:.0f} seconds."
            remedy = "If it was at work, raise `hang_timeout` in workload.yaml."
        elif min(silent, idle) >= self.stuck:
            cause = f"The job has hung: for {min(silent, idle) / 60:.0f} minutes it wrote nothing and did no work."
            remedy = "If it is meant to wait for so long, set `hang_timeout` in workload.yaml."
        else:
            return None
        return HerdError(cause, f"{remedy} To go on: {fab('resume')}", "hung")


class Log:
    """What the job itself adds to its log. gpuherd's own lines there are no sign of life."""

    def __init__(self, path: Path) -> None:
        self.path, self._size = path, 0

    def has_grown(self) -> bool:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            before, self._size = self._size, os.fstat(file.fileno()).st_size
            if not 0 <= self._size - before <= _MOST_OWN_BYTES:
                return True
            return bool(_OWN_LINE.sub(b"", os.pread(file.fileno(), self._size - before, before)))
        return False


class Card(NamedTuple):
    """A reading of a GPU. None is a figure that it does not give."""

    percent: float | None
    memory_percent: float | None
    """The part of the time in which its memory was read or written."""
    watts: float | None
    watts_limit: float | None

    @property
    def rests(self) -> bool:
        return self.percent is not None and self.percent < load.GPU_PERCENT

    @property
    def spins(self) -> bool:
        if self.watts and self.watts_limit and self.watts >= max(_WORKING_WATTS, _WORKING_POWER * self.watts_limit):
            return False
        return (self.percent or 0) >= _SPINNING_PERCENT and self.memory_percent == 0


def is_work(cards: list[Card], cores: list[float], bytes_a_second: float) -> bool:
    """Whether a job computes. `cores` has the load of each of its processes. What cannot be measured is work."""
    if bytes_a_second >= load.BYTES_A_SECOND or not all(card.rests or card.spins for card in cards):
        return True
    waiting = sum(card.spins for card in cards)  # For each, a process burns a core while it waits.
    return sum(sorted(cores, reverse=True)[waiting:]) >= load.CORES


class Work:
    """Measures a job's use of the GPUs, cores, disk and network of this node."""

    def __init__(self, marker: str, cards: list[int]) -> None:
        self.marker, self.cards = marker, cards
        self._smi: readings.CardReader | None = None
        self._when: float | None = None
        self._usage: dict[int, load.ProcessLoad] = {}
        self._carried: dict[int, int] = {}

    def has_gone_on(self) -> bool:
        """Since the last call. The first one has nothing to compare with, and says yes."""
        pids = [process.pid for process in processes.family(self.marker)]
        usage = {pid: found for pid in pids for found in [load.usage(pid)] if found}
        try:
            held = sockets.held_by(usage)
            carried = {inode: count for inode, count in sockets.bytes_carried().items() if inode in held}
        except OSError:  # This kernel does not tell.
            return True
        pairs = [(used, self._usage.get(pid, load.ProcessLoad())) for pid, used in usage.items()]
        moved = sum(max(0, new.moved - old.moved) for new, old in pairs)
        moved += sum(max(0, count - self._carried.get(inode, 0)) for inode, count in carried.items())
        began, self._when, self._usage, self._carried = self._when, time.monotonic(), usage, carried
        if began is None:
            return True
        span = self._when - began
        return is_work(
            self._read_cards(), [max(0, new.seconds - old.seconds) / span for new, old in pairs], moved / span
        )

    def _read_cards(self) -> list[Card]:
        if not self.cards:
            return []
        self._smi = self._smi or readings.CardReader(os.pipe()[0])
        found = self._smi.figures("utilization.gpu", "utilization.memory", "power.draw", "power.limit")
        return [Card(*found.get(number, [None] * 4)) for number in self.cards]


class Signs(NamedTuple):
    """What a job has done on one node since the last look."""

    output: bool = False
    work: bool = False


class HangWatch:
    """Looks now and then at a job's log and files on this node, metrics among them, and at its work."""

    def __init__(self, job: JobFolder, cards: list[int]) -> None:
        self.job, self.patience = job, Patience.of(job.request["about"])
        self._log, self._work = Log(job.folder / "log.txt"), Work(job.marker, cards)
        self._pause = min(60, self.patience.reported / 4)
        self._due, self._files = time.monotonic() + self._pause, 0

    def look(self) -> Signs:
        if time.monotonic() < self._due:
            return Signs()
        output = self._log.has_grown() or self._files_have_changed()
        work = not output and self.patience.stuck != _NEVER and self._work.has_gone_on()
        self._due = time.monotonic() + self._pause
        return Signs(output, work)

    def _files_have_changed(self) -> bool:
        before = self._files
        with contextlib.suppress(HerdError, OSError):
            files = (each for each in results.listing(self.job).items() if not results.only_grows(each[0]))
            self._files = hash(frozenset((path, *results.stamp(status)) for path, (_, status) in files))
        return before != self._files
