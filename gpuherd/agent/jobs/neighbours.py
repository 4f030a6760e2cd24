"""The jobs that share a card with a job. Shares are booked and not enforced, so any of them can take its memory."""

from __future__ import annotations

import contextlib

from ..protocol.errors import HerdError
from .job_folder import JobFolder

_NAMED = 8


def note(job: JobFolder, others: list[str]) -> None:
    for other in others:
        with contextlib.suppress(OSError):
            (job.folder / f"beside-{other}").touch()


def of(job: JobFolder) -> list[str]:
    """Its neighbours since it was last queued."""
    if not (notes := list(job.folder.glob("beside-*"))):
        return []
    queued = (job.folder / "request.json").stat().st_mtime
    return sorted(path.name[len("beside-") :] for path in notes if path.stat().st_mtime >= queued)


def blame(why: HerdError, neighbours: list[str]) -> HerdError:
    if why.code != "gpu-memory" or not neighbours:
        return why
    names = ", ".join(neighbours[-_NAMED:]) + " and more" * (len(neighbours) > _NAMED)
    return HerdError(
        f"{why.cause} It shared the card with {names}.",
        "Shares are booked, not enforced. Give each job a larger one with `gpus`, or lower the batch size.",
        why.code,
    )
