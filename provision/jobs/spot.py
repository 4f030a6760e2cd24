"""Rent anew when AWS takes a spot node back. Only an attached client can: a cluster has no controller."""

import time

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import JobDescription, JobRecord
from gpuherd.core.backends.interface import backend_for

from ..cluster import spending
from ..cluster.nodes import Nodes
from .resume import resume

_NOTICE_SECONDS = 360
"""Twice the time after a notice by which a node's guard powers it off."""


def _last_causes(cluster: Nodes) -> dict[str, str]:
    cluster.refresh()
    books = spending.read(cluster)
    return {name: entry.ledger.cause if (entry := books.latest(name)) else "" for name in cluster.names}


def was_reclaimed(cluster: Nodes, job: JobRecord) -> bool:
    """Whether AWS took one of the job's spot nodes back.

    With a notice or without. A node that the cap, idleness or its owner ended is not rented again.
    """
    if job["state"] != "interrupted" or not job.get("spot"):
        return False
    causes = _last_causes(cluster)
    lost = any(cluster.live[name].state == "gone" and causes[name] in ("", "lost", "spot") for name in job["nodes"])
    return lost or job.get("cause") == "spot"


def rent_and_resume(cluster: Nodes, job: JobRecord) -> JobDescription:
    from ..cluster.up import bring_up

    cluster.sink.say("A spot node was taken back. Renting another, to go on from what the job saved")
    _wait_until_gone(cluster, job["id"])
    spending.check_start(cluster)
    stack = cluster.stack
    if stack.inventory().cluster != cluster.inventory.cluster:
        raise JobError("The stack has another cluster by now.")
    bring_up(stack, cluster.sink.say)
    cluster.inventory = stack.inventory()
    cluster.backend = backend_for(cluster.inventory)
    cluster.refresh()
    return resume(cluster, job)


def _wait_until_gone(cluster: Nodes, job: str) -> None:
    """Wait until a reclaimed node is gone. Until then Pulumi would take the doomed node for a good one."""
    deadline, before = time.monotonic() + _NOTICE_SECONDS, None
    while time.monotonic() < deadline:
        doomed = {name for name, cause in _last_causes(cluster).items() if cause == "spot"}
        gone = {name for name, found in cluster.live.items() if found.state == "gone"}
        if gone and gone >= doomed and gone == before:
            return
        before = gone
        time.sleep(cluster.inventory.guarded.platform.poll / 2)
    raise JobError(
        "The spot node that was to be taken back is still there.",
        f"Once it is gone: {fab('up')} && {fab('resume', job=job)}",
    )
