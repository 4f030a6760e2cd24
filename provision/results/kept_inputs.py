"""The inputs that a stack's clusters have kept in the store, and how a node gets them from there."""

from collections.abc import Iterator
from contextlib import suppress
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


def give(cluster: Nodes, link: Link, digests: set[str]) -> set[str]:
    """Have the node download those of the blobs that a store holds. Returns the rest."""
    for _, store in _stores(cluster):
        with suppress(HerdError):  # Some have expired, say.
            kept = file_set.contents(store, store_keys.INPUTS)
            files: dict[str, StoredFile] = {digest: kept[digest] for digest in digests & kept.keys()}
            if files:
                cluster.sink.say(
                    f"Taking {format_size(sum(each['stamp'][0] for each in files.values()))} of inputs from the store"
                )
                link.agent().take_inputs(files, stored.addresses(store, store_keys.INPUTS, files))
                digests = digests - files.keys()
        if not digests:
            break
    return digests


def give_whole(cluster: Nodes, link: Link, key: str) -> bool:
    """The input with that manifest, with nothing read from this machine. False unless the node now has all of it."""
    for _, store in _stores(cluster):
        with suppress(HerdError):
            if entry := file_set.contents(store, store_keys.INPUTS).get(key):
                parts = [store.get(file_set.part_key(store_keys.INPUTS, part)) or b"" for part, _ in entry["parts"]]
                if Manifest(packed := b"".join(parts)).digest == key:
                    return not give(cluster, link, set(link.agent(payload=packed).offer()))
    return False


def usage(cluster: Nodes) -> list[StoredInputs]:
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
