"""Refuse to queue jobs beside the processes of an older release, which would not wait for them or keep their books."""

from __future__ import annotations

from pathlib import Path

from ..jobs import batches, heartbeat, queue
from ..protocol.advice import fab, pulumi
from ..protocol.errors import VersionError
from ..system import disk
from .daemons import read_contacts
from .messages import PROTOCOL


def check(root: Path) -> None:
    """Its jobs can still be followed, fetched and cancelled, since that needs only their folders."""
    has_scheduler = disk.is_locked(batches.folder(root) / "scheduler.lock")
    has_older_scheduler = has_scheduler and read_contacts(root).get("protocol") != PROTOCOL
    has_older_job = any("needs" not in request["about"] for request in queue.requests(root))
    if has_older_scheduler or has_older_job or heartbeat.has_older_guard(root):
        restart = f"{pulumi('up')} && {fab('stop', force=True)} && {fab('start')}"
        raise VersionError(
            "An older gpuherd is still running on this cluster, so no job can be queued.",
            f"Restart it, now or once its jobs have ended: {restart}\n"
            f"Running jobs get their time to save, and go on with: {fab('resume', all=True)}",
        )
