"""A job's inputs: uploaded to the first node and passed on from there, downloaded, or already on the node."""

from __future__ import annotations

import os
import shutil
import socket
import stat
import time
from pathlib import Path
from typing import Callable, Iterable, NamedTuple

from ..files import blobs
from ..files.blobs import Blobs
from ..files.checkout import LINKED_INPUTS
from ..protocol import frames, manifest
from ..protocol.errors import SetupError
from ..protocol.manifest import Entry
from ..protocol.records import Contact, InputSource, Secrets
from ..system import disk, scratch
from . import peers

_COPIED_BYTES, _COPIED_BYTES_INSIDE, _COPIED_FILES = 256 << 20, 10 << 30, 10_000
"""Up to these an input is copied for each workload. One that lies in the workload is the likelier to be written to."""
_COPIED_BYTES_CONCURRENT = 1 << 20
"""Concurrent jobs have a folder each, and would multiply the copies."""


def obtain(root: Path, name: str, source: InputSource, private: Secrets, checkout: str = "") -> str:
    """The input's path on this node. Each checkout has a folder of its own for it, since jobs write into inputs."""
    if source["kind"] == "node":
        path = os.path.expanduser(source["path"])
        if not os.path.exists(path):
            raise SetupError(f"Input {name}: the node has no {path}.", "Correct the path, or upload it as a local one.")
        return path
    key, user = source["key"], manifest.digest(f"{checkout} {name}".encode())[:8]
    folder = root / "inputs" / f"{key}.{user}"
    with disk.locked(root / "inputs" / f"{key}.lock"):
        for earlier in set(folder.parent.glob(f"*.{user}")) - {folder}:
            disk.remove(earlier)
        if source["kind"] == "upload":
            files = _uploaded(root, name, key, private.get("head") or private.get("contact"))
        else:
            files = _downloaded(scratch.place(root, f"inputs/{key}"), name, private["addresses"][name])
        most = _COPIED_BYTES_INSIDE if source.get("inside") else _COPIED_BYTES
        _lay_out(folder, files, _COPIED_BYTES_CONCURRENT if "head" in private else most)
    return str(folder / source["member"])


def links(name: str, source: InputSource, path: str) -> list[Entry]:
    """For the job's folder. What the job writes behind one of them comes home, and a script finds it where it was."""
    targets = {source["inside"]: path} if source.get("inside") else {}
    if source["kind"] != "node" and (source["member"] or not targets):
        targets[f"{LINKED_INPUTS}/{name}"] = os.path.dirname(path) if source["member"] else path
    above = {str(folder) for place in targets for folder in list(Path(place).parents)[:-1]}
    folders = [Entry(folder, "", 0, stat.S_IFDIR | 0o755, 0) for folder in above]
    return [*folders, *(Entry(place, target, 0, stat.S_IFLNK, 0) for place, target in targets.items())]


class _Files(NamedTuple):
    entries: Iterable[Entry]
    """Can be gone through more than once."""
    original: Callable[[Entry], str]


def pull_missing(root: Path, name: str, key: str, leader: Contact | None) -> None:
    """Get what this node lacks of an upload from the one that has it, if that is another."""
    store = Blobs(root)
    if leader:
        with disk.locked(root / "inputs" / f"{key}.pull"):
            if not os.path.exists(store.path(key)) or store.missing(store.entries(key)):
                print(f"Getting {name} from node0", flush=True)
                _pull(store, key, leader)


def _uploaded(root: Path, name: str, key: str, leader: Contact | None) -> _Files:
    store = Blobs(root)
    pull_missing(root, name, key, leader)

    def original(entry: Entry) -> str:
        if not store.has(entry.content, entry.size):
            raise SetupError(f"Input {name}: an earlier job changed {entry.path} on the node.", "Deploy again.")
        return store.path(entry.content)

    return _Files(store.entries(key), original)


def _downloaded(folder: Path, name: str, addresses: dict[str, str]) -> _Files:
    from ..system.download import download

    entries = []
    for path, address in addresses.items():
        if not (folder / path).exists() or (folder / path).stat().st_mtime != blobs.SEALED:
            print(f"Downloading {path}", flush=True)
            download(address, folder / path, f"Input {name}")
            os.utime(folder / path, (blobs.SEALED, blobs.SEALED))
        entries.append(Entry(path, "", (folder / path).stat().st_size, stat.S_IFREG | 0o644, 0))
    above = sorted({str(parent) for path in addresses for parent in list(Path(path).parents)[:-1]})
    return _Files([*(Entry(path, "", 0, stat.S_IFDIR, 0) for path in above), *entries], lambda e: f"{folder}/{e.path}")


def _lay_out(folder: Path, files: _Files, most_copied: int) -> None:
    """A large input is made of hard links, so that it takes its space once however many versions of it there are."""
    count = size = difference = 0  # A sum of hashes compares millions of names in no memory.
    for entry in files.entries:
        count, size = count + 1, size + entry.size
        difference += hash(entry.path)
    for path, status in disk.walk(folder):
        difference -= hash(path) if stat.S_ISDIR(status.st_mode) or status.st_mtime == blobs.SEALED else 1
    if folder.exists() and not difference:
        return
    disk.remove(folder)
    folder.mkdir()
    copied = count <= _COPIED_FILES and size <= min(most_copied, shutil.disk_usage(folder).free / 4)
    for entry in files.entries:
        target = f"{folder}/{entry.path}"
        if not entry.is_file:
            os.makedirs(target, exist_ok=True)
        elif not copied and os.stat(files.original(entry)).st_dev != folder.stat().st_dev:
            os.symlink(files.original(entry), target)  # The NVMe disk. What a job writes beside it has to last.
            os.utime(target, (blobs.SEALED, blobs.SEALED), follow_symlinks=False)
        elif copied or entry.mode & stat.S_IXUSR or not disk.link(files.original(entry), target):
            shutil.copyfile(files.original(entry), target)
            os.chmod(target, stat.S_IMODE(entry.mode))
            os.utime(target, (blobs.SEALED, blobs.SEALED))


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
        for digest, offset in frames.receive(incoming)[0].items():
            blobs.send(lambda *frame: frames.send(outgoing, *frame), store.path(digest), by_digest[digest], offset)
            disk.mark_busy(root)
