"""A job's inputs: uploaded to the first node and passed on from there, downloaded, or already on the node."""

from __future__ import annotations

import os
import shutil
import socket
import stat
import time
from pathlib import Path
from typing import Iterable, NamedTuple, TypedDict

from ..files import blobs, sharing
from ..files.blobs import Blobs
from ..files.checkout import LINKED_INPUTS
from ..protocol import frames, manifest
from ..protocol.advice import fab
from ..protocol.errors import HerdError, SetupError
from ..protocol.manifest import Entry, Manifest
from ..protocol.records import Contact, InputSource, Secrets
from ..system import disk, scratch
from . import peers

_COPIED_BYTES_INSIDE = 10 << 30
"""For all of a node's copies of an input that lies in the workload, which is the likelier to be written to."""


class Obtained(NamedTuple):
    path: str
    version: str = ""
    """The digest of its manifest."""


class Layout(TypedDict, total=False):
    """The note beside a checkout's folder for an input."""

    version: str
    fingerprint: str
    cache: str
    """Where the blobs are, if the folder shares its files with them."""
    spoilings: list[str]
    """Those that the cache had when the present job got the folder."""


def obtain(
    root: Path, name: str, source: InputSource, private: Secrets, checkout: str = "", deploy: str = ""
) -> Obtained:
    """Each checkout has a folder of its own for an input, since jobs write into inputs.

    Jobs with the same `deploy` get the same version of a download.
    """
    if source["kind"] == "node":
        path = os.path.expanduser(source["path"])
        if not os.path.exists(path):
            raise SetupError(f"Input {name}: the node has no {path}.", "Correct the path, or upload it as a local one.")
        return Obtained(path)
    key, user = source["key"], _user(checkout, name)
    folder = root / "inputs" / f"{key}.{user}"
    with disk.locked(root / "inputs" / f"{key}.lock"):
        for earlier in set(folder.parent.glob(f"*.{user}*")) - {folder, _note_of(folder)}:
            disk.remove(earlier)
        if source["kind"] == "upload":
            cache = Blobs(root)
            pull_missing(root, name, key, private.get("head") or private.get("contact"))
            entries = cache.entries(key)
        else:
            from ..files.downloads import Download

            cache, addresses = Blobs(scratch.place(root, f"inputs/{key}")), private["addresses"][name]
            # A web input is named by its address alone. The key of one from S3 covers each object's ETag.
            can_change = [key] == [manifest.digest(address.encode()) for address in addresses.values()]
            entries = Download(cache, name, addresses).obtain(deploy, can_change, source.get("version", ""))
        if not _is_as_laid_out(folder, cache, entries):
            _require(cache, name, entries)
            _lay_out(folder, cache, entries, bool(source.get("inside")))
        layout, spoilings = disk.read_record(_note_of(folder), Layout), sorted(cache.spoilings())
        if layout["cache"] and layout["spoilings"] != spoilings:
            disk.write_json(_note_of(folder), {**layout, "spoilings": spoilings})
    return Obtained(str(folder / source["member"]), entries.digest)


def _user(checkout: str, name: str) -> str:
    return manifest.digest(f"{checkout} {name}".encode())[:8]


def _note_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-layout")


def spoiled(root: Path, name: str, checkout: str) -> HerdError | None:
    """Whether a shared file of the checkout's input has been written to since `obtain`."""
    for note in (root / "inputs").glob(f"*.{_user(checkout, name)}-layout"):
        layout = disk.read_record(note, Layout)
        if not layout.get("cache") or not os.path.exists(layout["cache"]):
            continue
        cache = Blobs(Path(layout["cache"]))
        entries = cache.entries(layout["version"])
        for entry in entries:
            if entry.is_file:
                cache.has(entry.content, entry.size)
        new = {each.partition(".")[0]: each for each in cache.spoilings() - set(layout["spoilings"])}
        for entry in entries:
            if entry.content in new:
                return HerdError(
                    f"Input {name} is too large to copy for each job, and this job or another wrote to its shared "
                    f"file {entry.path}. What was written is on the node, in {cache.spoiled}/{new[entry.content]}.",
                    f"Have the script save to $OUTPUT_DIR, or delete the file first. Then run: {fab('deploy')}",
                    "spoiled",
                )
    return None


def links(name: str, source: InputSource, path: str) -> list[Entry]:
    """For the job's folder. What the job writes behind one of them comes home, and a script finds it where it was."""
    targets = {source["inside"]: path} if source.get("inside") else {}
    if source["kind"] != "node" and (source["member"] or not targets):
        targets[f"{LINKED_INPUTS}/{name}"] = os.path.dirname(path) if source["member"] else path
    above = {str(folder) for place in targets for folder in list(Path(place).parents)[:-1]}
    folders = [Entry(folder, "", 0, stat.S_IFDIR | 0o755, 0) for folder in above]
    return [*folders, *(Entry(place, target, 0, stat.S_IFLNK, 0) for place, target in targets.items())]


def pull_missing(root: Path, name: str, key: str, leader: Contact | None) -> None:
    """Get what this node lacks of an upload from the one that has it, if that is another."""
    store = Blobs(root)
    if leader:
        with disk.locked(root / "inputs" / f"{key}.pull"):
            if not os.path.exists(store.path(key)) or store.missing(store.entries(key)):
                print(f"Getting {name} from node0", flush=True)
                _pull(store, key, leader)


def _lacking(cache: Blobs, entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.is_file and not cache.has(entry.content, entry.size)]


def _mend(cache: Blobs, entries: Iterable[Entry]) -> list[Entry]:
    """Take spoiled blobs back from the store. Returns the files that are still lacking."""
    lacking = _lacking(cache, entries)
    if lacking:
        from ..store import kept_inputs

        kept_inputs.take_back(cache.root, {entry.content for entry in lacking})
    return _lacking(cache, lacking)


def _require(cache: Blobs, name: str, entries: Manifest) -> None:
    if lacking := _mend(cache, entries):
        raise SetupError(
            f"Input {name}: an earlier job changed {lacking[0].path} on the node, and no store has the original.",
            f"To send it again, run: {fab('deploy')}",
        )


def _is_as_laid_out(folder: Path, cache: Blobs, entries: Manifest) -> bool:
    layout = disk.read_record(_note_of(folder), Layout)
    if layout.get("version") != entries.digest or not folder.exists():
        return False
    if layout["cache"] and cache.root != folder.parents[1] and _lacking(cache, entries):  # Links to another disk.
        return False
    return layout["fingerprint"] == sharing.fingerprint(disk.walk(folder), own=not layout["cache"])


def _lay_out(folder: Path, cache: Blobs, entries: Manifest, inside: bool) -> None:
    for path in (_note_of(folder), folder):
        disk.remove(path)
    folder.mkdir()
    count = size = 0
    for entry in entries:
        count, size = count + 1, size + entry.size
    copies = sum(each.is_dir() for each in folder.parent.glob(f"{folder.stem}.*"))
    cloned = sharing.can_clone(cache.path(entries.digest), folder)
    own = cloned or sharing.is_cheap(folder, count, size, _COPIED_BYTES_INSIDE // copies if inside else 0)
    same_disk = cache.root.stat().st_dev == folder.stat().st_dev
    for entry in entries:
        original, target = cache.path(entry.content), f"{folder}/{entry.path}"
        if not entry.is_file:
            os.makedirs(target, exist_ok=True)
        elif not (own or same_disk):  # The NVMe disk. What a job writes beside the file has to last.
            sharing.protect(original)
            os.symlink(original, target)
            os.utime(target, (blobs.seal_of(entry.content),) * 2, follow_symlinks=False)
        elif own or entry.mode & stat.S_IXUSR or not sharing.link(original, target):
            if not (cloned and sharing.clone(original, target)):
                shutil.copyfile(original, target)
            os.chmod(target, stat.S_IMODE(entry.mode))
            os.utime(target, (blobs.seal_of(entry.content),) * 2)
    fingerprint = sharing.fingerprint(disk.walk(folder), own)
    if _lacking(cache, entries):
        raise SetupError("Another job wrote to an input while it was being laid out.", f"Run: {fab('resume')}")
    shared = "" if own else str(cache.root)
    disk.write_json(
        _note_of(folder), Layout(version=entries.digest, fingerprint=fingerprint, cache=shared, spoilings=[])
    )


def _pull(store: Blobs, key: str, leader: Contact) -> None:
    with peers.call(leader, "files", {"key": key}) as (incoming, outgoing):
        store.add(frames.receive(incoming)[1])
        wanted = store.missing(store.entries(key))
        frames.send(outgoing, wanted)
        outgoing.flush()
        due = time.monotonic() + 10
        for count in range(len(wanted)):
            store.receive(incoming, *frames.receive(incoming))
            if time.monotonic() > due:
                due += 10
                print(f"{count + 1} of {len(wanted)} files", flush=True)


def share(root: Path, connection: socket.socket) -> None:
    """The leader's half of `_pull`."""
    store = Blobs(root)
    with connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing:
        entries = Path(store.path(frames.receive(incoming)[0]["key"])).read_bytes()
        frames.send(outgoing, {}, entries)
        outgoing.flush()
        by_digest = {entry.content: entry for entry in manifest.Manifest(entries)}
        wanted = frames.receive(incoming)[0]
        _mend(store, (by_digest[digest] for digest in wanted))
        for digest, offset in wanted.items():
            blobs.send(lambda *frame: frames.send(outgoing, *frame), store.path(digest), by_digest[digest], offset)
            disk.mark_busy(root)
