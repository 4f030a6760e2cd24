"""Wait for a job to end, replacing spot nodes that are taken back meanwhile."""

from gpuherd.agent.protocol.batches import STOPPED_EARLY
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, has_started

from ..cluster.nodes import Nodes
from . import queue
from .ahead import fetch_request
from .follow import follow

_STATUS = {"cancelled": 143, "interrupted": 75, "queued": 75, "unknown": 1}


def exit_status(job: JobRecord) -> int:
    if job.get("cause") in (STOPPED_EARLY, "held"):
        return int(job["cause"] == "held")
    return _STATUS.get(job["state"]) or job["exit_code"] or 0


def until_ended(cluster: Nodes, job: JobDescription, logs: bool, rerent: int, fetch_next: bool = False) -> JobRecord:
    """Wait for a job's last record.

    With `logs` they go to the sink. Up to `rerent` times, lost spot nodes are replaced and the job is resumed.
    """
    then = fetch_request(cluster, job) if fetch_next else []
    for left in range(rerent, -1, -1):
        job = record = queue.started(cluster, job, wait=True)
        if has_started(record):
            record = follow(cluster, job, job["nodes"] if logs else [], news_only=True, then=then)
        if record["state"] != "interrupted" or not left:
            break
        from . import spot

        try:
            if not spot.was_reclaimed(cluster, record):
                break
            job = spot.rent_and_resume(cluster, record)
        except HerdError as error:
            cluster.sink.warn(f"The job could not be resumed. {error}")
            break
    return record
