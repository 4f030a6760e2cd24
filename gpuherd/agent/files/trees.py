"""Copy a tree that never changes: code, an input, or the outputs that another job takes.

A tree is named by the digest of its manifest. The receiver gets the manifest, says which blobs it lacks, and is sent
those. That is the same from the client to a node, between nodes, and from a node home.
"""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Mapping

from ..protocol.manifest import Entry
from . import blobs

Wanted = Mapping[str, int]
"""The digests that a receiver lacks, each with the offset to start from."""


def wanted_entries(entries: Iterable[Entry], wanted: Wanted) -> Iterator[tuple[Entry, int]]:
    """One entry for each wanted blob, with its offset, so that equal files travel once."""
    left = dict(wanted)
    for entry in entries:
        if not left:
            return
        if entry.is_file and entry.content in left:
            yield entry, left.pop(entry.content)


def send(put: blobs.Put, entries: Iterable[Entry], wanted: Wanted, source: Callable[[Entry], str]) -> None:
    """Frame the wanted blobs for `Blobs.receive`. `source` says where an entry's bytes are."""
    for entry, offset in wanted_entries(entries, wanted):
        blobs.send(put, source(entry), entry, offset)
