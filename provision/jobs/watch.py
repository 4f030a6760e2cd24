"""Follow many jobs at once, and estimate what the rest of them will take."""

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuherd.agent.protocol.batches import STOPPED_EARLY, is_stalled
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import FINAL, JobRecord

from ..cluster.nodes import Nodes
from ..results.download import summary
from . import find
from .follow import PATIENCE


def is_under_way(job: JobRecord) -> bool:
    return job["state"] not in FINAL and not is_stalled(job)


def watch(cluster: Nodes, jobs: Sequence[JobRecord]) -> Iterator[list[JobRecord]]:
    """The jobs' records, again and again, until each has ended or stalled."""
    known, heard, settled = {job["id"]: job for job in jobs}, time.monotonic(), False
    changed = heard
    while True:
        began = time.monotonic()
        try:
            wanted = [job["id"] for job in known.values() if job["state"] not in FINAL]
            latest = {job["id"]: job for job in find.records(cluster, ids=wanted)}
            heard = time.monotonic()
            changed = heard if any(job["state"] != known[key]["state"] for key, job in latest.items()) else changed
            known |= latest
        except HerdError as error:  # A node may just have stopped.
            if time.monotonic() > heard + PATIENCE:
                raise
            cluster.warn_once(f"{error.cause} The jobs do not depend on the connection. Trying again")
        asking = time.monotonic() - began
        yield list(known.values())
        if not find.unfinished(known.values()) or (settled and not any(map(is_under_way, known.values()))):
            return
        settled = not any(map(is_under_way, known.values()))  # Seen twice, since a scheduler may be restarting.
        time.sleep(max(0.25, 3 * asking, min(5, (heard - changed) / 20)))  # Or the asking would keep a node awake.


class Projection(NamedTuple):
    seconds_left: float
    seconds: float
    """From the first job's start to the last one's end."""
    usd: float


def project(jobs: Sequence[JobRecord], at_a_time: int) -> Projection | None:
    """For when the unfinished jobs take as long as those that have succeeded. None until one has."""
    timed = [summary(job) for job in jobs]
    if not (done := [job for job in timed if job["state"] == "succeeded"]):
        return None
    usual, price = statistics.fmean(job["seconds"] for job in done), statistics.fmean(j["hourly_usd"] for j in done)
    rest = [max(0.0, usual - job["seconds"]) for job in find.unfinished(timed)]
    left = max([sum(rest) / max(1, at_a_time), *rest])
    began = min(job["attempts"][-1]["began"] for job in timed if job["attempts"])
    spent = sum(job["cost_usd"] for job in timed)
    return Projection(left, time.time() - began + left, spent + sum(rest) * price / 3600)


def saved_by_stopping(jobs: Sequence[JobRecord]) -> tuple[float, float] | None:
    """The seconds and dollars that the runs which were stopped early would have taken to finish."""
    done = [summary(job)["seconds"] for job in jobs if job["state"] == "succeeded"]
    stopped = [summary(job) for job in jobs if job.get("cause") == STOPPED_EARLY]
    if not (done and stopped):
        return None
    rest = [(max(0.0, statistics.median(done) - job["seconds"]), job["hourly_usd"]) for job in stopped]
    return sum(seconds for seconds, _ in rest), sum(seconds * price for seconds, price in rest) / 3600
