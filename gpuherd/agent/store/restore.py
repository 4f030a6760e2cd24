"""Bring files back from the store: a whole job to a node that lacks it, or what a killed writer has torn."""

from __future__ import annotations

import http.client
import os
import stat
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol import manifest
from ..protocol.errors import HerdError, StoreError, explain
from ..protocol.records import JobRequest, JobState
from ..protocol.store_records import StoreAddress, StoredFile
from ..system import disk, download
from ..system.pools import in_order
from . import file_set, objects, partial_writes
from .file_set import THREADS

Source = Callable[[str], "bytes | None"]
"""Gives the part with that digest."""


def restore(
    job: Job, request: JobRequest, state: JobState, files: dict[str, StoredFile], addresses: dict[str, str]
) -> None:
    """Put a job back on this node from the store.

    `files` has a file set's entries by their paths below the node's root. `addresses` says where each part is.
    """
    job.folder.mkdir(parents=True, exist_ok=True)
    download_files(job.root, {job.root / path: entry for path, entry in files.items()}, addresses)
    disk.sync([job.root / path for path, entry in files.items() if "target" not in entry])
    results.note_code(job, request.get("code", ""))
    disk.write_json(job.folder / "state.json", {**state, "cleaned": False})
    disk.write_json(job.folder / "request.json", request)  # Last, since it is what makes the folder a job.


def download_files(root: Path, files: dict[Path, StoredFile], addresses: dict[str, str]) -> None:
    """Put files from the store in their places."""

    def get(digest: str) -> bytes:
        with urllib.request.urlopen(addresses[digest], timeout=60) as reply:
            return bytes(reply.read())

    _place(root, files, get)


def copy_files(root: Path, files: dict[Path, StoredFile], store: objects.Store, prefix: str) -> None:
    """Put files in their places from a file set that the node can read by itself."""
    _place(root, files, lambda digest: store.get(file_set.part_key(prefix, digest)))


def mend(job: Job, attempt: int) -> list[str]:
    """After an attempt that did not succeed, take back what is whole only in the store. Returns warnings.

    It is done once for each attempt, so that the user can undo it.
    """
    note = disk.read_record(job.shelf_note, StoreAddress)
    if "prefix" not in note:
        return []
    try:
        with disk.locked(job.folder / "mend.lock"):
            warnings = [] if job.mended(attempt).exists() else _mend(job, note)
            job.mended(attempt).touch()
    except (HerdError, OSError) as error:
        cause = explain(error).cause
        return [f"A half-written file of job {job.id}, if it has one, was not replaced from the store. {cause}"]
    return warnings


def _mend(job: Job, note: StoreAddress) -> list[str]:
    store: objects.Store
    if "folder" in note:
        store = objects.Folder(Path(note["folder"]))
    else:
        from . import aws_client

        store = aws_client.Store(aws_client.Client(note["region"]), note["address"])
    files, listing = file_set.read_index(store, note["prefix"]), results.listing(job)
    paths = partial_writes.better_in_store(files, listing)
    torn = {path: Path(listing[path][0]) for path in paths if path in listing}
    for source in torn.values():  # Linked, not moved: a mirror that missed the name would drop the whole version.
        disk.remove(Path(f"{source}{partial_writes.PARTIAL}"))
        os.link(source, f"{source}{partial_writes.PARTIAL}")
    wanted = {torn.get(path, job.folder / path): files[path] for path in paths}
    _place(job.root, wanted, lambda digest: store.get(file_set.part_key(note["prefix"], digest)))
    return [
        f"{path} looks half written. It is now {path}{partial_writes.PARTIAL}, "
        "and the last whole version is back in its place."
        if path in torn
        else f"The job deleted {path}, and the next one looks half written, so it is back from the store."
        for path in paths
    ]


def _place(root: Path, files: dict[Path, StoredFile], source: Source) -> None:
    disk.need_space(root, sum(entry["stamp"][0] for entry in files.values()), "the job's saved files")

    def part(digest: str) -> bytes:
        problem: object = "it is damaged"
        for _ in range(3):
            disk.mark_busy(root)
            try:
                data = source(digest)
            except (OSError, http.client.HTTPException) as error:
                if download.has_expired(error):
                    raise StoreError(download.EXPIRED, download.SIGN_ANEW) from None
                problem = error
                continue
            if data is not None and manifest.digest(data) == digest:
                return data
        raise StoreError(f"A part of a saved file cannot be had from the store: {problem}.", "It may have expired.")

    def place(number: int, target: Path) -> None:
        entry, draft = files[target], root / f"restoring{os.getpid()}.{number}"
        disk.remove(draft)
        if "target" in entry:
            os.symlink(entry["target"], draft)
        else:
            with draft.open("wb") as file:
                for start in range(0, len(entry["parts"]), THREADS):
                    batch = [digest for digest, _ in entry["parts"][start : start + THREADS]]
                    file.writelines(parts.map(part, batch))
            draft.chmod(stat.S_IMODE(entry["mode"]))
        os.utime(draft, ns=(entry["stamp"][1],) * 2, follow_symlinks=False)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft, target)

    with ThreadPoolExecutor(THREADS) as parts, ThreadPoolExecutor(THREADS) as writers:
        list(in_order(writers, lambda numbered: place(*numbered), enumerate(files)))
