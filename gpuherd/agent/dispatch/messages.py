"""What a scheduler and its workers say to each other."""

from __future__ import annotations

from typing import TypedDict

from ..protocol.booking import NodeSize
from ..protocol.early_stopping import Curve
from ..protocol.records import Contact, JobRequest, JobState, Secrets


class Order(TypedDict, total=False):
    """To a worker."""

    start: JobRequest
    private: Secrets
    cards: list[int]
    watch: dict[str, float]
    """Jobs that it may have been given before, each with the time at which it was queued."""
    beside: dict[str, list[str]]
    """Jobs on the node, each with others that have come to share its card."""
    stop: str
    reason: str
    needed: bool
    """A waiting job could use the node, which therefore is not idle."""
    quit: bool


class Report(TypedDict, total=False):
    """To the scheduler: from a worker, or from a client's agent if it has `expected`."""

    join: str
    size: NodeSize
    paused: bool
    job: str
    state: JobState
    """Empty if the node does not have the job."""
    contact: Contact
    curve: Curve
    last_line: str
    expected: list[str]
    """The nodes whose workers are about to join."""
    private: dict[str, Secrets]
    """By batch."""
    files: bool
    question: bool
