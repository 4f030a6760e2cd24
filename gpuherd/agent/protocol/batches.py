"""A batch: what one deploy or resume puts in the queue. It is a sweep, or a single job."""

from __future__ import annotations

from typing import TypedDict

from . import arguments
from .advice import Command, fab
from .frames import Message
from .records import Attempt, Contact, JobDescription, JobRecord, JobRequest, JobState, Secrets

VERSION = 2
"""Of a batch and its journal."""
MOST_JOBS = 10_000
STOPPED_EARLY = "stopped-early"
"""The `cause` of a `cancelled` job that `--stop-early` ended."""
SCHEDULER = "scheduler"
"""The `cause` of an unfinished job whose `reason` is news from a scheduler."""
_LOSSES = ("spot", "lost", "shutdown", "network")
"""The causes of an interruption that neither the job, its owner nor the guard has asked for."""
_STALLED = ("held", "secrets", "files", "paused", "dependency", "too-large")


class Predecessor(TypedDict):
    """What the client saw of a job that it queues again. The queue takes it only if that is still so."""

    queued: float
    waiting: bool


class Resumption(TypedDict, total=False):
    follows: Predecessor


class Member(Resumption):
    id: str
    vars: dict[str, str]
    """Only those in which it differs from its batch's request."""


class BatchOptions(TypedDict, total=False):
    attempts: list[Attempt]
    """Those that the batch's one job has made so far."""
    released: bool
    """The user has seen it held and lets it go on unchanged, so it is not held again."""
    keeps_place: bool
    """Its jobs were waiting or were interrupted, and do not go to the back."""
    follows_loss: bool
    """The queue has taken its one job again by itself, after the loss of a node."""
    is_taken_over: bool
    """It has come from the store, whose journal may lack the last bookings."""
    lacks: str
    """Says which of its files the store could not give to a new spot node. Its jobs wait for a client to send them."""
    place: int
    """In the queue, which sets it."""


class Batch(BatchOptions):
    """Jobs that differ only in their values."""

    version: int
    request: JobRequest
    """Its `about` has `needs` and `queued`. Its `nodes` are empty, unless the job must go back to those."""
    jobs: list[Member]


class Seat(TypedDict):
    """What a node needs to know in order to take jobs."""

    cluster: str
    node: str
    machine: str
    address: str
    """Where other nodes reach it. Empty if there can be none."""
    limits: Message | None
    """For a node whose guard has no store to read them from."""


class Enqueuing(TypedDict):
    """What a client asks of the queue: to take new batches, and to go on with those that it has."""

    batches: list[tuple[Batch, Secrets]]
    secrets: dict[str, Secrets]
    """For batches that are in the queue already, by name."""
    seat: Seat
    nodes: list[str]
    """All of the cluster's."""
    running: list[str]


class Admission(TypedDict):
    """The queue's answer."""

    refused: list[str]
    """The jobs that have been queued again, or have started, since the client looked."""
    wanted: list[str]
    """The nodes that it has use for, and that have yet to attend."""
    scheduler: Contact


class Vacancy(TypedDict):
    """Jobs wait that another node could run."""

    protocol: int
    cluster: str
    scheduler: Contact


class UnderWay(TypedDict):
    """What waits or runs anywhere on the cluster, for a node that is being cleaned."""

    jobs: list[str]
    """With those whose outputs they take."""
    checkouts: list[str]


class KnownJobs(TypedDict):
    """A node's answer about its jobs."""

    records: list[JobRecord]
    """Of those that have a folder there."""
    queued: list[JobRecord]
    """What its queue knows of the others."""


def is_stalled(job: JobState | Message) -> bool:
    """Whether it waits, and will not start until the user acts."""
    return job["state"] == "queued" and job.get("cause") in _STALLED


def goes_on(job: JobRecord) -> bool:
    """Whether the queue takes a job that has ended so again by itself. That spends none of its `retries`."""
    return bool(job.get("spot")) and job["state"] == "interrupted" and job.get("cause") in _LOSSES


def cancelling(about: JobDescription) -> Command:
    """The command that ends a job, with the rest of its sweep."""
    return fab("cancel", name=about["name"]) if "sweep" in about else fab("cancel", job=about["id"])


def shown_state(job: JobRecord | Message) -> str:
    """Its state for people. In JSON these two are causes."""
    return {STOPPED_EARLY: "stopped early", "held": "held"}.get(job.get("cause", ""), job["state"])


def request_of(batch: Batch, member: Member) -> JobRequest:
    shared = batch["request"]["about"]
    about: JobDescription = {**shared, "id": member["id"], "vars": {**shared["vars"], **member["vars"]}}
    about["args"] = arguments.with_overrides(shared.get("args", []), about["vars"])
    return {**batch["request"], "about": about}
