"""The queue of concurrent jobs as the store has it, for when the first node is stopped or gone."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuherd.agent.protocol import damage, store_keys
from gpuherd.agent.protocol.batches import Batch
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.journal import Journal
from gpuherd.agent.protocol.records import JobRecord, decode
from gpuherd.agent.store import objects
from gpuherd.core.backends.interface import ReadableStore, backend_for

from ..cluster.destroyed import earlier_clusters
from ..cluster.nodes import Cluster


class StoredBatch(NamedTuple):
    store: ReadableStore
    journal: Journal
    code: str
    """The prefix of the file set that has it."""
    modified: float


def batches(cluster: Cluster, known: Mapping[str, JobRecord]) -> Iterator[StoredBatch]:
    """Those of all the stack's clusters, less the ones that the first node has spoken for in `known`."""
    for inventory in [*earlier_clusters(cluster), cluster.inventory]:
        with contextlib.suppress(HerdError):  # `stored` tells of a store that cannot be read.
            store = (cluster.backend if inventory is cluster.inventory else backend_for(inventory)).store()
            listed = store.listing(store_keys.BATCHES) if store else {}
            for key in sorted(key.removesuffix(".log") for key in listed if key.endswith(".log")):
                first, _, queued = key.removeprefix(store_keys.BATCHES).partition("_")
                if store and not (first in known and f"{known[first].get('queued', 0):.6f}" == queued):
                    with contextlib.suppress(damage.Damaged):
                        if found := objects.read_intact(store, f"{key}.json", damage.STORED_BATCH):
                            journal = Journal(decode(Batch, found))
                            journal.replay(store.get(f"{key}.log") or b"")
                            yield StoredBatch(store, journal, found["code"], listed[f"{key}.log"].modified)


def records(cluster: Cluster, known: Mapping[str, JobRecord], first_answered: bool) -> Iterator[JobRecord]:
    first = cluster.live[cluster.names[0]].state
    for batch in batches(cluster, known):
        still_there = batch.journal.about["cluster"] == cluster.inventory.cluster and first != "gone"
        for job in batch.journal.records(scheduled=first == "running", has_secrets=True).values():
            if job["state"] == "queued" and (first_answered or not still_there):
                reason = "The queue went with its node before the job had started."
                job.update({"state": "interrupted", "phase": "ended", "ended": batch.modified})
                job.update({"reason": reason, "remedy": "", "cause": "lost"})
            yield job
