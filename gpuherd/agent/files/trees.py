"""Copy a tree that never changes: code, an input, or the outputs that another job takes.

A tree is named by the digest of its manifest. The receiver gets the manifest, says which blobs it lacks, and is sent
those. That is the same from the client to a node, between nodes, and from a node home.
"""

from __future__ import annotations

import contextlib
import time
from typing import IO, Any, Callable, Iterable, Iterator, Mapping, Set

from ..protocol import frames
from ..protocol.advice import fab
from ..protocol.errors import HerdError, SetupError, explain
from ..protocol.frames import Message
from ..protocol.manifest import Entry
from ..system import disk
from . import blobs
from .blobs import Blobs

_PROGRESS_SECONDS = 10
Mend = Callable[[Set[str]], object]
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


def give(store: Blobs, key: str, incoming: IO[bytes], outgoing: IO[bytes], mend: Mend = lambda digests: None) -> None:
    """Copy a tree to another node, which calls `take`. `mend` may bring back blobs that have been spoiled here."""
    with _refusals_told(outgoing):
        entries = store.entries(key)
        _say(outgoing, {}, entries.packed)
        wanted = _hear(incoming)[0]["wanted"]
        if spoiled := store.lacking(entry for entry, _ in wanted_entries(entries, wanted)):
            mend({entry.content for entry in spoiled})
            if spoiled := store.lacking(spoiled):
                raise SetupError(
                    f"An earlier job changed {spoiled[0].path} on the node that has it, and no store has the original.",
                    f"To send it again, run: {fab('deploy')}",
                )

    def put(message: Message, data: bytes) -> None:
        frames.send(outgoing, message, data)
        disk.mark_busy(store.root)

    send(put, entries, wanted, lambda entry: store.path(entry.content))
    outgoing.flush()
    _hear(incoming)


def take(store: Blobs, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    """The other half of `give`."""
    with _refusals_told(outgoing):
        wanted = store.missing(store.entries(store.add(_hear(incoming)[1])))
        _say(outgoing, {"wanted": wanted})
        due = time.monotonic() + _PROGRESS_SECONDS
        for count in range(1, len(wanted) + 1):
            store.receive(incoming, *_hear(incoming))
            if time.monotonic() > due:
                due += _PROGRESS_SECONDS
                print(f"{count} of {len(wanted)} files", flush=True)
        store.sync()
        _say(outgoing, {})


def _say(outgoing: IO[bytes], message: Message, payload: bytes = b"") -> None:
    frames.send(outgoing, message, payload)
    outgoing.flush()


def _hear(incoming: IO[bytes]) -> tuple[Any, bytes]:
    message, payload = frames.receive(incoming)
    if "error" in message:
        raise HerdError(*message["error"])
    return message, payload


@contextlib.contextmanager
def _refusals_told(outgoing: IO[bytes]) -> Iterator[None]:
    """The other node hears why, and does not take it for a broken connection."""
    try:
        yield
    except (HerdError, OSError) as error:
        why = explain(error)
        with contextlib.suppress(OSError):
            _say(outgoing, {"error": [why.cause, why.remedy, why.code]})
        raise
