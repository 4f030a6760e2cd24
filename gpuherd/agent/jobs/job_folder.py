"""A job's folder on a node: what was asked, and how far it has come.

request.json   what to run; never changes within an attempt, and holds no secret
state.json     written by the supervisor, or by whoever finds the supervisor dead
stop.json      a request to stop, from `fab cancel` or the guard
held           a client is about to resume the job or to take its outputs, so `fab clean` leaves them
setup.txt  log.txt  outputs/  files/  earlier/  by-hand/  telemetry/     the results

A record that is damaged spoils only its own job. It stays as it is, or beside its successor as NAME.damaged.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Collection

from ..protocol import damage
from ..protocol.advice import fab
from ..protocol.damage import Damaged
from ..protocol.errors import JobError
from ..protocol.records import (
    FINAL,
    GRACE,
    JobRecord,
    JobRequest,
    JobState,
    LaunchPlan,
    Outcome,
    StopRequest,
    attempts_of,
    decode,
    record_of,
)
from ..system import disk, leases, processes
from . import torn
from .changes import changes_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

VERSION = 1
MARKER = "GPUHERD_JOB"


LOST = Outcome(
    "interrupted", reason="The job's supervisor is gone: it was killed, or the node restarted.", cause="lost"
)


class JobFolder:
    """One job's folder on a node: its request, state, logs and results."""

    def __init__(self, root: Path, identifier: str) -> None:
        self.root = root
        self.id = identifier
        self.folder = root / "jobs" / identifier
        self.marker = f"{MARKER}={self.folder}"
        self._written: JobState = {}
        self.borrowed = self.folder / "borrowed.json"
        """The stamps of the files that were copied here from the first node."""
        self.held = self.folder / "held"

    @property
    def request(self) -> JobRequest:
        path = self.folder / "request.json"
        began = self.has_begun()
        request = decode(JobRequest, disk.read_intact(path, damage.REQUEST))
        if not request and began:
            raise Damaged.at(path, "missing")
        if not request:
            raise JobError(f"Job {self.id} is not on this node.", f"See what is with: {fab('jobs')}", "not-on-node")
        return request

    @property
    def queued(self) -> float | None:
        """The turn in the queue that the folder is of. None if there is no folder, or no telling."""
        about = disk.read_json(self.folder / "request.json").get("about")
        return float(about.get("queued", 0)) if isinstance(about, dict) else None

    def has_its_files(self) -> bool:
        """Whether the node has the job, with what it saved. On Slurm, `state` would speak of the job's first node."""
        return (self.folder / "request.json").exists() and not self.saved_state().get("cleaned")

    def has_begun(self) -> bool:
        """Here, which one that is half submitted or half restored has not."""
        return all((self.folder / name).exists() for name in ("lock", "setup.txt"))

    def saved_state(self) -> JobState:
        """The state as it was last written, whether or not the supervisor is alive."""
        try:
            return self._read_state()
        except Damaged as error:
            return damage.unknown_state(error, self.last_sign_of_life())

    def _read_state(self) -> JobState:
        path, expected = self.folder / "state.json", (self.folder / "request.json").exists()
        state = decode(JobState, disk.read_intact(path, damage.STATE))
        if expected and not state:
            raise Damaged.at(path, "missing")
        return state

    def launch_plan(self) -> LaunchPlan:
        return disk.read_record(self.folder / "launch.json", LaunchPlan)

    def claim(self, request: JobRequest) -> IO[bytes]:
        """Take the job on, anew or again. It counts as alive while the returned lock is held."""
        (self.folder / "outputs").mkdir(parents=True, exist_ok=True)
        with disk.locked(self.root / "queue.lock"):
            lock = disk.try_lock(self.folder / "lock")
            if lock is None:
                raise JobError(f"Job {self.id} has not ended.", f"Follow it with: {fab('wait', job=self.id)}")
            self.reopen(request)
            (self.root / "queue").mkdir(exist_ok=True)
            number = max((int(ticket.partition("_")[0]) for ticket in tickets(self.root)), default=0) + 1
            (self.root / "queue" / f"{number:09}_{self.id}").touch()
        disk.sync([self.folder, self.folder.parent, self.root / "queue"])
        return lock

    def reopen(self, request: JobRequest) -> None:
        """Record the job as queued. The caller has made sure that it is not running."""
        for name in ("state.json", "stop.json"):
            disk.reserve(self.folder / name)
        disk.remove(self.folder / "stop.json")
        disk.remove(self.held)
        logged = {log.name: log.stat().st_size for log in self.folder.glob("*.txt")}
        before = disk.read_record(self.folder / "request.json", JobRequest) or request
        attempts = attempts_of(before["about"], self._read_state())
        self._write(
            Outcome("queued"), version=VERSION, phase="waiting", cleaned=False, logged=logged, attempts=attempts
        )
        disk.write_json(self.folder / "request.json", request)

    def _write(self, outcome: Outcome | None = None, **changes: Unpack[JobState]) -> None:
        path = self.folder / "state.json"
        try:
            before = self._read_state()
        except Damaged:
            if not self._written:  # Only the supervisor knows what it held.
                raise
            with contextlib.suppress(FileNotFoundError):
                os.link(path, f"{path}.damaged.{time.time_ns():x}")
            before = self._written
        state: JobState = {"attempts": [], "behind": None, **before}
        if outcome:
            state.update(outcome.as_state())
        state.update(changes)
        self._written = state
        disk.write_json(path, state, last=state["state"] in FINAL)
        changes_of(self.root).note()

    def update(self, **changes: Unpack[JobState]) -> None:
        """Note progress, unless the disk is full."""
        with contextlib.suppress(OSError, Damaged):
            self._write(**changes)

    def note_work_by_hand(self) -> None:
        """Tell the mirror and the next fetch that the results of an ended job may have changed."""
        with disk.locked(self.root / "queue.lock"):
            if self.saved_state().get("state") in FINAL:
                self.update(by_hand=time.time())

    def finish(self, outcome: Outcome, ended: float) -> None:
        attempts = self.saved_state().get("attempts") or self._written.get("attempts", [])
        attempts = [{**attempt, "ended": attempt["ended"] or max(ended, attempt["began"])} for attempt in attempts]
        with disk.locked(self.root / "queue.lock"):
            self._write(outcome, phase="ended", hung_since=None, ended=ended, attempts=attempts)
            self.leave_queue()
        disk.sync([self.folder])

    def leave_queue(self) -> None:
        for ticket in tickets(self.root):
            if ticket.partition("_")[2] == self.id:
                disk.remove(self.root / "queue" / ticket)

    def state(self) -> JobState:
        """The true state: a job whose supervisor has died is cleared up and marked here."""
        state = self.saved_state()
        damaged = state.get("cause") == Damaged.code
        if (state.get("state") in FINAL and not damaged) or not self.folder.exists():
            return state
        if leases.in_use:  # No lock tells of a supervisor on another machine.
            return state
        with disk.locked(self.root / "queue.lock"):
            lock = disk.try_lock(self.folder / "lock")
        if lock is None:
            return damage.unknown_state(Damaged(state["reason"]), None) if damaged else state
        with lock:
            if self.saved_state().get("state") not in FINAL:
                self.kill()
                stop = self.stop_request()
                self.finish(stop[0] if stop else LOST, self.last_sign_of_life())
        return self.saved_state()

    def last_sign_of_life(self) -> float:
        entries = disk.walk(self.folder, lambda path: path == "telemetry")
        return max((status.st_mtime for _, status in entries), default=time.time())

    def record(self) -> JobRecord:
        """What `fab jobs --json` and `job.json` show."""
        state = self.state()
        try:
            return record_of(self.request["about"], state)
        except Damaged as error:
            return record_of(damage.unknown_description(self.id), {**state, "cause": error.code, "reason": error.cause})

    def ask_to_stop(self, state: str, reason: str, grace: float = GRACE, cause: str = "requested") -> None:
        """Ask for the job to be stopped.

        The supervisor tells the other nodes, sends SIGTERM and, `grace` seconds later, SIGKILL.
        """
        disk.write_json(
            self.folder / "stop.json", StopRequest(state=state, reason=reason, cause=cause, grace=grace), last=True
        )

    def stop_request(self) -> tuple[Outcome, float] | None:
        asked = disk.read_record(self.folder / "stop.json", StopRequest)
        if not damage.fits(asked, damage.STOP):
            return None
        return Outcome(asked["state"], reason=asked["reason"], cause=asked.get("cause", "")), asked["grace"]

    def kill(self) -> list[processes.Process]:
        """End whatever is left of the job, and return what would not die."""
        self.note_torn(processes.family(self.marker))
        self.clean_up()
        return processes.kill_all(lambda: processes.family(self.marker))

    def note_torn(self, doomed: list[processes.Process]) -> None:
        """Call just before a signal that ends these processes of the job on the spot."""
        if doomed:
            torn.note(self.folder, doomed, processes.family(self.marker))

    def clean_up(self) -> None:
        """Remove the job's container.

        A container is no descendant of ours, so its environment leaves a command that removes it.
        """
        command = self.launch_plan().get("cleanup")
        if command:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)


def tickets(root: Path) -> list[str]:
    try:
        return sorted(os.listdir(root / "queue"))
    except FileNotFoundError:
        return []


def every(root: Path, ids: Collection[str] | None = None) -> list[JobFolder]:
    found = (JobFolder(root, name) for name in _names(root, ids))
    return [job for job in found if (job.folder / "request.json").exists() or job.has_begun()]


def _names(root: Path, ids: Collection[str] | None) -> list[str]:
    if ids is not None and len(ids) < 100:
        return sorted(name for name in ids if name and "/" not in name)
    names = os.listdir(root / "jobs") if (root / "jobs").is_dir() else []
    return sorted(names if ids is None else set(names).intersection(ids))


def records(root: Path, ids: Collection[str] | None = None) -> list[JobRecord]:
    """Of all the jobs that have a folder on the node, or of these."""
    return [job.record() for job in every(root, ids)]


def stamps(root: Path) -> dict[str, int]:
    """For each job, a number that changes with its state, or 0 if the state is lost.

    The guard asks every second, so the answer is kept for as long as nothing is known to have changed.
    """
    return changes_of(root).kept(_stamps)


def _stamps(root: Path) -> dict[str, int]:
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(root / "jobs") as folders:
        for folder in folders:
            try:
                found[folder.name] = os.stat(f"{folder.path}/state.json").st_mtime_ns
            except OSError:
                if JobFolder(root, folder.name).has_begun():
                    found[folder.name] = 0
    return found
