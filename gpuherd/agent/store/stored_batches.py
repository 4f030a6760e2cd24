"""The store's copy of the queue: each batch with its journal, as the first node has mirrored them."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, NamedTuple

from ..protocol import damage, store_keys
from ..protocol.batches import VERSION, Batch
from ..protocol.errors import VersionError
from ..protocol.records import decode
from ..queue.journal import Journal
from .objects import Store

_THREADS = 8


class StoredBatch(NamedTuple):
    key: str
    """Without `.json` or `.log`."""
    journal: Journal
    log: bytes
    code: str
    """The prefix of the file set that has it."""
    modified: float


def read_all(store: Store, is_wanted: Callable[[str], bool] = lambda key: True) -> list[StoredBatch]:
    """Oldest first. A damaged one is left out."""
    listed = store.listing(store_keys.BATCHES)

    def read(key: str) -> StoredBatch | None:
        with contextlib.suppress(damage.Damaged):
            found = damage.parse(store.get(f"{key}.json") or b"", key, damage.STORED_BATCH)
            if found.get("version", VERSION) > VERSION:
                raise VersionError(f"A newer gpuherd wrote {key} in the store.", "Upgrade gpuherd.")
            code, log = found.pop("code"), store.get(f"{key}.log") or b""
            journal = Journal(decode(Batch, found))
            journal.replay(log)
            return StoredBatch(key, journal, log, code, listed[f"{key}.log"].modified)
        return None

    keys = (key[: -len(".log")] for key in listed if key.endswith(".log"))
    with ThreadPoolExecutor(_THREADS) as pool:
        return sorted(filter(None, pool.map(read, filter(is_wanted, keys))), key=lambda batch: batch.journal.queued)
