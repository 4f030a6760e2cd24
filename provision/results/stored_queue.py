"""The queue as the store has it, for when the first node is stopped or gone."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import FINAL
from gpuherd.agent.queue import rules
from gpuherd.agent.queue.journal import Journal
from gpuherd.agent.queue.observations import Observation, Source
from gpuherd.agent.store import stored_batches
from gpuherd.core.backends.interface import ReadableStore, backend_for

from ..cluster.destroyed import earlier_clusters
from ..cluster.nodes import Nodes


class StoredBatch(NamedTuple):
    store: ReadableStore
    journal: Journal
    code: str
    """The prefix of the file set that has it."""
    modified: float


def batches(cluster: Nodes, is_wanted: Callable[[str], bool] = lambda key: True) -> list[StoredBatch]:
    """Those of all the stack's clusters, oldest first. `is_wanted` is given each one's key."""
    found: list[StoredBatch] = []
    for inventory in [*earlier_clusters(cluster), cluster.inventory]:
        with contextlib.suppress(HerdError):  # `stored` tells of a store that cannot be read.
            if store := (cluster.backend if inventory is cluster.inventory else backend_for(inventory)).store():
                kept = stored_batches.read_all(store, is_wanted)
                found += [StoredBatch(store, each.journal, each.code, each.modified) for each in kept]
    return sorted(found, key=lambda batch: batch.journal.queued)


def observations(cluster: Nodes, known: Iterable[Observation], only: Collection[str] | None) -> list[Observation]:
    """What the stored journals say. Those are not read that could add nothing to what is `known`."""
    needless = set()
    for seen in known:
        job = seen.record
        is_from_queue = seen.node == cluster.names[0] and seen.source in (Source.FOLDER, Source.QUEUE)
        is_here = job["cluster"] == cluster.inventory.cluster
        if (is_from_queue and is_here) or (job["state"] in FINAL and "sweep" not in job):
            needless.add(store_keys.batch(job["id"], job.get("queued", 0)))
    found = []
    is_stopped = cluster.names[0] not in cluster.running
    is_replaced = is_stopped and cluster.inventory.guarded.spot and cluster.live[cluster.names[0]].state == "pending"
    for batch in batches(cluster, lambda key: key not in needless):
        journal = batch.journal
        obstacle = rules.hold(journal)
        if is_stopped and not obstacle:
            obstacle = rules.AWAITS_NODE if is_replaced else rules.without_scheduler(journal)
        for job_id in journal.members if only is None else journal.members.keys() & only:
            record = journal.record(job_id, obstacle)
            found.append(Observation(record, Source.STORED_QUEUE, "node0", batch.modified))
    return found
