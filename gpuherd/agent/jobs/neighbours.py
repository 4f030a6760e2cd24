"""The jobs that share a card with a job. Shares are booked and not enforced, so any of them can take its memory."""

from __future__ import annotations

import contextlib

from ..protocol.errors import HerdError
from .job_folder import Job
from .queue import booked

_NAMED = 8


def of(job: Job, began: float) -> list[str]:
    """Its neighbours so far. Each leaves its name with those that it meets, which may outlast it."""
    own = {card[1] for card in job.request.get("cards", ())}
    if not own or job.request["about"]["needs"]["gpus"] in ("one", "all"):
        return []
    present = {
        each["about"]["id"]
        for each in booked(job.root)
        if each["about"]["id"] != job.id and own & {card[1] for card in each["cards"]}
    }
    for other in present:
        with contextlib.suppress(OSError):
            (Job(job.root, other).folder / f"beside-{job.id}").touch()
    visitors = {path.name[len("beside-") :] for path in job.folder.glob("beside-*") if path.stat().st_mtime > began - 1}
    return sorted(present | visitors)


def blame(why: HerdError, neighbours: list[str]) -> HerdError:
    if why.code != "gpu-memory" or not neighbours:
        return why
    names = ", ".join(neighbours[-_NAMED:]) + " and more" * (len(neighbours) > _NAMED)
    return HerdError(
        f"{why.cause} It shared the card with {names}.",
        "Shares are booked, not enforced. Give each job a larger one with `gpus`, or lower the batch size.",
        why.code,
    )
