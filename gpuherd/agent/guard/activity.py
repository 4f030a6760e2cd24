"""Whether anything is happening on a node: what is measured, and what of it counts."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

from ..jobs import job_folder, results
from ..jobs.queue import unfinished
from ..protocol.errors import HerdError
from ..protocol.records import JobState
from ..runner import hangs, services
from ..system import gpus, load, processes
from ..system.load import ProcessLoad
from ..telemetry import readings


class Sample(NamedTuple):
    """What went on since the sample before."""

    touched: bool
    """A set-up, a transfer, a key press, or a change to a job's log or files or to a notebook."""
    cores: float
    bytes_a_second: float
    gpu_percents: list[float | None]

    @property
    def loaded(self) -> bool:
        gpu = any(percent is None or percent >= load.GPU_PERCENT for percent in self.gpu_percents)
        return gpu or self.cores >= load.CORES or self.bytes_a_second >= load.BYTES_A_SECOND


def is_active(before: Sample, now: Sample) -> bool:
    """Whether two samples show work. Load has to last for two samples, or every cron job would keep a node running."""
    return now.touched or (before.loaded and now.loaded)


class Activity:
    def __init__(self, root: Path, own: Callable[[], Iterable[int]] | None = None) -> None:
        """`own` lists the node's processes where it shares a machine; without it the whole machine is the node."""
        self.root, self.own = root, own
        self.quiet = 0.0
        """Seconds without activity, up to the last sample."""
        self._cards = readings.CardReader(os.pipe()[0])
        self.reset()

    def reset(self) -> None:
        self.quiet, self._when = 0.0, time.monotonic()
        self._last = Sample(False, 0, 0, [])
        self._usage: dict[int, ProcessLoad] = {}
        self._marks: object = None
        self._logs: dict[str, hangs.Log] = {}
        self._traffic = 0

    def watch(self) -> None:
        began = self._when
        before, self._last = self._last, self.sample()
        self.quiet = 0 if is_active(before, self._last) else self.quiet + self._when - began

    def _pids(self) -> set[int]:
        return set(self.own() if self.own else processes.every_id())

    def has_user(self) -> bool:
        """Whether somebody has a shell or a notebook server open on the node."""
        for pid in self._pids() - {os.getpid()}:
            used = load.usage(pid)
            if used and (used.terminal is not None or _is_server(pid, used.parent)):
                return True
        return False

    def sample(self) -> Sample:
        pids = self._pids()
        usage = {pid: found for pid in pids - {os.getpid()} for found in [_usage(pid)] if found}
        now, nothing = time.monotonic(), ProcessLoad()
        pairs = [(used, self._usage.get(pid, nothing)) for pid, used in usage.items()]
        traffic = 0 if self.own else _traffic()
        moved = max(sum(max(0, new.moved - old.moved) for new, old in pairs), traffic - self._traffic)
        seconds = sum(max(0, new.seconds - old.seconds) for new, old in pairs)
        states = {job: job.state() for job in unfinished(self.root)}
        marks = self._fingerprint(states, {used.terminal for used in usage.values()})
        self._logs = {job.id: self._logs.get(job.id) or hangs.Log(job.folder / "log.txt") for job in states}
        logged = [log.has_grown() for log in self._logs.values()]
        touched = marks != self._marks or any(logged) or any(_sets_up(job, state) for job, state in states.items())
        assigned = {card["number"] for state in states.values() for card in state.get("gpus", ())}
        span = max(now - self._when, 0.001)
        self._usage, self._marks, self._traffic, self._when = usage, marks, traffic, now
        return Sample(touched, seconds / span, moved / span, self._gpu_percents(pids, assigned))

    def _fingerprint(self, running: Iterable[job_folder.JobFolder], terminals: set[int | None]) -> object:
        files = results.workspace(self.root)
        for job in running:
            with contextlib.suppress(HerdError, FileNotFoundError):
                saved = {path: item for path, item in results.listing(job).items() if not results.only_grows(path)}
                files.update({f"{job.id}/{path}": item for path, item in saved.items()})
        stamps = {path: results.stamp(status) for path, (_, status) in files.items()}
        # A terminal's access time moves when a key is read from it, and not when something is printed.
        typed = {number: _status(f"/dev/pts/{number}", "st_atime") for number in terminals if number is not None}
        return stamps, typed, _status(f"{self.root}/busy", "st_mtime_ns")

    def _gpu_percents(self, pids: set[int], assigned: set[int]) -> list[float | None]:
        cards = self._cards.read()
        if cards and self.own:
            with contextlib.suppress(HerdError):
                assigned = assigned | gpus.used_by(pids)
            cards = [card for card in cards if card["gpu"] in assigned]
        return [card["utilisation"] for card in cards]


def _sets_up(job: job_folder.JobFolder, state: JobState) -> bool:
    """Whether a set-up is under way. One that has long printed nothing counts only by its load, like a script."""
    if state["phase"] != "setup":
        return False
    times = [attempt["began"] for attempt in state["attempts"]]
    with contextlib.suppress(OSError):
        times.append((job.folder / "setup.txt").stat().st_mtime)
    return time.time() - max(times, default=time.time()) < hangs.ENDED_AFTER


def _status(path: str, field: str) -> object:
    with contextlib.suppress(OSError):
        return getattr(os.stat(path), field)
    return None


def _is_server(pid: int, parent: int) -> bool:
    """Whether a process is one of our servers.

    Jupyter and TensorBoard poll for ever. What Jupyter starts, a kernel or a terminal, is the user's work.
    """
    found = re.search(rf"(?:^|\0){services.MARKER}=([^\0]*)".encode(), processes.read(pid, "environ"))
    return found is not None and (found[1].endswith(b"/tensorboard") or load.is_agent(parent))


def _usage(pid: int) -> ProcessLoad | None:
    """What a process has used. None for the servers too, which run on an idle node."""
    found = load.usage(pid)
    return None if found is None or _is_server(pid, found.parent) else found


def _traffic() -> int:
    """Bytes over the node's network links.

    Catches transfers by processes whose counters we may not read, such as an SFTP server.
    """
    rows = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo")
