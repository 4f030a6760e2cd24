"""A job's inputs: uploaded to the first node and passed on from there, downloaded, or already on the node."""

from __future__ import annotations

import os
import socket
import stat
import time
from pathlib import Path

from ..files import blobs
from ..files.blobs import Blobs
from ..files.checkout import place
from ..protocol import frames, manifest
from ..protocol.errors import SetupError
from ..protocol.records import Contact, InputSource, Secrets
from ..system import disk
from . import peers


def obtain(root: Path, name: str, source: InputSource, private: Secrets) -> str:
    """The input's path on this node."""
    if source["kind"] == "node":
        path = os.path.expanduser(source["path"])
        if not os.path.exists(path):
            raise SetupError(f"Input {name}: the node has no {path}.", "Correct the path, or upload it as a local one.")
        return path
    folder = root / "inputs" / source["key"]
    with disk.locked(root / "inputs" / f"{source['key']}.lock"):
        if source["kind"] == "upload":
            _lay_out(root, name, source["key"], private.get("contact"))
        else:
            from ..system.download import download

            for path, address in private["addresses"][name].items():
                if not (folder / path).exists():
                    print(f"Downloading {path}", flush=True)
                    download(address, folder / path, f"Input {name}")
    return str(folder / source["member"])


def _lay_out(root: Path, name: str, key: str, leader: Contact | None) -> None:
    """Hard links to the blobs, so that an input takes its space once however many versions of it there are."""
    store, folder = Blobs(root), root / "inputs" / key
    if leader and (not os.path.exists(store.path(key)) or store.missing(store.entries(key))):
        print(f"Getting {name} from node0", flush=True)
        _pull(store, key, leader)
    folder.mkdir(exist_ok=True)
    for entry in store.entries(key):
        target = f"{folder}/{entry.path}"
        if not entry.is_file:
            os.makedirs(target, exist_ok=True)
            continue
        if not store.has(entry.content, entry.size):
            raise SetupError(f"Input {name}: an earlier job changed {entry.path} on the node.", "Deploy again.")
        if os.path.lexists(target):
            status = os.lstat(target)
            if (status.st_size, status.st_mtime) == (entry.size, blobs.SEALED):
                continue
            disk.remove(Path(target))
        if entry.mode & stat.S_IXUSR or not _link(store.path(entry.content), target):
            place(target, entry._replace(mtime=blobs.SEALED), store)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:  # Too many links to one file, or a file system without them.
        return False
    return True


def _pull(store: Blobs, key: str, leader: Contact) -> None:
    connection, _ = peers.dial(leader, {"files": True})
    with connection, connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing:
        try:
            frames.send(outgoing, {"key": key})
            outgoing.flush()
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
        except (EOFError, ConnectionError):
            raise SetupError("node0 stopped sending the input.", "Deploy again; it goes on from there.") from None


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
