"""Free a node's disk, or leave the node altogether. Results go only when the client has them or says so."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from .environments import containers
from .environments.builds import Built
from .files.blobs import Blobs
from .files.checkout import UNMOVED, Checkout
from .jobs import batches, job_folder, results
from .jobs.job_folder import Job
from .jobs.queue import unfinished
from .protocol.damage import Damaged
from .protocol.errors import HerdError
from .protocol.records import FINAL, JobRequest
from .protocol.replies import CleanReport, Stamps
from .runner import services
from .system import disk, scratch

_RECORDS = ("request.json", "state.json", "telemetry", results.PACKAGES, results.BATCH_SCRIPT, *results.LOGS)
_SAVED = ("outputs", "files", "earlier", UNMOVED)
MADE_BY_US = ".made-by-gpuherd"
"""Marks a `workDir` that did not exist before."""


def _size(path: Path) -> int:
    return sum(status.st_size for _, status in disk.walk(path))


def _harvest_all(root: Path) -> None:
    for folder in root.glob("work/*"):
        if folder.is_dir():
            Checkout(root, folder.name).harvest()


def clean(root: Path, fetched: dict[str, Stamps], cache: bool, unfetched: bool) -> CleanReport:
    """Free the node's disk of what can be had again.

    `fetched` has the stamps of the files that the client holds, by job. Returns what was freed and what kept.
    """
    before, kept = shutil.disk_usage(root).free, {}
    in_use = bool(list(unfinished(root)) or services.running(root)) or batches.status(root) is not None
    if not in_use:
        # First, since on a full disk the rest needs room to make folders and write records.
        containers.remove_images(root)
        for name in ("envs", "downloads", "staged", "handed"):
            disk.remove(root / name)
        with contextlib.suppress(OSError):
            _harvest_all(root)
            disk.remove(root / "work")
    needed, cache_needed = [], False
    awaited = _awaited(root)
    for job in job_folder.every(root):
        state, have = job.state(), fetched.get(job.id, {})
        left: results.Left = {}
        lacking = [
            (source, status.st_size or 1)
            for path, (source, status) in results.listing(job, left).items()
            if path.startswith(_SAVED) and have.get(path) != results.stamp(status)
        ]
        missing = sum(size for _, size in lacking) + len(left)
        if state["state"] not in FINAL or job.id in awaited:
            needed.append(job)
        elif missing and not unfetched:
            needed.append(job)
            kept[job.id] = missing
            cached = tuple(os.path.realpath(path) + "/" for path in scratch.both(root, "cache"))
            cache_needed |= bool(left) or any(source.startswith(cached) for source, _ in lacking)
        elif not state.get("cleaned"):
            _drop_results(job)
    if cache and not (in_use or cache_needed):
        for path in scratch.both(root, "cache"):
            disk.remove(path)
    with contextlib.suppress(Damaged):  # There is no telling what such a job needs.
        _drop_uploads(
            root, [*(job.request for job in needed), *_queued(root)], keep_inputs=bool(services.running(root))
        )
    free = shutil.disk_usage(root).free
    return {
        "freed": max(0, free - before),
        "free": free,
        "unfetched": kept,
        "in_use": in_use,
        "cache": sum(map(_size, scratch.both(root, "cache"))),
    }


def _queued(root: Path) -> list[JobRequest]:
    """The requests of the batches with jobs that have not run, and may yet."""
    return [
        each.batch["request"]
        for each in batches.every(root)
        if each.journal.running or any("began" not in each.journal.known.get(job, {}) for job in each.journal.members)
    ]


def _awaited(root: Path) -> set[str]:
    """The jobs whose outputs a waiting job takes."""
    found = {source["job"] for each in _queued(root) for source in each["inputs"].values() if "job" in source}
    for job in unfinished(root):
        with contextlib.suppress(HerdError):
            found.update(source["job"] for source in job.request["inputs"].values() if "job" in source)
    return found


def _drop_results(job: Job) -> None:
    if checkout := results.checkout_of(job):
        disk.remove(checkout.folder)
        checkout.harvest()
    for name in _SAVED:
        disk.remove(job.folder / name)
    job.update(cleaned=True)


def _drop_uploads(root: Path, needed: list[JobRequest], keep_inputs: bool) -> None:
    blobs = Blobs(root)
    keys = {source["key"] for request in needed for source in request["inputs"].values() if "key" in source}
    digests = keys | {request["code"] for request in needed}
    for manifest in list(digests):
        with contextlib.suppress(HerdError):
            digests.update(entry.content for entry in blobs.entries(manifest))
    for built in root.glob("envs/*.json"):
        digests.update(fields[1] for fields in disk.read_record(built, Built).get("added", ()))
    for path in () if keep_inputs else (each for folder in scratch.both(root, "inputs") for each in folder.glob("*")):
        if path.stem not in keys:
            disk.remove(path)
    for name in set(os.listdir(blobs.folder)) - digests:
        disk.remove(Path(blobs.folder, name))


def leave(root: Path) -> list[str]:
    """End all that is ours, and delete all but results. Returns the folder if it still holds some."""
    batches.pause(root)
    for job in reversed(list(unfinished(root))):
        job.ask_to_stop("interrupted", "The cluster was destroyed.")
    while any(unfinished(root)):
        time.sleep(0.1)
    with disk.locked(root / "guard.lock"):  # Waits for the guard, which has a last entry to make.
        pass
    for service in services.running(root):
        service.stop()
    _harvest_all(root)
    containers.remove_images(root)
    for path in [*root.glob("jobs/*/*"), *root.iterdir()]:
        if path.name not in (("jobs", "workspace") if path.parent == root else (*_RECORDS, *_SAVED)):
            disk.remove(path)
    if any(root.iterdir()):
        return [str(root)]
    with contextlib.suppress(OSError):  # Other nodes may still be there.
        root.rmdir()
        root.parent.rmdir()
        if os.listdir(root.parents[1]) == [MADE_BY_US]:
            disk.remove(root.parents[1])
    return []
