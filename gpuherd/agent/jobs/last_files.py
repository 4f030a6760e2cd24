"""Whether the store has a job's last files. Until it does, the loss of a spot node undoes the job's success."""

from __future__ import annotations

import contextlib
import time

from ..protocol.errors import HerdError
from ..protocol.records import JobState
from ..system import disk
from .job_folder import JobFolder

_NOTE = "last-files.json"
_PATIENCE = 3600
"""Seconds after which a success stands, whatever the store has."""


def note_stored(job: JobFolder, state: JobState) -> None:
    """The store has all that can be read of what the job left when it ended in this state."""
    with contextlib.suppress(OSError):
        disk.write_json(job.folder / _NOTE, {"version": 1, "ended": state["ended"]}, lasting=False)


def are_awaited(job: JobFolder, state: JobState) -> bool:
    """Whether the queue is not to learn yet that the job has ended in this state."""
    if state["state"] != "succeeded" or time.time() > (state["ended"] or 0) + _PATIENCE:
        return False
    with contextlib.suppress(HerdError):
        if job.request["about"].get("spot") and not job.request["rank"]:
            return disk.read_json(job.folder / _NOTE).get("ended") != state["ended"]
    return False
