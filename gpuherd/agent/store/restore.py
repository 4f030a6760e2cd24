"""Bring files back from the store: a whole job to a node that lacks it, or what a killed writer has torn."""

from __future__ import annotations

import http.client
import os
import stat
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from ..jobs import results, torn
from ..jobs.job_folder import JobFolder
from ..protocol import manifest, store_keys
from ..protocol.errors import HerdError, StoreError, explain
from ..protocol.records import JobRequest, JobState
from ..protocol.store_records import StoredFile
from ..system import disk, download
from ..system.pools import in_order
from . import file_set, objects
from .file_set import THREADS

Source = Callable[[str], "bytes | None"]
"""Gives the part with that digest."""


def restore(
    job: JobFolder, request: JobRequest, state: JobState, files: dict[str, StoredFile], addresses: dict[str, str]
) -> None:
    """Put a job back on this node from the store.

    `files` has a file set's entries by their paths below the node's root. `addresses` says where each part is.
    """
    job.folder.mkdir(parents=True, exist_ok=True)
    download_files(job.root, {job.root / path: entry for path, entry in files.items()}, addresses)
    complete(job, request, state, {job.root / path: entry for path, entry in files.items()})


def complete(job: JobFolder, request: JobRequest, state: JobState, files: dict[Path, StoredFile]) -> None:
    """Make a job of a folder, once these files are in their places."""
    disk.sync([path for path, entry in files.items() if "target" not in entry])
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


def mend(job: JobFolder) -> list[str]:
    """Put back the last whole version of each file that is known to be torn. Returns warnings.

    It is done once, so that the user can undo it.
    """
    try:
        with disk.locked(job.folder / "mend.lock"):
            warnings = _mend(job)
            torn.forget(job.folder)
    except (HerdError, OSError) as error:
        cause = explain(error).cause
        return [f"A half-written file of job {job.id} was not replaced from the store. {cause}"]
    return warnings


def _mend(job: JobFolder) -> list[str]:
    listing = results.listing(job)
    paths, store = torn.among(job.folder, listing), objects.of_node(job.root)
    if not paths:
        return []
    prefix = store_keys.file_set(job.id, job.request["about"]["nodes"][job.request["rank"]])
    index = file_set.read_index(store, prefix) if store else file_set.Index({}, {})
    warnings = []
    for path in paths:
        source, status = listing[path]
        warning = f"{path} was open for writing when the job was killed, so it may be half written."
        if store and (whole := index.whole_before(path, status)):
            # Linked, not moved: a mirror that missed the name would take it for deleted.
            disk.remove(Path(source + torn.PARTIAL))
            os.link(source, source + torn.PARTIAL)
            copy_files(job.root, {Path(source): whole}, store, prefix)
            warning += f" It is now {path}{torn.PARTIAL}, and the last whole version is back in its place."
        warnings.append(warning)
    return warnings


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
