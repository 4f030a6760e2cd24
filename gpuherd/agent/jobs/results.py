"""What a job has produced on this node, and how it is sent home."""

from __future__ import annotations

import os
import re
import shutil
import stat
from pathlib import Path
from typing import Callable, Dict, Tuple

from ..files.checkout import Checkout, is_cache
from ..protocol import frames
from ..protocol.replies import FileFrame, Stamps
from ..system import disk
from .job_folder import Job

Listing = Dict[str, Tuple[str, os.stat_result]]
"""Path among the results -> (path on the node, status)."""
LOGS = ("setup.txt", "log.txt")
_SAVED = ("outputs", "files")


def stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def only_grows(path: str) -> bool:
    return path in LOGS or path.startswith("telemetry/")


def files_in(folder: Path, prefix: str, enter: Callable[[str], bool] = lambda path: True) -> Listing:
    return {
        prefix + path: (f"{folder}/{path}", status)
        for path, status in disk.walk(folder, enter)
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    }


def workspace(root: Path) -> Listing:
    """The notebooks, and whatever else was saved beside them."""
    return files_in(root / "workspace", "workspace/", lambda path: not is_cache(f"{root}/workspace/{path}"))


def listing(job: Job) -> Listing:
    """Earlier attempts come first, so that a copy cut short never has the newer file without the one it replaced."""
    present = _saved(job)
    found = {path: item for path, item in _earlier(job).items() if not _still_there(path, item[1], present)}
    for name in LOGS:
        if (job.folder / name).exists():
            found[name] = (str(job.folder / name), (job.folder / name).stat())
    return {**found, **files_in(job.folder / "telemetry", "telemetry/"), **present}


def _saved(job: Job) -> Listing:
    found = {path: item for name in _SAVED for path, item in files_in(job.folder / name, f"{name}/").items()}
    checkout = Checkout(job.root, job.request["checkout"])
    if checkout.owner == job.id:
        written = {f"files/{path}": (f"{checkout.folder}/{path}", status) for path, status in checkout.written()}
        if checkout.owner == job.id:  # Or the next job has moved in meanwhile.
            found.update(written)
    return found


def _earlier(job: Job) -> Listing:
    return files_in(job.folder / "earlier", "earlier/")


def _still_there(path: str, status: os.stat_result, present: Listing) -> bool:
    now = present.get(path.split("/", 2)[-1])
    return now is not None and stamp(now[1]) == stamp(status)


def keep_earlier(job: Job, attempt: int) -> None:
    """Copy what an attempt saved, in case the next one starts from zero and overwrites it."""
    saved, target = _saved(job), job.folder / "earlier" / f"attempt{attempt}"
    disk.need_space(job.root, sum(status.st_size for _, status in saved.values()), "a copy of the last attempt")
    for path, (source, _) in saved.items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        disk.remove(job.folder / "copying")
        shutil.copy2(source, job.folder / "copying", follow_symlinks=False)
        os.replace(job.folder / "copying", target / path)


def prune_earlier(job: Job) -> None:
    """Keep only the copies of what a later attempt changed or deleted."""
    earlier = _earlier(job)
    present = _saved(job) if earlier else {}
    for path, (source, status) in earlier.items():
        if _still_there(path, status, present):
            os.unlink(source)


def link_target(path: str, source: str) -> str:
    """Scripts link by absolute path, which means nothing at home. A link among the results becomes relative."""
    target = os.readlink(source)
    root = next((parent for parent in Path(source).parents if (parent / "node.json").exists()), None)
    if root:
        area, name = Path(source).relative_to(root).parts[:2]
        job = re.escape(name) if area == "jobs" else "[^/]+"
        inside = re.fullmatch(f"{re.escape(str(root))}/(?:jobs/{job}/(outputs/.+)|work/[^/]+/(.+))", target)
        if inside:
            return os.path.relpath(inside[1] or f"files/{inside[2]}", os.path.dirname(path))
    return target


def tail(path: Path, size: int = 1 << 14) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)


def send(put: Callable[[FileFrame, bytes], object], files: Listing, have: Stamps, begun: Stamps) -> None:
    """Frame the files that differ from `have`, going on from where `begun` says that a transfer stopped.

    Both map a path to its stamp; in `begun` an offset follows. The frames: one with `bytes`, then for each file
    a header, its content and one with `whole`, which is false if the file changed meanwhile.
    """
    offsets = {}
    for path, (_, status) in files.items():
        if have.get(path) == stamp(status):
            continue
        if only_grows(path):
            known = have.get(path, [0])[0]
            offsets[path] = known if known <= status.st_size else 0
        else:
            offsets[path] = begun[path][2] if begun.get(path, [])[:2] == stamp(status) else 0
    put({"bytes": sum(files[path][1].st_size - offset for path, offset in offsets.items())}, b"")
    for path, offset in offsets.items():
        source, status = files[path]
        header: FileFrame = {"path": path, "stamp": stamp(status), "offset": offset, "mode": status.st_mode}
        try:
            if stat.S_ISLNK(status.st_mode):
                put({**header, "target": link_target(path, source)}, b"")
            else:
                _send_file(put, header, source)
        except FileNotFoundError:
            continue
        except PermissionError:
            put({"unreadable": path}, b"")


def _send_file(put: Callable[[FileFrame, bytes], object], header: FileFrame, source: str) -> None:
    with open(source, "rb") as file:
        put(header, b"")
        left = header["stamp"][0] - file.seek(header["offset"])
        while left > 0:
            data = file.read(min(frames.CHUNK, left))
            if not data:
                break
            put({}, data)
            left -= len(data)
        unchanged = only_grows(header["path"]) or stamp(os.fstat(file.fileno())) == header["stamp"]
        put({"whole": unchanged and left == 0}, b"")
