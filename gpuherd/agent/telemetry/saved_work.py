"""What a job could go on from. Logs do not count, since they grow even in a job that starts from zero every time."""

from __future__ import annotations

from ..jobs import results
from ..jobs.job_folder import JobFolder
from . import tensorboard

_LOGS = (".log", ".out", ".err")


def _is_work(path: str) -> bool:
    return path.startswith(("outputs/", "files/")) and not (path.endswith(_LOGS) or tensorboard.is_event_file(path))


def stamps(job: JobFolder) -> dict[str, list[int]]:
    return {path: results.stamp(status) for path, (_, status) in results.saved(job).items() if _is_work(path)}


def last_save(job: JobFolder) -> float | None:
    """When the newest of it was written. None if there is none."""
    return newest(stamps(job))


def newest(found: dict[str, list[int]]) -> float | None:
    """As `last_save`, from the stamps of a job's results."""
    return max((modified / 1e9 for path, (_, modified) in found.items() if _is_work(path)), default=None)
