"""Bring a job's exact code home to `runs/JOB_ID/code`, with what a rerun needs in `code.json` beside it."""

import json
import os
import shutil
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from gpuherd.agent.files.blobs import BlobHeader, Blobs
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, JobError, VersionError
from gpuherd.agent.protocol.manifest import Entry, Manifest
from gpuherd.agent.protocol.records import JobDescription, JobRequest
from gpuherd.agent.store import file_set
from gpuherd.agent.system import disk
from gpuherd.core.ssh.link import Link

from ..cluster.destroyed import holder_of
from ..cluster.nodes import Nodes
from ..workload.secret_files import blanked
from . import stored
from .runs_folder import private_folder
from .stored_trees import StoredBlobs

VERSION = 1


class SavedCode(TypedDict):
    """What a rerun needs beside the code, as in code.json."""

    version: int
    request: JobRequest
    entries: list[Entry]


def fetch_code(cluster: Nodes, job: JobDescription) -> Path:
    """Fetch the code from the job's first node, or else the store. A copy that has been edited since is set aside."""
    if not job["nodes"]:
        raise JobError(
            f"Job {job['id']} has not started, so no node has its code.", f"To start it: {fab('resume', job=job['id'])}"
        )
    folder = private_folder(cluster.stack.runs, job["id"])
    with tempfile.TemporaryDirectory(dir=folder, prefix=".code") as scratch:
        blobs = Blobs(Path(scratch))
        try:
            with holder_of(cluster, job) as holder:
                stored.check_here(holder, job)
                request = _from_node(holder.link(job["nodes"][0]), job, blobs)
        except HerdError as error:
            request = _from_store(cluster, job, blobs, error)
        entries = [blanked(entry) for entry in blobs.entries(request["code"])]
        _lay_out(Path(scratch, "code"), entries, blobs)
        if (folder / "code").exists() and edited(folder / "code", entries):
            aside = tempfile.mkdtemp(dir=folder, prefix="code.old-")
            os.replace(folder / "code", aside)
            cluster.sink.warn(f"{folder / 'code'} differed from the job's code, and is now {aside}.")
        if not (folder / "code").exists():
            os.replace(Path(scratch, "code"), folder / "code")
    (folder / "code.json").write_text(json.dumps(SavedCode(version=VERSION, request=request, entries=entries)))
    return folder / "code"


def _from_node(link: Link, job: JobDescription, blobs: Blobs) -> JobRequest:
    def take(frame: BlobHeader, data: bytes) -> None:
        if frame:
            blobs.receive(link.incoming, frame, data)
        else:
            blobs.add(data)  # The manifest.

    return link.agent(take).code(job["id"])


def _from_store(cluster: Nodes, job: JobDescription, blobs: Blobs, why: HerdError) -> JobRequest:
    copy = stored.copy_of(cluster, job["id"], job["nodes"][0])
    gone = JobError(
        f"The code of job {job['id']} is in no store, and its node does not give it: {why.cause}", why.remedy
    )
    if copy is None or "code" not in copy.record:
        raise gone
    request, kept = copy.record["request"], StoredBlobs(copy.store, copy.record["code"])
    entries = kept.whole_tree(request["code"])
    if entries is None:
        raise gone
    with ThreadPoolExecutor(file_set.THREADS) as pool:
        list(pool.map(lambda digest: blobs.add(b"".join(kept.read(digest))), entries.keepable()))
    return request


def _lay_out(top: Path, entries: list[Entry], blobs: Blobs) -> None:
    """Build the code's folder. Links come last, so that nothing is written through one."""
    top.mkdir()
    for entry in sorted(entries, key=lambda entry: stat.S_ISLNK(entry.mode)):
        target = _inside(top, entry)
        if entry.is_secret:
            continue
        if stat.S_ISLNK(entry.mode):
            target.symlink_to(entry.content)
        elif entry.is_file:
            shutil.copyfile(blobs.path(os.path.basename(entry.content)), target)
            target.chmod(entry.mode & 0o700)  # A manifest does not say which files were private.
            os.utime(target, (entry.mtime, entry.mtime))
        else:
            target.mkdir(parents=True, exist_ok=True)


def _inside(top: Path, entry: Entry) -> Path:
    if not (top / entry.path).parent.resolve().is_relative_to(top.resolve()):
        raise JobError(
            f"The job's code has a file named {entry.path!r}, outside its folder.", "Check where it came from."
        )
    return top / entry.path


def edited(top: Path, entries: list[Entry]) -> list[str]:
    """The files that are missing from a folder, or differ."""

    def same(path: Path, entry: Entry) -> bool:
        return path.is_file() and manifest.name_of(manifest.hash_file(str(path))) == entry.content

    kept = (entry for entry in entries if entry.is_file and not entry.is_secret)
    return [entry.path for entry in kept if not same(_inside(top, entry), entry)]


def read_code(folder: Path) -> tuple[JobRequest, Manifest]:
    """What `fetch_code` left in a job's folder, provided that it is unchanged."""
    again = f"Whoever ran the job gets it with: {fab('fetch', code=True, job=folder.name)}"
    saved = disk.read_record(folder / "code.json", SavedCode)
    if saved.get("version", VERSION) > VERSION:
        raise VersionError(f"A newer gpuherd wrote {folder / 'code.json'}.", "Upgrade gpuherd.")
    if not saved.keys() >= SavedCode.__required_keys__:
        raise JobError(f"{folder} does not hold the job's code.", again)
    entries = [Entry(*fields) for fields in saved["entries"]]
    if changed := edited(folder / "code", entries):
        raise JobError(f"{folder / 'code' / changed[0]} is missing or has been edited.", again)
    return saved["request"], Manifest(manifest.pack(entries))
