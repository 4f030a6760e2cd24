"""Make an upload of one job's outputs, for the `job:` input of another."""

from __future__ import annotations

import contextlib
import stat
from pathlib import Path
from typing import Iterator

from ..files.blobs import Blobs
from ..jobs import uploads
from ..jobs.job_folder import JobFolder
from ..protocol import manifest
from ..protocol.advice import fab
from ..protocol.errors import HerdError, SetupError
from ..protocol.manifest import Entry
from ..protocol.records import Contact, InputSource, JobRecord
from ..system import disk
from . import exchange

STAGED_RECORD = "job.json"


def staged(root: Path, job: str) -> Path:
    """Where the results of a job that ran elsewhere, or has been cleaned away, are put."""
    return root / "staged" / job


@contextlib.contextmanager
def staging(root: Path, job: JobRecord) -> Iterator[Path | None]:
    """An empty folder for a job's results, which count once it has been filled. None if they are there already."""
    top = staged(root, job["id"])
    with disk.locked(top.with_suffix(".lock")):
        if disk.read_json(top / STAGED_RECORD).get("queued") == job["queued"]:
            yield None
            return
        disk.remove(top / STAGED_RECORD)
        disk.remove(top)
        (top / "outputs").mkdir(parents=True)
        yield top
        disk.write_json(top / STAGED_RECORD, job)


def outputs_here(root: Path, job: str) -> JobRecord | None:
    """The record of the job's latest turn of which this node has the first rank's outputs."""
    found = _place(root, job)
    return found and found[0]


def _place(root: Path, job: str) -> tuple[JobRecord, Path] | None:
    places = []
    own = JobFolder(root, job)
    with contextlib.suppress(HerdError):
        if own.has_its_files() and own.request["rank"] == 0:
            places.append((own.record(), own.folder))
    if record := disk.read_record(staged(root, job) / STAGED_RECORD, JobRecord):
        places.append((record, staged(root, job)))
    return max(places, key=lambda place: place[0]["queued"], default=None)


def is_at_hand(root: Path, source: InputSource) -> bool:
    """Whether an input names the bytes that an earlier attempt read, and the node still has them."""
    if "member" not in source:
        return False
    blobs = Blobs(root)
    with contextlib.suppress(HerdError):
        return not blobs.missing(blobs.entries(source["key"]))
    return False


def give(root: Path, name: str, source: InputSource, queued: float | None, first_node: Contact | None) -> InputSource:
    """The input, naming an upload that the first node then has. Empty if this node does not have those outputs.

    They are those of the parent's turn at `queued`, if that is given, and it has succeeded.
    """
    blobs, place = Blobs(root), _place(root, source["job"])
    if place is None or place[0]["state"] != "succeeded" or queued not in (None, place[0]["queued"]):
        return {}
    with uploads.in_use(root):
        try:
            found = _as_upload(blobs, name, source, place[1])
        except (HerdError, OSError):
            if _place(root, source["job"]) == place:
                raise
        if _place(root, source["job"]) != place:  # It has been resumed or cleaned meanwhile.
            return {}
        if source.get("key", found["key"]) != found["key"]:
            raise SetupError(
                f"Input {name} has changed: job {source['job']} has run again since.",
                f"Start a new job with: {fab('deploy', 'WORKLOAD')}",
                "input-changed",
            )
        blobs.sync()
        if first_node:
            exchange.deliver(blobs, found["key"], first_node)
    disk.remove(JobFolder(root, source["job"]).held)
    return found


def _as_upload(blobs: Blobs, name: str, source: InputSource, folder: Path) -> InputSource:
    parent, path = source["job"], source["path"]
    choices = (folder / "outputs" / path, folder / "files" / path, folder / path)
    top = next((each for each in choices if each.exists()), None)
    if top is None:
        saved = ", ".join(sorted(each.name for each in folder.glob("outputs/*"))[:20]) or "nothing"
        raise SetupError(f"Input {name}: job {parent} has no {path or 'outputs'}.", f"Its outputs hold: {saved}.")
    if top.is_dir() and not any(top.iterdir()):
        raise SetupError(
            f"Input {name}: job {parent} saved nothing there.", f"Name a path that it wrote: job:{parent}/PATH"
        )
    entries = [_store(blobs, top, top.name)] if top.is_file() else list(_store_below(blobs, top, ""))
    return {**source, "key": blobs.add(manifest.pack(entries)), "member": top.name if top.is_file() else ""}


def _store_below(blobs: Blobs, folder: Path, prefix: str) -> Iterator[Entry]:
    """Store a folder's files as blobs. Links are followed, since `last.pt` is often one, but not back up the tree."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield _store(blobs, path, prefix + path.name)
        elif path.is_dir() and path.resolve() not in [each.resolve() for each in path.parents]:
            yield Entry(prefix + path.name, "", 0, stat.S_IFDIR | 0o755, 0)
            yield from _store_below(blobs, path, f"{prefix}{path.name}/")


def _store(blobs: Blobs, path: Path, name: str) -> Entry:
    disk.mark_busy(blobs.root)
    status = path.stat()
    mode = stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)
    return Entry(name, blobs.add_file(str(path)), status.st_size, mode, 0)
