"""Give a job's other nodes what its first one saved in the attempts before, since nodes share no disk."""

from __future__ import annotations

import functools
import os
import socket
from pathlib import Path
from typing import TypedDict

from ..files.checkout import Checkout
from ..jobs import result_frames, results
from ..jobs.job_folder import JobFolder
from ..protocol import frames
from ..protocol.records import Contact
from ..system import disk
from . import peers


class Question(TypedDict):
    """To the first node: the job whose saved files are wanted, less those in `own`."""

    job: str
    own: list[str]


def borrow(job: JobFolder, leader: Contact) -> None:
    """Copy what the first node saved to this one, except where this one has a file of its own."""
    checkout = Checkout(job.root, job.request["checkout"])

    def place(path: str) -> Path:
        area, _, below = path.partition("/")
        return checkout.place_of(below) if area == "files" else job.folder / path

    def free_place(path: str) -> Path | None:
        target = place(path)
        above = (each for each in target.parents if job.root in each.parents)
        return None if target.is_dir() or any(each.is_file() or each.is_symlink() for each in above) else target

    for path, stamp in disk.read_json(job.borrowed).items():  # The first node may have newer ones by now.
        if os.path.lexists(place(path)) and results.stamp(place(path).lstat()) == stamp:
            place(path).unlink()
    receiver = result_frames.NodeReceiver(job.root, job.folder, free_place)
    question = Question(job=job.request["about"]["id"], own=list(results.saved(job)))
    try:
        with peers.call(leader, "question", question) as (incoming, _):
            receiver.receive(incoming)
    finally:
        disk.write_json(job.borrowed, receiver.placed)
    if count := len(receiver.placed):
        print(f"Took {count} saved file{'s' * (count > 1)} from the first node", flush=True)


def answer(root: Path, connection: socket.socket) -> None:
    """The first node's half of `borrow`."""
    with connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing:
        asked: Question = frames.receive(incoming)[0]
        own = set(asked["own"])
        saved = {path: item for path, item in results.saved(JobFolder(root, asked["job"])).items() if path not in own}
        result_frames.send(functools.partial(frames.send, outgoing), saved, {}, {})
