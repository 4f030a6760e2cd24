"""The lasting queue of concurrent jobs, in the first node's batches/ folder. A job gets a folder only when it starts.

NAME.json      a `Batch`; never changes
NAME.log       its `Journal`: an event a line, appended under the folder's lock
status.json    what the scheduler, if one is alive, wants others to know
worker.contact on any node: how to reach the newest scheduler
paused         on any node: nothing starts here until a client says so
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Collection, ContextManager, Iterator, TypedDict

from ..protocol import damage
from ..protocol.batches import VERSION, Batch
from ..protocol.errors import VersionError
from ..protocol.journal import Event, Journal
from ..protocol.records import JobRecord, JobState, Outcome, decode
from ..system import disk


class Status(TypedDict, total=False):
    with_secrets: list[str]
    """The batches whose secrets it has been handed."""
    ahead: dict[str, list[str]]
    """Jobs that run or are due, each with the tickets of the exclusive jobs that came before it."""


def folder(root: Path) -> Path:
    return root / "batches"


def contact_file(root: Path) -> Path:
    return folder(root) / "worker.contact"


def locked(root: Path) -> ContextManager[object]:
    return disk.locked(folder(root) / "lock")


def names(root: Path) -> list[str]:
    """Oldest first."""
    return sorted(path.stem for path in folder(root).glob("[0-9]*.json"))


class BatchFile:
    def __init__(self, root: Path, name: str) -> None:
        self.name, path = name, folder(root) / f"{name}.json"
        self.batch = decode(Batch, disk.read_intact(path, damage.BATCH))
        if self.batch.get("version", VERSION) > VERSION:
            raise VersionError(f"A newer gpuherd wrote {path}.", "Upgrade gpuherd.")
        self.journal = Journal(self.batch)
        self._log, self._read = path.with_suffix(".log"), 0
        self.catch_up()

    def catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._log.stat().st_size > self._read:
                with self._log.open("rb") as file:
                    file.seek(self._read)
                    self._read += self.journal.replay(file.read())

    def note(self, *events: Event) -> None:
        """Add to the journal, for good. The caller holds the lock."""
        with self._log.open("ab") as file:  # The first break ends a line that a crash has cut short.
            file.write("".join(f"\n{json.dumps(event)}" for event in events).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.catch_up()


def add(root: Path, batch: Batch, tickets: list[str]) -> str:
    """Queue a batch behind the exclusive jobs that hold these tickets, and return its name."""
    with locked(root):
        name = f"{max(map(int, names(root)), default=0) + 1:09}"
        (folder(root) / f"{name}.log").write_text(json.dumps(Event(after=tickets)) + "\n")
        disk.write_json(folder(root) / f"{name}.json", batch)
    disk.sync([folder(root) / f"{name}.log", folder(root), root])
    return name


def every(root: Path) -> Iterator[BatchFile]:
    """A damaged batch spoils only its own jobs."""
    for name in names(root):
        with contextlib.suppress(damage.Damaged):
            yield BatchFile(root, name)


def status(root: Path) -> Status | None:
    """None if no scheduler is alive."""
    if not folder(root).exists():
        return None
    if lock := disk.try_lock(folder(root) / "scheduler.lock"):
        lock.close()
        return None
    return disk.read_record(folder(root) / "status.json", Status)


def records(root: Path, ids: Collection[str] | None = None) -> list[JobRecord]:
    """What the queue knows of its jobs, or of these."""
    alive = None if is_paused(root) else status(root)
    found = {}
    for each in every(root):
        has_secrets = each.name in (alive or Status()).get("with_secrets", ())
        found.update(each.journal.records(alive is not None, has_secrets, ids))
    return list(found.values())


def withdraw(root: Path, ids: Collection[str], outcome: Outcome, now: float) -> list[str]:
    """End those of these jobs that are waiting, and return them."""
    state, ended = decode(JobState, {**outcome._asdict(), "ended": now}), []
    for each in every(root):
        if any(job in ids for job in each.journal.waiting):
            with locked(root):
                each.catch_up()
                ended += (chosen := [job for job in each.journal.waiting if job in ids])
                each.note(*(Event(job=job, ended=state) for job in chosen))
    return ended


def pause(root: Path) -> None:
    """Once this returns, no concurrent job starts on the node."""
    if folder(root).exists():
        with contextlib.suppress(OSError), disk.locked(folder(root) / "start.lock"):
            (folder(root) / "paused").touch()


def unpause(root: Path) -> None:
    folder(root).mkdir(exist_ok=True)
    disk.remove(folder(root) / "paused")


def is_paused(root: Path) -> bool:
    return (folder(root) / "paused").exists()
