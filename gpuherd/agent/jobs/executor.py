"""What gets a queued job run: our own dispatcher, or Slurm. The agent answers for the queue through this."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Callable, Collection, ContextManager

from ..protocol.batches import Admission, Enqueuing, KnownJobs, Seat
from ..protocol.records import JobRecord, JobRequest, Outcome
from ..queue.booking import NodeSize
from .job_folder import JobFolder

Nap = Callable[[float], None]
"""Waits for so many seconds, or raises if the client has gone."""


class Executor(ABC):
    @abstractmethod
    def size(self, machine: str, with_cards: bool) -> NodeSize | None:
        """What jobs can book on this node. None where that is not ours to decide."""

    def expecting_jobs(self, seat: Seat) -> ContextManager[object]:
        """Be ready for `enqueue` for as long as the context lasts, if that makes it quicker."""
        return contextlib.nullcontext()

    @abstractmethod
    def enqueue(self, order: Enqueuing) -> Admission:
        """Take those of the new jobs that `rules.admit` lets in, and have all that wait go on."""

    @abstractmethod
    def unfinished(self) -> dict[str, JobRequest]:
        """By name, the request of each batch that may have to be handed its secrets again."""

    @abstractmethod
    def jobs(self, ids: Collection[str] | None) -> KnownJobs:
        """What is known here of all jobs, or of these."""

    @abstractmethod
    def request(self, job: str) -> JobRequest | None:
        """The request with which a job was last queued."""

    @abstractmethod
    def await_start(self, job: str, wait: bool, tell: Callable[[JobRecord], None]) -> JobRecord | None:
        """The queue's record of a job; with `wait`, once it has started, ended or stalled. `tell` hears why not."""

    @abstractmethod
    def withdraw(self, ids: Collection[str], outcome: Outcome) -> None:
        """End those of these jobs that wait. The others then have a folder, for `cancel` to find."""

    @abstractmethod
    def cancel(self, ids: Collection[str], outcome: Outcome) -> list[int]:
        """Stop the jobs, wait for their end, and return the ids of any processes that outlived it."""

    @abstractmethod
    def folder(self, job: str, node: str) -> JobFolder:
        """A job's folder for one of its nodes."""
