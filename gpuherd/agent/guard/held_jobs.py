"""Word for the guard of the jobs that cannot go on after a loss. It tells the hook, and rents nothing for them."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Collection, Iterable, TypedDict

from ..jobs import batches
from ..protocol.batches import is_stalled
from ..protocol.records import JobDescription, Outcome
from ..queue.journal import Journal
from ..system import disk


class HeldJobs(TypedDict):
    """Those of one batch."""

    id: str
    """Of the first."""
    count: int
    name: str
    queued: float
    reason: str
    remedy: str


class Aftermath(TypedDict):
    """How the queue stands. The file is there from a loss until a client next adds a job."""

    held: list[HeldJobs]
    is_at_rest: bool
    """No job runs, and none will start by itself."""


def describe(about: JobDescription, jobs: Collection[str], why: Outcome) -> HeldJobs:
    name, first = about.get("name") or about["workload"], next(iter(jobs), about["id"])
    return HeldJobs(id=first, count=len(jobs), name=name, queued=about["queued"], reason=why.reason, remedy=why.remedy)


def forget(root: Path) -> None:
    """The user has been told, or is at work on the cluster again."""
    disk.remove(batches.aftermath_file(root))


def report(root: Path, waiting: Iterable[tuple[Journal, Outcome | None]], is_at_rest: bool) -> None:
    """After a loss, tell the guard which jobs wait for the user. `waiting` has each batch with its obstacle."""
    path = batches.aftermath_file(root)
    if not path.exists():
        return
    held = [
        describe(journal.about, journal.waiting, obstacle)
        for journal, obstacle in waiting
        if obstacle and is_stalled(obstacle.as_state())
    ]
    aftermath = Aftermath(held=held, is_at_rest=is_at_rest and not batches.is_paused(root))
    with contextlib.suppress(OSError), batches.locked(root):
        if path.exists() and disk.read_json(path) != aftermath:
            disk.write_json(path, aftermath, lasting=False)


def read(root: Path) -> list[HeldJobs]:
    return disk.read_record(batches.aftermath_file(root), Aftermath).get("held", [])


def all_held_for(root: Path) -> float:
    """The seconds for which the queue has had only held jobs, and no client has sent anything."""
    path = batches.aftermath_file(root)
    if not (disk.read_record(path, Aftermath).get("is_at_rest") and read(root)):
        return 0
    times = []
    for each in (path, root / "busy"):
        with contextlib.suppress(OSError):
            times.append(os.stat(each).st_mtime)
    return time.time() - max(times, default=time.time())
