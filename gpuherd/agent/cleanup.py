"""Free a node's disk, or leave the node altogether. Results go only when the client has them or says so."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path
from typing import NamedTuple

from . import selection
from .containers import docker
from .dispatch.lasting_queue import LastingQueue
from .environments.builds import Built
from .files.blobs import Blobs
from .files.checkout import UNMOVED, Checkout
from .jobs import batches, by_hand, job_folder, results, uploads
from .jobs.batches import BatchFile
from .jobs.job_folder import JobFolder
from .jobs.queue import unfinished
from .protocol.batches import UnderWay
from .protocol.damage import Damaged
from .protocol.errors import HerdError
from .protocol.records import FINAL, JobRequest
from .protocol.replies import CleanReport, Stamps
from .protocol.store_records import Remains
from .runner import services
from .store import objects
from .store.mirror import is_mirrored
from .system import disk, scratch

_RECORDS = (
    "request.json",
    "state.json",
    "borrowed.json",
    "telemetry",
    results.CLEANED,
    results.PACKAGES,
    results.BATCH_SCRIPT,
    *results.LOGS,
)
_SAVED = ("outputs", "files", "earlier", UNMOVED, by_hand.FOLDER)
MADE_BY_US = ".made-by-gpuherd"
"""Marks a `workDir` that did not exist before."""
_DISCARDED = "discarded-"
_MIRROR_SECONDS = 10
_HELD_SECONDS = 600
"""For which a client that has asked for a job's files is given to queue what needs them."""


def _size(path: Path) -> int:
    return sum(status.st_size for _, status in disk.walk(path))


def _harvest_all(root: Path) -> None:
    for folder in root.glob("work/*"):
        if folder.is_dir():
            Checkout(root, folder.name).harvest()


def clean(root: Path, fetched: dict[str, Stamps], under_way: UnderWay, cache: bool, unfetched: bool) -> CleanReport:
    """Free the node's disk of what can be had again. No job starts on the node meanwhile.

    `fetched` has the stamps of the files that the client holds, by job. Returns what was freed and what kept.
    """
    before = shutil.disk_usage(root).free
    if not unfetched:
        _wait_for_mirror(root)
    with uploads.unused(root) as no_upload, contextlib.ExitStack() as locks:
        with contextlib.suppress(OSError):  # On a disk too full for a new lock, nothing can start either.
            locks.enter_context(batches.starting(root))
        queued = _queued(root)
        is_set_up = any(any(root.glob(f"work/{name.partition('.')[0]}*")) for name in under_way["checkouts"])
        takes_outputs = any(each.journal.waiting and each.journal.job_inputs for each in queued)
        in_use = bool(list(unfinished(root)) or services.running(root)) or is_set_up or takes_outputs or not no_upload
        if not in_use:
            _drop_environments(root)
        waiting = [each.journal for each in queued if each.journal.waiting]
        parents = {source["job"] for journal in waiting for source in journal.job_inputs.values()}
        kept = _drop_fetched(root, fetched, {*under_way["jobs"], *parents}, unfetched)
        if cache and not (in_use or kept.in_cache or under_way["jobs"]):
            for path in scratch.both(root, "cache"):
                _discard(path)
        if no_upload and not takes_outputs:
            with contextlib.suppress(Damaged):  # There is no telling what such a job needs.
                requests = [job.request for job in kept.jobs]
                requests += [each.journal.request(next(iter(each.journal.members))) for each in queued]
                _drop_uploads(root, requests, keep_inputs=bool(services.running(root)))
    _empty_bin(root)
    free = shutil.disk_usage(root).free
    return {
        "freed": max(0, free - before),
        "free": free,
        "unfetched": kept.unfetched,
        "unmirrored": kept.unmirrored,
        "in_use": in_use,
        "cache": sum(map(_size, scratch.both(root, "cache"))),
    }


def _discard(path: Path) -> None:
    """Take a large folder out of use at once. It is deleted later, so that no job has to wait for that."""
    try:
        path.rename(path.with_name(f"{_DISCARDED}{time.time_ns():x}"))
    except OSError:
        disk.remove(path)


def _empty_bin(root: Path) -> None:
    for folder in {path.parent for path in scratch.both(root, "cache")} | {root}:
        for path in folder.glob(f"{_DISCARDED}*"):
            with contextlib.suppress(FileNotFoundError):  # Another clean has been quicker.
                disk.remove(path)


def _drop_environments(root: Path) -> None:
    docker.remove_images(root)
    for path in (*scratch.both(root, "envs"), *scratch.both(root, "downloads"), root / "staged", root / "handed"):
        _discard(path)
    if shutil.disk_usage(root).free < disk.SPARE_BYTES:  # The rest needs room to make folders and write records.
        _empty_bin(root)
    with contextlib.suppress(OSError):
        _harvest_all(root)
        _discard(root / "work")


class _Kept(NamedTuple):
    jobs: list[JobFolder]
    unfetched: dict[str, int]
    """The bytes of each job that stays for not being home."""
    unmirrored: list[str]
    """The jobs that stay only because the store does not have them yet."""
    in_cache: bool
    """Some results that are not home lie in the cache."""


def _drop_fetched(root: Path, fetched: dict[str, Stamps], awaited: set[str], unfetched: bool) -> _Kept:
    """Delete the results that are home."""
    needed, kept, unmirrored, cache_needed = [], {}, [], False
    cached = tuple(os.path.realpath(path) + "/" for path in scratch.both(root, "cache"))
    for job in job_folder.every(root):
        state, have = job.state(), fetched.get(job.id, {})
        if (
            state["state"] not in FINAL
            or job.id.partition("@")[0] in awaited
            or _is_held(job)
            or by_hand.is_open(job.folder)
        ):
            needed.append(job)
            continue
        left: results.Left = {}
        in_store = selection.matcher(_left_in_store(job))
        saved = {path: item for path, item in results.listing(job, left).items() if path.startswith(_SAVED)}
        lacking = [
            (source, status.st_size or 1)
            for path, (source, status) in saved.items()
            if have.get(path) != results.stamp(status) and not in_store(path)
        ]
        missing = sum(size for _, size in lacking) + len(left)
        if missing and not unfetched:
            needed.append(job)
            kept[job.id] = missing
            cache_needed |= bool(left) or any(source.startswith(cached) for source, _ in lacking)
        elif not unfetched and _awaits_mirror(job):
            needed.append(job)
            unmirrored.append(job.id)
        elif not state.get("cleaned"):
            _drop_results(job, {path: results.stamp(status) for path, (_, status) in saved.items()})
    return _Kept(needed, kept, unmirrored, cache_needed)


def _awaits_mirror(job: JobFolder) -> bool:
    """A job's files stay until the store has them, from where a resume takes them fastest. A full disk cannot wait."""
    state = job.state()
    if state["state"] not in FINAL or state.get("cleaned") or not objects.of_node(job.root):
        return False
    with contextlib.suppress(HerdError):
        return not is_mirrored(job) and shutil.disk_usage(job.root).free >= disk.SPARE_BYTES
    return False


def _wait_for_mirror(root: Path) -> None:
    """The guard copies a job within moments of its end."""
    patience = time.monotonic() + _MIRROR_SECONDS
    for job in job_folder.every(root):
        while time.monotonic() < patience and _awaits_mirror(job):
            time.sleep(0.1)


def _left_in_store(job: JobFolder) -> list[str]:
    """The job's `leave`, if the store has all of the job."""
    with contextlib.suppress(HerdError):
        return job.request["about"].get("leave", []) if is_mirrored(job) else []
    return []


def _is_held(job: JobFolder) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return time.time() < job.held.stat().st_mtime + _HELD_SECONDS
    return False


def _queued(root: Path) -> list[BatchFile]:
    """The batches with jobs that run, or that have not run and may yet be resumed."""
    queue = LastingQueue(root)
    begun = set(os.listdir(root / "jobs")) if (root / "jobs").is_dir() else set()
    found = {each.name: each for each in queue.unfinished()}
    for job, turn in queue.turns.items():
        batch = None if job in begun else queue.batch(turn.batch)
        if batch and job not in batch.journal.began:
            found[batch.name] = batch
    return list(found.values())


def _drop_results(job: JobFolder, saved: Stamps) -> None:
    """The state is written first, or the mirror would take the files for deleted. A full disk allows it only later."""
    unmirrored = True
    with contextlib.suppress(HerdError):
        unmirrored = not is_mirrored(job)
    job.update(cleaned=True, unmirrored=unmirrored)
    if checkout := results.checkout_of(job):
        disk.remove(checkout.folder)
        checkout.harvest()
    for name in _SAVED:
        disk.remove(job.folder / name)
    job.update(cleaned=True, unmirrored=unmirrored)
    with contextlib.suppress(OSError):
        results.note_cleaned(job, saved)


def _drop_uploads(root: Path, needed: list[JobRequest], keep_inputs: bool) -> None:
    blobs = Blobs(root)
    keys = {source["key"] for request in needed for source in request["inputs"].values() if "key" in source}
    digests = keys | {request["code"] for request in needed}
    for manifest in list(digests):
        with contextlib.suppress(HerdError):
            digests.update(entry.content for entry in blobs.entries(manifest))
    for built in scratch.for_builds(root).glob("envs/*.json"):
        digests.update(fields[1] for fields in disk.read_record(built, Built).get("added", ()))
    for path in () if keep_inputs else (each for folder in scratch.both(root, "inputs") for each in folder.glob("*")):
        if path.stem not in keys:
            disk.remove(path)
    for name in set(os.listdir(blobs.folder)) - digests:
        disk.remove(Path(blobs.folder, name))


def leave(root: Path) -> Remains:
    """End all that is ours, and delete all but results and the code that made them."""
    from .guard.on_host import ledgers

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
    docker.remove_images(root)
    remains = Remains(folders=[str(root)], jobs=[], ledgers=[])
    with contextlib.suppress(HerdError):
        remains["ledgers"] = [ledger for ledger, _ in ledgers(root)]
    blobs = Blobs(root)
    needed: set[str] = set()
    for job in job_folder.every(root):
        needed.update(source for source, _ in results.listing(job).values())  # Some lie in the cache, behind a link.
        with contextlib.suppress(HerdError):
            remains["jobs"].append({"request": job.request, "state": job.state(), "complete": False})
            needed.update(map(blobs.path, blobs.of_tree(job.request["code"])))
    for folder in ("blobs", "cache"):
        _keep_only(root / folder, needed)
    for path in [*root.glob("jobs/*/*"), *root.iterdir()]:
        if path.name not in (("jobs", "workspace", "blobs", "cache") if path.parent == root else (*_RECORDS, *_SAVED)):
            disk.remove(path)
    if any(root.iterdir()):
        return remains
    with contextlib.suppress(OSError):  # Other nodes may still be there.
        root.rmdir()
        root.parent.rmdir()
        if os.listdir(root.parents[1]) == [MADE_BY_US]:
            disk.remove(root.parents[1])
    return {**remains, "folders": []}


def _keep_only(folder: Path, needed: set[str]) -> None:
    """Delete the folder, or if some of its files are needed, all the others. Links stay, since they may lead there."""
    tops = (str(folder), os.path.realpath(folder))
    if not any(path.startswith(f"{top}/") for path in needed for top in tops):
        disk.remove(folder)
        return
    disk.unprotect(folder)
    for path, status in disk.walk(folder):
        if stat.S_ISREG(status.st_mode) and needed.isdisjoint(f"{top}/{path}" for top in tops):
            (folder / path).unlink()
