"""The records of concurrent jobs, which are queued in batches: a sweep, or a single job."""

from __future__ import annotations

from typing import TypedDict

from .frames import Message
from .records import Attempt, JobDescription, JobRecord, JobRequest

VERSION = 1
MOST_JOBS = 10_000
STOPPED_EARLY = "stopped-early"
"""The `cause` of a `cancelled` job that `--stop-early` ended."""
STALLED = ("held", "secrets", "paused")
"""The `cause`s of a `queued` job that will not start until the user acts."""
SCHEDULER = "scheduler"
"""The `cause` of an unfinished job whose `reason` is news from the cluster's own scheduler."""


class Member(TypedDict):
    id: str
    vars: dict[str, str]
    """Only those in which it differs from its batch's request."""


class Resumed(TypedDict, total=False):
    attempts: list[Attempt]
    """Those that the batch's one job has made so far."""


class Batch(Resumed):
    """Jobs that differ only in their values."""

    version: int
    request: JobRequest
    """Its `about` has `needs` and `queued`. Its `nodes` are empty, unless the job must go back to those."""
    jobs: list[Member]


class KnownJobs(TypedDict):
    """A node's answer about its jobs."""

    records: list[JobRecord]
    """Of those that have a folder there."""
    queued: list[JobRecord]
    """What its queue knows of the others. One that has not been given nodes has none."""


def shown_state(job: JobRecord | Message) -> str:
    """Its state for people. Released readers know no other states, so these two are stored as causes."""
    return {STOPPED_EARLY: "stopped early", "held": "held"}.get(job.get("cause", ""), job["state"])


def request_of(batch: Batch, member: Member) -> JobRequest:
    shared = batch["request"]["about"]
    about: JobDescription = {**shared, "id": member["id"], "vars": {**shared["vars"], **member["vars"]}}
    return {**batch["request"], "about": about}
