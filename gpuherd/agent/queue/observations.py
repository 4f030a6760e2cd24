"""A job's state, from what each source says of it. With no server there are several sources, but only this rule."""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

from ..protocol.advice import fab, reconfigure
from ..protocol.batches import cancelling
from ..protocol.damage import Damaged
from ..protocol.records import FINAL, Attempt, JobDescription, JobRecord, Outcome


class Source(enum.Enum):
    FOLDER = "the job's folder, on a node that answers"
    QUEUE = "the queue, on the first node"
    STORED_FOLDER = "the store's copy of the job's folder"
    STORED_QUEUE = "the store's copy of the queue"


class Standing(enum.Enum):
    """What is known of a node."""

    ANSWERED = "it has said what it knows"
    SILENT = "it runs, but was not asked or does not answer"
    STOPPED = "it is off, and has its disk"
    GONE = "it is no more"


class Observation(NamedTuple):
    record: JobRecord
    source: Source
    node: str
    """On which it was recorded."""
    heard_at: float
    """When it was last known to be true."""


class ClusterView(NamedTuple):
    cluster: str
    nodes: Mapping[str, Standing]
    """In order. The first has the queue."""
    most_nodes: float
    """That one job can have."""

    def standing(self, job: JobRecord, node: str) -> Standing:
        if job["cluster"] != self.cluster:
            return Standing.GONE
        return self.nodes.get(node, Standing.GONE)


def resolve(observations: Sequence[Observation], view: ClusterView) -> JobRecord:
    """The record of one job.

    Only its latest turn in the queue counts. Of that, its first node knows best, then whoever has seen its end. A
    job that others believe to be under way is lost, unless the node that would know cannot be asked.
    """
    best = observations[0] if len(observations) == 1 else _best(observations)
    job = best.record
    if best.source is Source.FOLDER and not job["cluster"]:
        return _described(job, observations, view)
    if job["state"] in FINAL or best.source is Source.FOLDER:
        return job
    if job["state"] == "queued" and best.source is not Source.STORED_FOLDER:
        return _waiting(best, view)
    if view.standing(job, job["nodes"][0]) is Standing.SILENT:
        return job
    return lost(job, f"{job['nodes'][0]} went down before the job had ended.", best.heard_at)


def _best(observations: Sequence[Observation]) -> Observation:
    for each in observations:
        if each.source is Source.FOLDER and not each.record["cluster"]:  # Its request is damaged, and has no time.
            return each
    return min(observations, key=_precedence)


def _precedence(seen: Observation) -> tuple[float, int, bool, float]:
    job = seen.record
    leads = job["nodes"][:1] == [seen.node]
    if seen.source is Source.FOLDER and leads:
        rank = 0
    elif seen.source in (Source.QUEUE, Source.STORED_QUEUE) and job["state"] in FINAL:
        rank = 1
    elif seen.source is Source.FOLDER:
        rank = 2
    elif seen.source is Source.STORED_FOLDER:
        rank = 3 if job.get("cause") != Damaged.code else 6
    else:
        rank = 4 if seen.source is Source.QUEUE else 5
    return -job.get("queued", -1), rank, not leads, -seen.heard_at


def _described(job: JobRecord, observations: Sequence[Observation], view: ClusterView) -> JobRecord:
    """A job whose request is damaged. If no other source says where it ran, it may have been on any node."""
    others = [each for each in observations if each.record["cluster"] and each.record["nodes"]]
    nodes = min(others, key=_precedence).record["nodes"] if others else list(view.nodes)
    return {**job, "nodes": nodes, "cluster": view.cluster}


def _waiting(seen: Observation, view: ClusterView) -> JobRecord:
    job = seen.record
    has_queue = view.standing(job, seen.node) in (Standing.SILENT, Standing.STOPPED)
    if seen.source is Source.STORED_QUEUE and not has_queue:
        what = "gone on" if job["attempts"] else "started"
        return lost(job, f"The queue went with its node before the job had {what}.", seen.heard_at)
    if job["needs"]["nodes"] > view.most_nodes:
        return {**job, **_too_few_nodes(job, len(view.nodes)).as_state()}
    return job


def _too_few_nodes(about: JobDescription, there: int) -> Outcome:
    wanted = about["needs"]["nodes"]
    reason = f"It no longer fits: it needs {wanted} nodes, and the cluster has {there}."
    remedy = f"Run: {reconfigure('nodes', wanted)} && {fab('start')}. To give up: {cancelling(about)}"
    return Outcome("queued", None, reason, remedy, cause="too-large")


def lost(job: JobRecord, reason: str, last_heard: float) -> JobRecord:
    """The record of a job that was under way where nothing is any more."""
    attempts: list[Attempt] = [
        {**each, "ended": each["ended"] or max(last_heard, each["began"])} for each in job["attempts"]
    ]
    return {
        **job,
        "state": "interrupted",
        "phase": "ended",
        "ended": last_heard,
        "reason": reason,
        "remedy": "",
        "cause": "lost",
        "attempts": attempts,
    }
