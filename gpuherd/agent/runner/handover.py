"""Hand saved files on without the client: one job's outputs to the next job, and the first node's to the others."""

from __future__ import annotations

import os
import socket
import stat
from pathlib import Path
from typing import IO, Any, Iterator, TypedDict, cast

from ..files.blobs import Blobs
from ..files.checkout import Checkout
from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol import frames, manifest
from ..protocol.errors import HerdError, SetupError, explain
from ..protocol.manifest import Entry
from ..protocol.records import Contact, InputSource, Outcome
from ..system import disk
from . import peers


class Question(TypedDict, total=False):
    """To the first node: an input to resolve, or else the job whose saved files are wanted, less those in `own`."""

    job: str
    name: str
    source: InputSource
    own: list[str]


def staged(root: Path, job: str) -> Path:
    """Where the results of a job that ran elsewhere, or has been cleaned away, are put from the store."""
    return root / "staged" / job


def unmet(job: Job) -> Outcome | None:
    """Why the job must not start, if one whose outputs it takes has not succeeded. Call it at the job's turn."""
    for name, source in job.request["inputs"].items():
        if source["kind"] == "job" and not _note(job.root, job.id, name).exists():
            first = source["job"]
            state = Job(job.root, first).state().get("state", "succeeded")
            if state != "succeeded":
                reason = f"Its input {name} comes from job {first}, which is {state}."
                remedy = f"Once that has succeeded, run: fab resume --job {job.id}"
                return Outcome("cancelled", reason=reason, remedy=remedy, cause="dependency")
    return None


def resolve(root: Path, job: str, name: str, source: InputSource, leader: Contact | None) -> InputSource:
    """A `job:` input as an upload that the first node has. It is then the same on all nodes, and in all attempts."""
    if leader:
        with peers.call(leader, "question", Question(job=job, name=name, source=source)) as (answer, _):
            reply = frames.receive(answer)[0]
        if "error" in reply:
            raise SetupError(*reply["error"])
        return cast(InputSource, reply)
    note, blobs = _note(root, job, name), Blobs(root)
    with disk.locked(note.with_suffix(".lock")):
        found = disk.read_record(note, InputSource)
        if not found or not os.path.exists(blobs.path(found["key"])) or blobs.missing(blobs.entries(found["key"])):
            found = _as_upload(blobs, name, source)
            disk.write_json(note, found)
    if source.get("key", found["key"]) != found["key"]:
        raise SetupError(f"Input {name} has changed: job {source['job']} has run again since.", "Use fab deploy.")
    return found


def _note(root: Path, job: str, name: str) -> Path:
    return root / "handed" / f"{job}-{name}.json"


def _as_upload(blobs: Blobs, name: str, source: InputSource) -> InputSource:
    first, path = Job(blobs.root, source["job"]), source["path"]
    here = first.folder.exists() and not first.state().get("cleaned")
    folder = first.folder if here else staged(blobs.root, first.id)
    top = next(
        (each for each in (folder / "outputs" / path, folder / "files" / path, folder / path) if each.exists()), None
    )
    if top is None:
        saved = ", ".join(sorted(each.name for each in folder.glob("outputs/*"))[:20]) or "nothing"
        raise SetupError(f"Input {name}: job {first.id} has no {path or 'outputs'}.", f"Its outputs hold: {saved}.")
    print(f"Taking {name} from job {first.id}", flush=True)
    if top.is_dir() and not any(top.iterdir()):
        raise SetupError(
            f"Input {name}: job {first.id} saved nothing there.", f"Name a path that it wrote: job:{first.id}/PATH"
        )
    entries = [_store(blobs, top, top.name)] if top.is_file() else list(_store_below(blobs, top, ""))
    return {"kind": "upload", "key": blobs.add(manifest.pack(entries)), "member": top.name if top.is_file() else ""}


def _store_below(blobs: Blobs, folder: Path, prefix: str) -> Iterator[Entry]:
    """Store a folder's files as blobs. Links are followed, since `last.pt` is often one, but not back up the tree."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield _store(blobs, path, prefix + path.name)
        elif path.is_dir() and path.resolve() not in [each.resolve() for each in path.parents]:
            yield Entry(prefix + path.name, "", 0, stat.S_IFDIR | 0o755, 0)
            yield from _store_below(blobs, path, f"{prefix}{path.name}/")


def _store(blobs: Blobs, path: Path, name: str) -> Entry:
    status = path.stat()
    mode = stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)
    return Entry(name, blobs.add_file(str(path)), status.st_size, mode, 0)


def borrow(job: Job, leader: Contact) -> None:
    """Copy what the first node saved to this one, except where this one has a file of its own."""
    import tarfile  # Slow to import, and most jobs never come here.

    checkout = Checkout(job.root, job.request["checkout"])
    places = {"outputs": job.folder / "outputs", "files": checkout.folder}

    def place(path: str) -> Path:
        area, _, below = path.partition("/")
        return places[area] / below

    for path, stamp in disk.read_json(job.borrowed).items():  # The first node may have newer ones by now.
        if os.path.lexists(place(path)) and results.stamp(place(path).lstat()) == stamp:
            place(path).unlink()
    stamps, draft = {}, job.folder / "borrowing"
    question = Question(job=job.request["about"]["id"], own=list(results.saved(job)))
    try:
        with peers.call(leader, "question", question) as (answer, _), tarfile.open(fileobj=answer, mode="r|") as packed:
            for member in packed:
                path, target = member.name, place(member.name)
                if (
                    any(each.is_file() or each.is_symlink() for each in target.parents if job.root in each.parents)
                    or target.is_dir()
                ):
                    continue
                disk.remove(draft)
                disk.need_space(job.root, member.size, "what the first node saved")
                if member.issym():
                    draft.symlink_to(member.linkname)
                else:
                    packed.makefile(member, str(draft))
                    draft.chmod(member.mode)
                    os.utime(draft, (member.mtime, member.mtime))
                target.parent.mkdir(parents=True, exist_ok=True)
                stamps[path] = results.stamp(draft.lstat())
                os.replace(draft, target)
    except tarfile.TarError as error:
        raise SetupError(f"The first node stopped sending what it saved: {error}.", "Run: fab resume") from None
    finally:
        disk.write_json(job.borrowed, stamps)
    if stamps:
        print(f"Took {len(stamps)} saved file{'s' * (len(stamps) > 1)} from the first node", flush=True)


def answer(root: Path, connection: socket.socket) -> None:
    """The first node's half of `resolve` and `borrow`."""
    with connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing:
        asked: Question = frames.receive(incoming)[0]
        if "source" in asked:
            reply: Any
            try:
                reply = resolve(root, asked["job"], asked["name"], asked["source"], None)
            except (HerdError, OSError) as error:
                reply = {"error": [explain(error).cause, explain(error).remedy]}
            frames.send(outgoing, reply)
        else:
            _send_saved(Job(root, asked["job"]), set(asked["own"]), outgoing)


def _send_saved(job: Job, own: set[str], outgoing: IO[bytes]) -> None:
    import tarfile

    with tarfile.open(fileobj=outgoing, mode="w|", bufsize=frames.CHUNK) as packed:
        for path, (source, status) in results.saved(job).items():
            if path in own:
                continue
            member = tarfile.TarInfo(path)
            member.mode, member.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, results.link_target(path, source)
                packed.addfile(member)
            elif os.access(source, os.R_OK):
                member.size = status.st_size
                with open(source, "rb") as file:
                    packed.addfile(member, file)
