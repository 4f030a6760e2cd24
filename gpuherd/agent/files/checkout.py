"""The folder that a workload runs in.

Each workload has one, at a path that stays the same, and jobs take turns in it. Before a job it is brought to the
job's manifest; afterwards whatever the job wrote moves to the job's `files`. So a deploy copies only what changed.
It lies a few empty folders deep, so that what a job writes to `../results` is its own too.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import itertools
import os
import shutil
import stat
import time
from pathlib import Path
from typing import Callable, Iterator

from ..protocol import damage
from ..protocol.advice import fab
from ..protocol.errors import SetupError
from ..protocol.manifest import Entry
from ..system import disk
from .blobs import Blobs, is_sealed

_TOOLS_OWN = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".ipynb_checkpoints"})
ABOVE = ".above"
"""Stands for `..` in the name of a result."""
_NESTING = ("_", "_")
UNMOVED = "unmoved"
"""In a job's folder: whole checkouts with files that could not be moved one by one. They count among its `files`."""
LINKED_INPUTS = ".inputs"
"""Holds a link to each input that does not lie among the workload's files."""
_GLANCE = 100_000


def is_disposable(folder: str) -> bool:
    """Whether a folder holds only what a tool makes again by itself, and so is no result."""
    return os.path.basename(folder) in _TOOLS_OWN or os.path.exists(f"{folder}/pyvenv.cfg")


def is_cache(folder: str) -> bool:
    """Whether a folder is not worth sending to a node."""
    return os.path.basename(folder) == ".cache" or is_disposable(folder)


def name_of(relative: str) -> str | None:
    """A result's name for a path that starts from a checkout's folder. None if it leads out of the checkout."""
    ups = len(list(itertools.takewhile("..".__eq__, relative.split("/"))))
    return "/".join([ABOVE] * ups + relative.split("/")[ups:]) if ups <= len(_NESTING) + 1 else None


def relative_path(name: str) -> str:
    """The reverse of `name_of`."""
    parts = name.split("/")
    ups = len(list(itertools.takewhile(ABOVE.__eq__, parts[: len(_NESTING) + 1])))
    return "/".join([".."] * ups + parts[ups:]) if ups else name


class Checkout:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.name = name
        self._top = root / "work" / name
        self.lock = root / "work" / f"{name}.lock"
        self._record = root / "work" / f"{name}.json"
        self._owner = root / "work" / f"{name}.owner"

    @property
    def folder(self) -> Path:
        """Earlier releases ran jobs in the top folder itself. What they left stays until the next `update`."""
        if self._top.exists() and not self._top.joinpath(*_NESTING).is_dir():
            return self._top
        return self._top.joinpath(*_NESTING, self.name)

    def place_of(self, name: str) -> Path:
        return Path(os.path.normpath(self.folder / relative_path(name)))

    def _walk(
        self, enter: Callable[[str], bool] = lambda folder: True, failed: disk.Failed = lambda path, why: None
    ) -> Iterator[tuple[str, os.stat_result]]:
        """All that is in the folder and around it, by name."""
        level, inner, prefix = self.folder, "", ""
        while self._top in (level, *level.parents):
            yield from _walk_level(level, inner, prefix, enter, failed)
            level, inner, prefix = level.parent, level.name, f"{prefix}{ABOVE}/"

    @property
    def owner(self) -> str:
        """The job whose files are in the folder now. `JOB+FOLDER` stands for a folder in the job's."""
        return str(disk.read_json(self._owner).get("job") or next((mark.suffix[1:] for mark in self._marks()), ""))

    def _marks(self) -> list[Path]:
        """The owner once more, in the name of an empty file. Without one, its results would be deleted as litter."""
        return list(self._owner.parent.glob(f"{glob.escape(self._owner.name)}.*"))

    @classmethod
    def held_by(cls, root: Path, job: str) -> Checkout | None:
        names = {path.name.rpartition(".owner")[0] for path in root.glob("work/[!.]*.owner*")}
        return next((each for each in (cls(root, name) for name in names) if each.owner == job), None)

    def placed(self) -> dict[str, Entry]:
        with contextlib.suppress(damage.Damaged, TypeError, IndexError):
            entries = disk.read_intact(self._record, {"entries": list}).get("entries", ())
            return {fields[0]: Entry._make(fields) for fields in entries}
        return {}

    def remember(self, entries: list[Entry]) -> None:
        """Count these as ours, not as something that the job wrote."""
        disk.write_json(self._record, {"entries": entries})

    def _as_placed(self, entry: Entry | None, status: os.stat_result) -> bool:
        if entry is None or stat.S_IFMT(entry.mode) != stat.S_IFMT(status.st_mode):
            return False
        if stat.S_ISREG(entry.mode):
            return entry.size == status.st_size and entry.mtime * 10**9 == status.st_mtime_ns
        return not stat.S_ISLNK(entry.mode) or os.readlink(self.place_of(entry.path)) == entry.content

    def written(
        self, failed: disk.Failed = lambda path, why: None, thorough: bool = False
    ) -> Iterator[tuple[str, os.stat_result]]:
        """The files and links that were made or changed since `update`, also in inputs.

        Unless `thorough`, only part of a huge input is looked at, since the mirror asks all the time.
        """
        placed = self.placed()
        for path, status in self._walk(lambda folder: not is_disposable(folder), failed):
            keepable = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
            if keepable and not self._as_placed(placed.get(path), status):
                # git refreshes its index as it reads, and an edited .env still holds its secrets.
                if not (path in placed and (".git" in path.split("/") or placed[path].is_secret)):
                    yield path, status
            elif stat.S_ISLNK(status.st_mode) and os.path.dirname(placed[path].content) == f"{self.root}/inputs":
                yield from self._written_to_input(path, failed, None if thorough else _GLANCE)

    def _written_to_input(
        self, link: str, failed: disk.Failed, most: int | None
    ) -> Iterator[tuple[str, os.stat_result]]:
        top = self.folder / link
        found = disk.walk(
            top, lambda path: not is_disposable(f"{top}/{path}"), lambda path, why: failed(f"{link}/{path}", why)
        )
        shared: set[int] = set()
        for path, status in itertools.islice(found, most):
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)) or is_sealed(status):
                continue
            if status.st_nlink > 1 and not shared:
                downloads = Path(os.readlink(top)).with_suffix("")
                shared = {inode for each in (self.root, downloads) if each.exists() for inode in Blobs(each).inodes()}
            # Any job that shares a blob may be the one that wrote to it.
            if status.st_nlink == 1 or status.st_ino not in shared:
                yield f"{link}/{path}", status

    def harvest(self) -> None:
        """Move what the owner wrote to its `files`. Safe to repeat after a crash."""
        job = self.root / "jobs" / self.owner.replace("+", "/")
        if self.owner and job.exists():
            stuck: dict[str, str] = {}
            for path, _ in list(self.written(stuck.__setitem__, thorough=True)):
                try:
                    self._move_out(path, job)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    stuck[path] = ""
            if stuck:
                self._set_aside(job)
        for note in (*self._marks(), self._owner):
            disk.remove(note)

    def _move_out(self, path: str, job: Path) -> None:
        try:
            _move(self.place_of(path), job / "files" / path)
        except PermissionError:  # Its folder is read-only.
            self.place_of(path).parent.chmod(0o700)
            _move(self.place_of(path), job / "files" / path)

    def _set_aside(self, job: Path) -> None:
        """The folders themselves can always be renamed, which loses nothing and frees the place for the next job."""
        for path, entry in self.placed().items():
            with contextlib.suppress(OSError):
                if self._as_placed(entry, self.place_of(path).lstat()):
                    self.place_of(path).unlink()
        (job / UNMOVED).mkdir(exist_ok=True)
        level, target = self.folder, job / UNMOVED / f"{time.time_ns():x}"
        while self._top in (level, *level.parents):
            with contextlib.suppress(FileNotFoundError):
                level.chmod(0o755)
                os.rename(level, target)
            level, target = level.parent, target / ABOVE

    def update(self, entries: list[Entry]) -> None:
        """Make the folder hold exactly `entries`."""
        self.harvest()
        if self.folder == self._top:
            disk.remove(self._top)
        self.folder.mkdir(parents=True, exist_ok=True)
        placed, wanted = self.placed(), {entry.path: entry for entry in entries}
        disk.remove(self._record)  # Should this be cut short, nothing in the folder is trusted.
        for path, status in self._walk():
            entry = wanted.get(path)
            same_mode = entry and (stat.S_ISLNK(entry.mode) or entry.mode == status.st_mode)
            if same_mode and placed.get(path) == entry and self._as_placed(entry, status):
                del wanted[path]
            else:
                disk.remove(self.place_of(path))
        disk.need_space(self.root, sum(entry.size for entry in wanted.values()), "the job's folder")
        blobs = Blobs(self.root)
        for entry in sorted(wanted.values()):
            place(f"{self.folder}/{entry.path}", entry, blobs)
        self.remember(entries)

    def hand_to(self, job: Path) -> None:
        """Give the folder to a job.

        From now on what is written here is the job's. What it wrote in earlier attempts comes back.
        """
        owner = "+".join(job.relative_to(self.root / "jobs").parts)
        disk.write_json(self._owner, {"job": owner})
        Path(f"{self._owner}.{owner}").touch()
        for path, status in list(disk.walk(job / "files")):
            if not stat.S_ISDIR(status.st_mode):
                _move(job / "files" / path, self.place_of(path))


def _walk_level(
    level: Path, inner: str, prefix: str, enter: Callable[[str], bool], failed: disk.Failed
) -> Iterator[tuple[str, os.stat_result]]:
    """One of a checkout's nested folders, without the `inner` one."""
    found = disk.walk(
        level, lambda path: path != inner and enter(f"{level}/{path}"), lambda path, why: failed(prefix + path, why)
    )
    return ((prefix + path, status) for path, status in found if path != inner) if inner else found


def place(target: str, entry: Entry, blobs: Blobs) -> None:
    if stat.S_ISLNK(entry.mode):
        os.symlink(entry.content, target)
        return
    if entry.is_file:
        if not blobs.has(entry.content, entry.size):
            raise SetupError(f"{entry.path} is no longer on the node as it was sent.", f"Run: {fab('deploy')}")
        shutil.copyfile(blobs.path(entry.content), target)
        os.utime(target, (entry.mtime, entry.mtime))
    else:
        os.makedirs(target, exist_ok=True)
    os.chmod(target, stat.S_IMODE(entry.mode))


def _move(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)
    except (IsADirectoryError, NotADirectoryError, FileExistsError):
        # The job put a folder where the workload has a file, or the other way round.
        disk.remove(next(path for path in (target, *target.parents) if os.path.lexists(path)))
        _move(source, target)
