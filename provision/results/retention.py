"""What has not been fetched yet, how old its mirror is and when it expires."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TypedDict

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord, JobSummary
from gpuherd.agent.protocol.store_records import LeftBehind
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.units import format_duration

from ..cluster.nodes import Nodes
from . import download, stored


class Retention(TypedDict):
    mirrored: float | None
    """When, by the slowest node."""
    expires: float | None


class KeptJob(JobSummary, Retention):
    """What `fab jobs --json` shows."""

    fetched: bool
    moved: bool
    """It has gone on in another stack, and what runs/ has of it comes from there."""
    left_behind: LeftBehind


def with_retention(cluster: Nodes, known: list[JobRecord], copies: stored.Copies) -> list[KeptJob]:
    runs = cluster.stack.runs

    def one(job: JobRecord) -> KeptJob:
        own = list(copies.get(job["id"], {}).values())
        fetched, left = download.is_fetched(job, runs), download.left_behind(job, runs)
        expiries = [moment for copy in own if (moment := copy.expires(job["submitted"], fetched and not left["files"]))]
        mirrored = own and len(own) >= len(job["nodes"]) and not any(copy.inventory.is_borrowed for copy in own)
        return {
            **download.summary(job),
            "fetched": fetched,
            "moved": fetched and job["state"] != "succeeded" and bool(download.later_cluster(job, runs)),
            "left_behind": left,
            "mirrored": min(copy.modified for copy in own) if mirrored else None,
            "expires": min(expiries, default=None),
        }

    return [one(job) for job in known]


def let_expire(cluster: Nodes, jobs: Iterable[JobRecord]) -> None:
    """Have the store's copies of those jobs expire of which every file is home. A failure only keeps them longer."""
    from gpuherd.agent.store.file_set import index_key, part_key

    runs = cluster.stack.runs
    if not cluster.inventory.guarded.platform.rented:
        return
    with suppress(HerdError):
        copies = stored.copies(cluster)
        for job in jobs:
            if not download.is_fetched(job, runs) or download.left_behind(job, runs)["files"]:
                continue
            for copy in copies.get(job["id"], {}).values():
                mark = store_keys.fetched_mark(copy.prefix)
                if copy.inventory.guarded.keep_results or copy.store.get(mark) is not None or not copy.is_complete(job):
                    continue
                copy.store.put(mark, b"")
                keys = [*copy.store.listing(part_key(copy.prefix, "")), index_key(copy.prefix), mark]
                backend_for(copy.inventory).let_expire([*keys, store_keys.record(copy.job, copy.node)])


def notebooks(cluster: Nodes) -> list[Message]:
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
