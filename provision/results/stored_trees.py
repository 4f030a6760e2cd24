"""The trees that a stack's clusters have kept in the store: jobs' code, and uploaded inputs."""

from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.manifest import Manifest
from gpuherd.agent.protocol.store_records import StoredFile
from gpuherd.agent.store import file_set
from gpuherd.core.backends.interface import ReadableStore, backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh.link import Link
from gpuherd.core.units import format_size

from ..cluster.destroyed import known_clusters
from ..cluster.nodes import Nodes
from . import stored


@dataclass(frozen=True)
class StoredBlobs:
    """A file set whose files are named by their digests."""

    store: ReadableStore
    prefix: str

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        return file_set.contents(self.store, self.prefix)

    def read(self, digest: str) -> Iterator[bytes]:
        for part, _ in self.files[digest]["parts"]:
            yield stored.read_part(self.store, self.prefix, part, "a job's code or input")

    def manifest(self, key: str) -> Manifest | None:
        return Manifest(b"".join(self.read(key))) if key in self.files else None

    def whole_tree(self, key: str) -> Manifest | None:
        """The tree's manifest, if all its files but the secret ones are here."""
        entries = self.manifest(key)
        return entries if entries and entries.keepable() <= self.files.keys() else None

    def give(self, link: Link, digests: Set[str]) -> None:
        """Have a node download those of the blobs that are here. They do not pass through this machine."""
        if files := {digest: self.files[digest] for digest in digests & self.files.keys()}:
            addresses = stored.addresses(self.store, self.prefix, files)
            link.agent().take_blobs(files, addresses, self.prefix == store_keys.INPUTS)


class StoredInputs(TypedDict):
    cluster: str
    bytes: int
    expires: float | None
    """When the first of them does."""


def _stores(cluster: Nodes) -> Iterator[tuple[Inventory, ReadableStore]]:
    """Those that the cluster's nodes can reach, newest first. One that does not answer only costs an upload."""
    for inventory in reversed(known_clusters(cluster)):
        with suppress(HerdError):
            if inventory.backend == cluster.inventory.backend and (store := backend_for(inventory).store()):
                yield inventory, store


def give_inputs(cluster: Nodes, link: Link, digests: Set[str]) -> Set[str]:
    """Have the node download those of the blobs that a store holds among its inputs. Returns the rest."""
    for _, store in _stores(cluster):
        with suppress(HerdError):  # Some have expired, say.
            kept = StoredBlobs(store, store_keys.INPUTS)
            if found := digests & kept.files.keys():
                size = sum(kept.files[digest]["stamp"][0] for digest in found)
                cluster.sink.say(f"Taking {format_size(size)} of inputs from the store")
                kept.give(link, found)
                digests = digests - found
        if not digests:
            break
    return digests


def give_whole_input(cluster: Nodes, link: Link, key: str) -> bool:
    """The input with that manifest, with nothing read from this machine. False unless the node now has all of it."""
    for _, store in _stores(cluster):
        with suppress(HerdError):
            entries = StoredBlobs(store, store_keys.INPUTS).manifest(key)
            if entries and entries.digest == key:
                return not give_inputs(cluster, link, link.agent(payload=entries.packed).offer().keys())
    return False


def inputs_usage(cluster: Nodes) -> list[StoredInputs]:
    found: list[StoredInputs] = []
    for inventory, store in _stores(cluster):
        with suppress(HerdError):
            if items := store.listing(file_set.part_key(store_keys.INPUTS, "")).values():
                keep = inventory.guarded.keep_results or inventory.guarded.keep_fetched
                expires = min(item.modified for item in items) + keep if keep else None
                found.append(
                    {"cluster": inventory.cluster, "bytes": sum(item.size for item in items), "expires": expires}
                )
    return found
