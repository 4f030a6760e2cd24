"""The queue after the loss of a spot node: it goes on with no client."""

from __future__ import annotations

import contextlib
import subprocess
import time

from ..jobs import batches
from ..jobs.job_folder import JobFolder
from ..protocol.batches import Seat
from ..protocol.records import FINAL
from ..system import disk, tls
from . import daemons
from .lasting_queue import LastingQueue
from .messages import Wake

_SETTLING_SECONDS = 30


def go_on(work_dir: str, seat: Seat, count: int) -> None:
    """Start the scheduler on a first node that has taken over the queue. The cluster has `count` nodes."""
    root, nodes = disk.open_root(work_dir), [f"node{rank}" for rank in range(count)]
    if not tls.certificate(root):
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # A lone node needs none.
            tls.keep(root, _new_key())
    batches.aftermath_file(root).touch()
    daemons.wake_scheduler(root, seat, Wake({}, nodes, nodes, is_public=True))
    patience = time.monotonic() + _SETTLING_SECONDS
    while _has_unnoted_ends(LastingQueue(root)) and time.monotonic() < patience:
        time.sleep(0.1)


def _new_key() -> str:
    """A key for TLS with its certificate, since no client has left one."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"]
    command = ["openssl", "req", "-x509", *key, "-subj", "/CN=gpuherd", "-days", "36500"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def _has_unnoted_ends(queue: LastingQueue) -> bool:
    """Whether a journal still has a job running that has ended here. A client would take it for ended for good."""
    for batch in queue.unfinished():
        for job, booking in batch.journal.running.items():
            folder = JobFolder(queue.root, job)
            is_this_turn = folder.queued == batch.journal.queued
            if booking.nodes[0] == "node0" and is_this_turn and folder.saved_state().get("state") in FINAL:
                return True
    return False
