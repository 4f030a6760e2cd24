"""What has not been fetched yet, how old its mirror is and when it expires."""

import time
from typing import TypedDict

from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord, JobSummary
from gpuherd.core.units import format_duration

from ..cluster.nodes import Cluster
from . import download, stored


class Retention(TypedDict):
    mirrored: float | None
    """When, by the slowest node."""
    expires: float | None


class KeptJob(JobSummary, Retention):
    """What `fab jobs --json` shows."""

    fetched: bool


def with_retention(cluster: Cluster, known: list[JobRecord]) -> list[KeptJob]:
    copies = stored.copies(cluster)

    def one(job: JobRecord) -> KeptJob:
        own = list(copies.get(job["id"], {}).values())
        expiries = [moment for copy in own if (moment := copy.expires(job["submitted"]))]
        return {
            **download.summary(job),
            "fetched": download.is_fetched(job, cluster.stack.runs),
            "mirrored": min(copy.modified for copy in own) if own and len(own) >= len(job["nodes"]) else None,
            "expires": min(expiries, default=None),
        }

    return [one(job) for job in known]


def notebooks(cluster: Cluster) -> list[Message]:
    """The mirrored workspaces that have something newer than their folders under runs/."""
    return [
        {"folder": folder, "mirrored": copy.modified, "expires": copy.expires(0)}
        for folder, copy in stored.workspaces(cluster).items()
        if copy.record["newest"]
        > max((at for _, at in download.received(cluster.stack.runs / folder).values()), default=0)
    ]


def mirror_age(kept: Retention) -> str:
    return (
        "not mirrored" if kept["mirrored"] is None else f"{format_duration(max(0, time.time() - kept['mirrored']))} ago"
    )


def expiry(kept: Retention) -> str:
    return "never" if kept["expires"] is None else time.strftime("%Y-%m-%d", time.localtime(kept["expires"]))
