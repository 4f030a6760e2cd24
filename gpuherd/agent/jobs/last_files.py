"""Whether the store has a job's last files. A spot job has not succeeded until it does, since its disk can go."""

from __future__ import annotations

from ..protocol.records import JobState
from ..system import disk
from .job_folder import JobFolder

_NOTE = "last-files.json"


def note_stored(job: JobFolder, state: JobState) -> None:
    """The store has all that can be read of what the job's latest attempt left."""
    disk.write_json(job.folder / _NOTE, {"version": 1, "began": state["attempts"][-1]["began"]}, lasting=False)


def are_stored(job: JobFolder, state: JobState) -> bool:
    attempts = state.get("attempts")
    return bool(attempts and disk.read_json(job.folder / _NOTE).get("began") == attempts[-1]["began"])
