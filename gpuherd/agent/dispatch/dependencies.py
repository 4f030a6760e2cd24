"""A batch with `job:` inputs waits for those jobs, and runs where their outputs can be had."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Iterable

from ..jobs import batches
from ..jobs.batches import BatchFile
from ..jobs.job_folder import Job
from ..protocol.journal import Event
from ..protocol.records import FINAL, JobState, Outcome, decode
from ..runner.handover import staged


def settle(root: Path, batch: BatchFile, unfinished: Iterable[BatchFile]) -> list[str] | None:
    """The node that its jobs must begin with, if there is one. None while they cannot start.

    If one of those jobs has not succeeded, the batch's are cancelled. The caller holds the queue's lock.
    """
    wanted = {source["job"]: name for name, source in batch.batch["request"]["inputs"].items() if "job" in source}
    if any(job in each.journal.waiting or job in each.journal.running for each in unfinished for job in wanted):
        return None
    queued, pinned = {each["id"]: each for each in batches.records(root, wanted)} if wanted else {}, []
    for job, name in wanted.items():
        state = queued[job]["state"] if job in queued else Job(root, job).state().get("state", "succeeded")
        if state not in FINAL:
            return None
        if state != "succeeded":
            reason = f"Its input {name} comes from job {job}, which is {state}."
            outcome = Outcome("cancelled", None, reason, "Once that has succeeded, run: fab resume", cause="dependency")
            ended = decode(JobState, {**outcome._asdict(), "ended": time.time()})
            batch.note(*(Event(job=each, ended=ended) for each in batch.journal.waiting))
            return None
        if job in queued and queued[job]["nodes"][0] != "node0" and not staged(root, job).exists():
            pinned = queued[job]["nodes"][:1]
    return pinned
