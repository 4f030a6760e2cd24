"""Write a job's record in the store. The mirror does, and on spot also each attempt before it starts anything.

So whichever nodes are lost, their successors know of every attempt, and start none of them again.
"""

from __future__ import annotations

import contextlib
import time

from ..jobs.job_folder import JobFolder
from ..protocol import damage, store_keys
from ..protocol.errors import HerdError, explain
from ..protocol.records import JobRequest, JobState, decode
from ..protocol.store_records import MirrorRecord
from ..system import disk
from . import objects
from .objects import Store


def write(store: Store, job: JobFolder, node: str, record: MirrorRecord) -> None:
    """Nothing is written if another attempt has begun since the record was made."""
    has_two_writers = record["request"]["about"].get("spot")
    with disk.locked(job.folder / "record.lock") if has_two_writers else contextlib.nullcontext():
        is_outdated = len(job.saved_state().get("attempts", ())) > len(record["state"].get("attempts", ()))
        if not is_outdated:
            objects.write(store, store_keys.record(job.id, node), record)


def write_state(store: Store, job: JobFolder, node: str, request: JobRequest, state: JobState) -> None:
    """Store a job's state ahead of its files. What the record says of the files that are there stays."""
    earlier = _earlier(store, store_keys.record(job.id, node))
    write(store, job, node, {**earlier, "request": request, "state": state, "complete": False, "has_last_files": False})


def announce_attempt(job: JobFolder, node: str, patience: float) -> int:
    """Store the state of a job whose attempt is about to start. Returns 1 if it cannot within so many seconds."""
    deadline, complaint = time.monotonic() + patience, ""
    while True:
        try:
            if store := objects.of_node(job.root):  # A new node's guard may have yet to say where it is.
                write_state(store, job, node, job.request, job.saved_state())
                return 0
        except (HerdError, OSError) as error:
            if not complaint:
                complaint = explain(error).cause
                print(f"The job waits for the results store. {complaint}", flush=True)
        if time.monotonic() >= deadline:
            return 1
        time.sleep(1 if complaint else 0.1)


def _earlier(store: Store, key: str) -> MirrorRecord:
    try:
        return decode(MirrorRecord, objects.read_intact(store, key, damage.MIRRORED_JOB))
    except damage.Damaged:
        objects.set_aside(store, key)
        return {}
