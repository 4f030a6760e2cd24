"""Wait for a job to end, also through the loss of its spot nodes, which the cluster replaces by itself."""

from time import monotonic, sleep

from gpuherd.agent.protocol.batches import STOPPED_EARLY, goes_on
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, has_started

from ..cluster.nodes import Nodes
from . import find, queue
from .ahead import fetch_request
from .follow import follow

_STATUS = {"cancelled": 143, "interrupted": 75, "queued": 75, "unknown": 1}

_POLL_SECONDS = 5
_REQUEUE_SECONDS = 600
"""With every node running, the longest that the queue can take to put a lost job back. A notice alone is 120."""


def exit_status(job: JobRecord) -> int:
    if job.get("cause") in (STOPPED_EARLY, "held"):
        return int(job["cause"] == "held")
    return _STATUS.get(job["state"]) or job["exit_code"] or 0


def until_ended(cluster: Nodes, job: JobDescription, logs: bool, fetch_next: bool = False) -> JobRecord:
    """Wait for a job's last record. With `logs` they go to the sink."""
    then = fetch_request(cluster, job) if fetch_next else []
    while True:
        record = queue.started(cluster, job, wait=True)
        if has_started(record):
            record = follow(cluster, record, record["nodes"] if logs else [], news_only=True, then=then)
        if not _awaits_a_node(cluster, record):
            return record
        job = record = _after_replacement(cluster, record)
        if goes_on(record) or not cluster.still_connected():
            return record
        if record.get("cause") == "secrets":  # They went with the node, and this environment may have them.
            queue.go_on(cluster)


def _awaits_a_node(cluster: Nodes, job: JobRecord) -> bool:
    if not (job.get("spot") and cluster.inventory.guarded.replaces_nodes):
        return False
    if job["cluster"] != cluster.inventory.cluster:
        return False
    return goes_on(job) or (job["state"] == "queued" and cluster.live[cluster.names[0]].state == "pending")


def _after_replacement(cluster: Nodes, job: JobRecord) -> JobRecord:
    """The job's record once the queue has it again. It is the old one if the cluster stops instead."""
    deadline, said = monotonic() + _REQUEUE_SECONDS, False
    while monotonic() < deadline:
        cluster.refresh()
        states = {found.state for found in cluster.live.values()}
        if states - {"pending", "running"}:
            break
        if not said:
            cluster.sink.say("A spot node was lost. The job goes on when another is up, whether or not you wait")
            said = True
        if "pending" in states:
            deadline = monotonic() + _REQUEUE_SECONDS
        elif (now := _present_record(cluster, job)) and not goes_on(now):
            return now
        sleep(_POLL_SECONDS)
    return job


def _present_record(cluster: Nodes, job: JobRecord) -> JobRecord | None:
    """None while the first node does not answer, since the store's word is then from before the loss."""
    try:
        cluster.link(cluster.names[0]).agent().unfinished()
        return find.pick(find.records(cluster, ids=[job["id"]]), job["id"])
    except HerdError:
        return None
