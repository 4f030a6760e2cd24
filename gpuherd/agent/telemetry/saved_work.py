"""What a job could go on from. Logs do not count, since they grow even in a job that starts from zero every time."""

from __future__ import annotations

from ..jobs import results
from ..jobs.job_folder import JobFolder
from . import tensorboard

_LOGS = (".log", ".out", ".err")


def stamps(job: JobFolder) -> dict[str, list[int]]:
    saved = results.saved(job).items()
    work = ((path, item) for path, item in saved if not (path.endswith(_LOGS) or tensorboard.is_event_file(path)))
    return {path: results.stamp(status) for path, (_, status) in work}


def last_save(job: JobFolder) -> float | None:
    """When the newest of it was written. None if there is none."""
    return max((modified / 1e9 for _, modified in stamps(job).values()), default=None)
