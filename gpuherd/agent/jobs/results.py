"""What a job has produced on this node."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import stat
from pathlib import Path
from typing import Callable, Iterable

from ..files.checkout import UNMOVED, Checkout, is_disposable, relative_path
from ..protocol.damage import Damaged
from ..protocol.replies import Stamps
from ..system import disk
from . import by_hand, links
from .job_folder import JobFolder
from .links import Left as Left
from .links import Listing as Listing
from .links import link_target as link_target

LOGS = ("setup.txt", "log.txt")
WORKSPACE_SECRETS = "workspace-secrets.json"
"""In a node's folder. Its keys are the paths of the secret files that were copied among the notebooks."""
PACKAGES = "packages.txt"
BATCH_SCRIPT = "job.sbatch"
PREVIOUS = "previous"
"""At home, the folder for the versions that a job has since replaced or deleted."""
MOST_FILES = 1_000_000
"""In a job's outputs on one node, and as many beside its code."""
CLEANED = "cleaned.json"
"""In a job's folder: the stamps of the results that `fab clean` has removed."""


def stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def only_grows(path: str) -> bool:
    return path in LOGS or path.startswith("telemetry/")


def has_versions(path: str) -> bool:
    """Whether a result's previous version is worth keeping. gpuherd's own records have none."""
    return not (only_grows(path) or path in (PACKAGES, BATCH_SCRIPT) or path.startswith(("earlier/", f"{PREVIOUS}/")))


def files_in(
    folder: Path, prefix: str, enter: Callable[[str], bool] = lambda path: True, left: Left | None = None
) -> Listing:
    """The files and links below a folder.

    `left`, here and below, is given what could not be listed. Pipes, sockets and devices hold nothing to keep.
    """
    return _listed(folder, prefix, lambda failed: disk.walk(folder, enter, failed), left)


def _listed(
    folder: Path,
    prefix: str,
    walk: Callable[[disk.Failed], Iterable[tuple[str, os.stat_result]]],
    left: Left | None,
    locate: Callable[[str], str] = str,
) -> Listing:
    troubles = {} if left is None else left
    entries = (
        (prefix + path, (f"{folder}/{locate(path)}", status))
        for path, status in walk(lambda path, why: troubles.update({(prefix + path).rstrip("/"): why}))
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    )
    found = dict(itertools.islice(entries, MOST_FILES))
    if next(entries, None):
        troubles[prefix.rstrip("/")] = f"it holds more than {MOST_FILES:,} files; pack them with tar"
    return found


def _without_caches(folder: Path, prefix: str, left: Left | None) -> Listing:
    return files_in(folder, prefix, lambda path: not is_disposable(f"{folder}/{path}"), left)


def workspace(root: Path, left: Left | None = None) -> Listing:
    """The notebooks, and whatever else was saved beside them, but not the workloads' secret files."""
    secret = disk.read_json(root / WORKSPACE_SECRETS)
    found = _without_caches(root / "workspace", "workspace/", left)
    return {path: item for path, item in found.items() if path not in secret}


def listing(job: JobFolder, left: Left | None = None) -> Listing:
    """All of a job's results on this node.

    Earlier attempts come first, so that a copy cut short never has the newer file without the one it replaced.
    """
    left = {} if left is None else left
    present, attempts = saved(job, left), job.saved_state().get("attempts")
    links.follow(present, left, job.root, attempts[0]["began"] if attempts else _first_sign_of_life(job))
    found = {path: item for path, item in _earlier(job, left).items() if not _still_there(path, item[1], present)}
    for name in (*LOGS, PACKAGES, BATCH_SCRIPT):
        if (job.folder / name).exists():
            found[name] = (str(job.folder / name), (job.folder / name).stat())
    found.update(files_in(job.folder / "telemetry", "telemetry/", left=left))
    found.update(present)
    if (job.folder / by_hand.FOLDER).exists():
        found.update(_saved_by_hand(job, left))
    return found


def note_cleaned(job: JobFolder, removed: Stamps) -> None:
    disk.write_json(job.folder / CLEANED, {"version": 1, "ended": job.saved_state()["ended"], "files": removed})


def stamps_at_end(job: JobFolder) -> Stamps | None:
    """Of all that an ended job left on this node, even if it has been cleaned off since. None if that is not known."""
    if not (job.folder / "request.json").exists():
        return None
    state, present = job.saved_state(), {path: stamp(status) for path, (_, status) in listing(job).items()}
    if not state.get("cleaned"):
        return present
    note = disk.read_json(job.folder / CLEANED)
    return {**note["files"], **present} if "files" in note and note.get("ended") == state["ended"] else None


def _saved_by_hand(job: JobFolder, left: Left) -> Listing:
    top, prefix = job.folder / by_hand.FOLDER, f"{by_hand.FOLDER}/"
    found = {}
    if checkout := Checkout.held_by(job.root, f"{job.id}+{by_hand.FOLDER}"):
        found = _listed(checkout.folder, f"{prefix}files/", checkout.written, left, relative_path)
    for area in ("outputs", "files", UNMOVED):
        found.update(files_in(top / area, f"{prefix}{area}/", left=left))
    for path in by_hand.copies_in(job.folder):
        found.pop(prefix + path, None)
    return found


def _first_sign_of_life(job: JobFolder) -> float:
    with contextlib.suppress(OSError):
        return (job.folder / "lock").stat().st_mtime
    return float("inf")


def checkout_of(job: JobFolder) -> Checkout | None:
    """The checkout, if the job's files are in it now."""
    try:
        checkout = Checkout(job.root, job.request["checkout"])
    except Damaged:
        return Checkout.held_by(job.root, job.id)
    return checkout if checkout.owner == job.id else None


def saved(job: JobFolder, left: Left | None = None) -> Listing:
    """What the job wrote on this node. The checkout is read first, since files may be moving out of it."""
    checkout, troubles = checkout_of(job), {} if left is None else left
    written = _listed(checkout.folder, "files/", checkout.written, troubles, relative_path) if checkout else {}
    if checkout and checkout.owner != job.id:  # The next job has moved in meanwhile.
        written = {}
    found = files_in(job.folder / "outputs", "outputs/", left=troubles)
    for folder in sorted(job.folder.glob(f"{UNMOVED}/*")):
        found.update(_without_caches(folder, "files/", troubles))
    found.update(files_in(job.folder / "files", "files/", left=troubles))
    found.update(written)
    for path, copied in disk.read_json(job.borrowed).items():
        if path in found and stamp(found[path][1]) == copied:
            del found[path]
    return found


def noted_code(job: JobFolder) -> str | None:
    """The code that the job's saved files were written over."""
    return disk.read_json(job.folder / "code.json").get("code")


def note_code(job: JobFolder, code: str) -> None:
    if noted_code(job) != code:
        disk.write_json(job.folder / "code.json", {"code": code})


def _earlier(job: JobFolder, left: Left | None = None) -> Listing:
    return files_in(job.folder / "earlier", "earlier/", left=left)


def _still_there(path: str, status: os.stat_result, present: Listing) -> bool:
    now = present.get(path.split("/", 2)[-1])
    return now is not None and stamp(now[1]) == stamp(status)


def keep_earlier(job: JobFolder, attempt: int) -> None:
    """Copy what an attempt saved, in case the next one starts from zero and overwrites it."""
    files, target = saved(job), job.folder / "earlier" / f"attempt{attempt}"
    disk.need_space(job.root, sum(status.st_size for _, status in files.values()), "a copy of the last attempt")
    for path, (source, _) in files.items():
        try:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            disk.remove(job.folder / "copying")
            shutil.copy2(source, job.folder / "copying", follow_symlinks=False)
            os.replace(job.folder / "copying", target / path)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                raise


def prune_earlier(job: JobFolder) -> None:
    """Keep only the copies of what a later attempt changed or deleted."""
    earlier = _earlier(job)
    present = saved(job) if earlier else {}
    for path, (source, status) in earlier.items():
        if _still_there(path, status, present):
            os.unlink(source)


def tail(path: Path, size: int = 1 << 14) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)
