"""Keep a workload's folder among the notebooks in step with the one at home, so that neither side's edit is lost.

For each file the node notes the content that both sides last had. A side that no longer has it has edited the file.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import stat
import time
from pathlib import Path
from typing import Iterator, TypedDict

from ..files import checkout
from ..files.blobs import Blobs
from ..protocol import manifest
from ..protocol.manifest import Entry
from ..system import disk
from . import results

VERSION = 1
NOTEBOOK = ".ipynb"
_MOST_NAMED = 10
_LINK, _NO_FILE = "-> ", "no file"


class Action(enum.Enum):
    NOTHING = enum.auto()
    AGREE = enum.auto()
    TAKE = enum.auto()
    """Make the node's file what it is at home. An edit on the node is kept beside it."""
    RETURN = enum.auto()
    """Have the client bring the notebook home. An edit at home is kept beside it."""
    KEEP = enum.auto()
    """The edit stays on the node."""


class EditedNotebook(TypedDict):
    content: str
    agreed: str | None


class SyncReport(TypedDict):
    """What one round found. Paths start at the workload's folder."""

    notebooks: dict[str, EditedNotebook]
    gone: list[str]
    """The notebooks that were renamed or deleted on the node."""
    kept: list[str]
    """Some of the other files that were edited on the node."""
    set_aside: dict[str, str]
    """For each file that was edited on both sides, the name that the node's version has now."""
    failed: dict[str, str]
    cpu_seconds: float


def decide(home: str | None, node: str | None, agreed: str | None, is_notebook: bool) -> Action:
    """What to do about one file, given its contents. None stands for a file that is not there."""
    if home == node:
        return Action.AGREE
    if node == agreed:
        # A notebook that git ignores is never listed, and looks as if it had been deleted at home.
        return Action.NOTHING if home is None and is_notebook else Action.TAKE
    if node is None:
        return Action.NOTHING if home == agreed else Action.TAKE
    if is_notebook:
        return Action.RETURN
    return Action.KEEP if home in (agreed, None) else Action.TAKE


def content_of(path: Path) -> str | None:
    """A file's digest, or a link's target."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISREG(status.st_mode):
        return _digest(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _LINK + os.readlink(path) if stat.S_ISLNK(status.st_mode) else _NO_FILE


@functools.lru_cache(maxsize=1 << 18)
def _digest(path: str, *status: int) -> str:
    return manifest.name_of(manifest.hash_file(path))


def conflict_name(path: Path) -> Path:
    """A free name for another version of a file, beside it."""
    stem = f"{path.stem}.conflict-{time.strftime('%Y%m%d-%H%M%S')}"
    while os.path.lexists(path.with_name(stem + path.suffix)):
        stem += "+"
    return path.with_name(stem + path.suffix)


def swap(target: Path, draft: Path | None, aside: Path) -> str | None:
    """Move what is at `target` to `aside`, and `draft` into its place. Returns the content that was there.

    It is read only once it is out of the way, so an edit of the last moment counts.
    """
    with contextlib.suppress(FileNotFoundError):
        os.rename(target, aside)
    if draft:
        os.replace(draft, target)
    return content_of(aside)


class Workspace:
    """It reads a file only when that has changed, or the guard would take its rounds for work on the node."""

    def __init__(self, root: Path, service: str, workload: str) -> None:
        self.root, self.folder = root, root / "workspace" / workload
        self._checkout = checkout.Checkout(root, service)
        self._record = root / "synced" / f"{service}.json"
        self._code = ""
        self._entries: dict[str, Entry] = {}
        self._agreed: dict[str, str] = {}
        self._record_read: str | None = None

    def sync(self, code: str, returned: dict[str, str]) -> SyncReport:
        """One round. `code` is the manifest of the folder at home, and `returned` the notebooks that it has taken."""
        began = time.process_time()
        report = SyncReport(notebooks={}, gone=[], kept=[], set_aside={}, failed={}, cpu_seconds=0)
        if code != self._code:
            found = Blobs(self.root).entries(code)
            self._code, self._entries = code, {entry.path: entry for entry in found if not stat.S_ISDIR(entry.mode)}
        with disk.locked(self._record.with_suffix(".lock")):
            before = self._read_agreed()
            agreed = {**before, **returned}
            for path in sorted({*self._entries, *agreed, *self._notebooks()}):
                try:
                    self._settle(path, self._entries.get(path), agreed, report)
                except OSError as error:
                    report["failed"][path] = str(error.strerror)
            if agreed != before:
                disk.write_json(self._record, {"version": VERSION, "agreed": agreed})
        report["cpu_seconds"] = time.process_time() - began
        return report

    def _read_agreed(self) -> dict[str, str]:
        """Another client may be attached too. If the whole folder is gone, it is filled afresh."""
        if (content := content_of(self._record)) != self._record_read:
            self._record_read, self._agreed = content, disk.read_json(self._record).get("agreed", {})
        return self._agreed if self.folder.is_dir() else {}

    def _notebooks(self) -> Iterator[str]:
        def is_the_users(path: str) -> bool:
            return not os.path.basename(path).startswith(".") and not checkout.is_disposable(f"{self.folder}/{path}")

        for path, status in disk.walk(self.folder, is_the_users):
            if path.endswith(NOTEBOOK) and stat.S_ISREG(status.st_mode) and is_the_users(path):
                yield path

    def _settle(self, path: str, entry: Entry | None, agreed: dict[str, str], report: SyncReport) -> None:
        home = entry and (entry.content if entry.is_file else _LINK + entry.content)
        node, is_notebook = content_of(self.folder / path), path.endswith(NOTEBOOK)
        if is_notebook and node is None and path in agreed:
            report["gone"].append(path)
        action = decide(home, node, agreed.get(path), is_notebook)
        if action is Action.RETURN and node:
            report["notebooks"][path] = EditedNotebook(content=node, agreed=agreed.get(path))
        elif action is Action.KEEP and len(report["kept"]) < _MOST_NAMED:
            report["kept"].append(path)
        elif action is Action.TAKE and (aside := self._take(path, entry, agreed.get(path))):
            report["set_aside"][path] = aside.name
        if action in (Action.AGREE, Action.TAKE):
            agreed.pop(path, None)
            agreed.update({path: home} if home else {})

    def _take(self, path: str, entry: Entry | None, unedited: str | None) -> Path | None:
        """Returns where the node's version is now, if it had been edited."""
        target, draft = self.folder / path, self._record.with_suffix(".draft")
        aside = conflict_name(target)
        if entry is None or entry.is_secret:
            self._note_if_secret(target, aside, is_secret=entry is not None)
        if entry:
            disk.remove(draft)
            # With the time of its arrival, by which JupyterLab and Python see that it has changed.
            checkout.place(str(draft), entry._replace(mtime=int(time.time()) + 1), Blobs(self.root))
            target.parent.mkdir(parents=True, exist_ok=True)
            self._update_installed(entry)
        if swap(target, draft if entry else None, aside) not in (None, unedited):
            return aside
        disk.remove(aside)
        return None

    def _note_if_secret(self, target: Path, aside: Path, is_secret: bool) -> None:
        """Before the file is there for the mirror to find, under either name."""
        note = self.root / results.WORKSPACE_SECRETS
        known, names = disk.read_json(note), [str(each.relative_to(self.root)) for each in (target, aside)]
        if is_secret or names[0] in known:
            disk.write_json(note, {**known, **dict.fromkeys(names)})

    def _update_installed(self, entry: Entry) -> None:
        """After `pip install -e .`, a notebook imports from the folder in which the environment was built."""
        target = self._checkout.folder / entry.path
        if entry.path.endswith(".py") and entry.is_file and not entry.is_secret and self._checkout.folder.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            disk.remove(target)
            checkout.place(str(target), entry, Blobs(self.root))


@functools.lru_cache(maxsize=None)
def workspace_of(root: Path, service: str, workload: str) -> Workspace:
    """The same one for as long as a client stays connected."""
    return Workspace(root, service, workload)
