"""What the other nodes ask of the first, which has the queue: to give or take a tree, and to settle a choice."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import IO, ContextManager, TypedDict

from ..files import trees
from ..files.blobs import Blobs
from ..files.choices import Choices
from ..jobs import uploads
from ..protocol import frames
from ..protocol.errors import HerdError
from ..protocol.records import Contact
from ..system import disk, scratch
from . import peers


class Errand(TypedDict, total=False):
    do: str
    """`pull`, `deliver` or `settle`."""
    key: str
    """The tree's digest, or the version to settle on. With none, `settle` only asks."""
    source: str
    """What a choice is about. For a tree, the download that it is a version of, if it is no upload."""
    deploy: str


def input_lock(root: Path, key: str) -> Path:
    return root / "inputs" / f"{key}.lock"


def download_cache(root: Path, key: str) -> Blobs:
    return Blobs(scratch.place(root, f"inputs/{key}"))


def _call(first_node: Contact, errand: Errand) -> ContextManager[tuple[IO[bytes], IO[bytes]]]:
    return peers.call(first_node, "files", errand)


def pull_missing(root: Path, name: str, key: str, first_node: Contact | None) -> None:
    """Get what this node lacks of an upload from the first, if that is another."""
    store = Blobs(root)
    if first_node:
        with disk.locked(root / "inputs" / f"{key}.pull"):
            if not os.path.exists(store.path(key)) or store.missing(store.entries(key)):
                print(f"Getting {name} from node0", flush=True)
                with _call(first_node, Errand(do="pull", key=key)) as streams:
                    trees.take(store, *streams)


def deliver(store: Blobs, key: str, first_node: Contact, source: str = "") -> None:
    with _call(first_node, Errand(do="deliver", key=key, source=source)) as streams:
        try:
            trees.give(store, key, *streams)
        except HerdError as error:
            raise HerdError(f"A copy to node0 failed. {error.cause}", error.remedy, error.code) from None


class SharedChoices(Choices):
    """As a node other than the first has them. The first settles each choice, and keeps what was chosen."""

    def __init__(self, root: Path, deploy: str, first_node: Contact, is_alone: bool = False) -> None:
        """A job that `is_alone` in its deploy and on one node keeps its downloads to itself."""
        super().__init__(root, deploy)
        self.first_node, self.is_alone = first_node, is_alone

    def chosen(self, source: str) -> str:
        return super().chosen(source) or self._ask(source, "")

    def settle(self, source: str, version: str, download: Blobs | None = None) -> str:
        if download and not self.is_alone:
            deliver(download, version, self.first_node, source)
        return self._ask(source, version)

    def gather(self, source: str, version: str, download: Blobs) -> None:
        try:
            with _call(self.first_node, Errand(do="pull", key=version, source=source)) as streams:
                trees.take(download, *streams)
        except peers.PeerUnreachable:
            raise
        except HerdError:
            pass  # A stop has erased the first node's copy, say. The source may still have that version.

    def _ask(self, source: str, version: str) -> str:
        with _call(self.first_node, Errand(do="settle", key=version, source=source, deploy=self.deploy)) as streams:
            chosen: str = frames.receive(streams[0])[0]["chosen"]
        return chosen and Choices(self.root, self.deploy).settle(source, chosen)


def serve(root: Path, connection: socket.socket) -> None:
    """The first node's half of each errand."""
    with connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing, contextlib.ExitStack() as held:
        errand: Errand = frames.receive(incoming)[0]
        key, source = errand["key"], errand.get("source", "")
        if errand["do"] == "settle":
            choices = Choices(root, errand["deploy"])
            frames.send(outgoing, {"chosen": choices.settle(source, key) if key else choices.chosen(source)})
            return
        held.enter_context(uploads.in_use(root))
        if source and errand["do"] == "deliver":  # If this node is downloading the same, nothing needs to be sent.
            held.enter_context(disk.locked(input_lock(root, source)))
        store = download_cache(root, source) if source else Blobs(root)
        if errand["do"] == "deliver":
            trees.take(store, incoming, outgoing)
        else:
            trees.give(store, key, incoming, outgoing, lambda digests: take_back(store, digests))


def take_back(store: Blobs, digests: set[str]) -> None:
    """Mend spoiled blobs from the results store."""
    from ..store import kept_inputs

    kept_inputs.take_back(store.root, digests)
