"""What the losses of spot nodes have cost a job, and what spot has saved it."""

import time
from typing import TypedDict

from gpuherd.agent.protocol.records import JobRecord
from gpuherd.core.units import format_duration, format_usd

_HOW = {"spot": "after a notice", "network": "when it could not be reached"}


class LossCost(TypedDict):
    job: str
    at: float
    node: str
    cause: str
    paused_seconds: float | None
    """From the loss until the script ran again, or until the next loss. None if it has not yet."""
    work_seconds: float
    """For how long the script had run since it last saved."""


def of_job(job: JobRecord) -> list[LossCost]:
    """A job also goes on after its node was shut down, but that was somebody's doing, and no cost of spot."""
    if not (losses := job.get("losses")):
        return []
    moments = [attempt["started"] for attempt in job["attempts"]] + [loss["at"] for loss in losses]
    return [
        LossCost(
            job=job["id"],
            at=loss["at"],
            node=loss["node"],
            cause=loss["cause"],
            paused_seconds=min((each - loss["at"] for each in moments if each and each > loss["at"]), default=None),
            work_seconds=loss["work_seconds"],
        )
        for loss in losses
        if loss["cause"] != "shutdown"
    ]


def in_words(loss: LossCost) -> str:
    when = time.strftime("%b %d at %H:%M", time.localtime(loss["at"]))
    how = _HOW.get(loss["cause"], "with no notice")
    paused = loss["paused_seconds"]
    pause = "It has not gone on yet" if paused is None else f"It stood still for {format_duration(paused)}"
    work = f"{format_duration(loss['work_seconds'])} of work" if round(loss["work_seconds"]) else "no work"
    return f"lost {loss['node'] or 'a node'} on {when}, {how}. {pause}, and {work} was lost."


def saved_usd(job: JobRecord) -> float:
    """How much less its attempts have cost than they would have on demand."""
    usd = 0.0
    for attempt in job["attempts"]:
        if "on_demand_usd" in attempt:
            hours = ((attempt["ended"] or time.time()) - attempt["began"]) / 3600
            usd += hours * (attempt["on_demand_usd"] - attempt["hourly_usd"])
    return usd


def saving_in_words(usd: float) -> str:
    return f"Spot has saved {format_usd(usd)}, against the on-demand price of the same instance type."


def sentences(job: JobRecord) -> list[str]:
    """For a job's report."""
    saving = [saving_in_words(usd)] if (usd := saved_usd(job)) else []
    return [*(f"It {in_words(loss)}" for loss in of_job(job)), *saving]
