"""The lasting queue, in the first node's batches/ folder. A job gets a folder of its own only when it starts.

NAME.json       a `Batch`; never changes
NAME.log        its `Journal`: an event a line, appended under the folder's lock
index           which batch has which jobs, and which have finished. Whatever it lacks is read from the batches.
mirrored        how much of each journal the store has
status.json     what the last scheduler had to say of the waiting jobs
vacancy.contact how to reach the scheduler, while jobs wait that another node could run
aftermath.json  which jobs are held, since a spot node was lost
worker.contact  on any node: how to reach the newest scheduler
paused          on any node: nothing starts here until a client says so
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, ContextManager

from ..protocol import damage
from ..protocol.batches import VERSION, Batch
from ..protocol.errors import VersionError
from ..protocol.records import decode
from ..system import disk
from .changes import changes_of

if TYPE_CHECKING:
    from ..queue.journal import Event


def folder(root: Path) -> Path:
    return root / "batches"


def contact_file(root: Path) -> Path:
    return folder(root) / "worker.contact"


def vacancy_file(root: Path) -> Path:
    return folder(root) / "vacancy.contact"


def aftermath_file(root: Path) -> Path:
    return folder(root) / "aftermath.json"


def create(root: Path, name: str, batch: Batch, log: bytes = b"") -> None:
    """The caller holds the lock."""
    path = folder(root) / name
    path.with_suffix(".log").write_bytes(log)
    disk.write_json(path.with_suffix(".json"), batch)


def locked(root: Path) -> ContextManager[object]:
    """Held by whoever adds to the queue."""
    return disk.locked(folder(root) / "lock")


def starting(root: Path) -> ContextManager[object]:
    """Held while a job is started on the node, and by whoever must not be overtaken by that."""
    return disk.locked(folder(root) / "start.lock")


def mirrored_file(root: Path) -> Path:
    return folder(root) / "mirrored"


def mirrored_sizes(root: Path) -> dict[str, int]:
    """The `journal_sizes` of the batches as the store has them."""
    return dict(disk.read_json(mirrored_file(root)).get("sizes", {}))


def journal_sizes(root: Path) -> dict[str, int]:
    """For each batch by name, a number that grows with each event."""
    return changes_of(root).kept(_journal_sizes)


def _journal_sizes(root: Path) -> dict[str, int]:
    sizes = {}
    for name in listed(root):
        try:
            sizes[name] = os.stat(f"{root}/batches/{name}.log").st_size
        except OSError:
            sizes[name] = 0
    return sizes


def listed(root: Path) -> list[str]:
    """The names of the batches that are on the disk now, oldest first."""
    with contextlib.suppress(FileNotFoundError):
        files = (os.path.splitext(name) for name in os.listdir(folder(root)))
        return sorted(stem for stem, suffix in files if suffix == ".json" and stem.isdigit())
    return []


class JournalFile:
    """A batch's journal, with the file that keeps it."""

    def __init__(self, batch: Batch, path: Path) -> None:
        from ..queue.journal import Journal  # Only the first node pays for loading it.

        self.batch = batch
        self.journal = Journal(batch)
        self._path = path
        self._read = 0
        self.catch_up()

    def catch_up(self) -> None:
        """The file is opened each time, since only that makes NFS notice what another machine has added."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._read)
            self._read += self.journal.replay(file.read())

    def note(self, *events: Event) -> None:
        """Add to the journal, for good. The caller holds the lock."""
        from ..queue.journal import as_lines

        if not events:
            return
        with open(self._path, "ab") as file:
            file.write(as_lines(events))
            file.flush()
            os.fsync(file.fileno())
        self.catch_up()


class BatchFile(JournalFile):
    def __init__(self, root: Path, name: str) -> None:
        path = folder(root) / f"{name}.json"
        batch = decode(Batch, disk.read_intact(path, damage.BATCH))
        if not batch:
            raise damage.Damaged.at(path, "missing")
        if batch.get("version", VERSION) > VERSION:
            raise VersionError(f"A newer gpuherd wrote {path}.", "Upgrade gpuherd.")
        super().__init__(batch, path.with_suffix(".log"))
        self.root, self.name = root, name

    @property
    def place(self) -> int:
        return self.batch.get("place", int(self.name))

    def note(self, *events: Event) -> None:
        super().note(*events)
        changes_of(self.root).note()


def pause(root: Path) -> None:
    """Once this returns, no job starts on the node."""
    if folder(root).exists():
        with contextlib.suppress(OSError), starting(root):
            (folder(root) / "paused").touch()


def unpause(root: Path) -> None:
    folder(root).mkdir(exist_ok=True)
    disk.remove(folder(root) / "paused")


def is_paused(root: Path) -> bool:
    return (folder(root) / "paused").exists()
