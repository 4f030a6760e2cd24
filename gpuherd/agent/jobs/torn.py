"""The files that a job had open for writing when it was killed. Only these are known to be half written."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Iterable

from ..system import disk, processes
from ..system.processes import Process
from .links import Listing

PARTIAL = ".partial"
"""Added to the name of a torn file, so that the whole one keeps its own."""
_NOTE = "torn.json"
_READ_BY_LINE = (".log", ".txt", ".out", ".err", ".csv", ".tsv", ".jsonl")
"""Such a file is held open for the whole run, and is good up to where it ends."""
_DYING_SECONDS = 2


def note(job_folder: Path, doomed: Iterable[Process], family: Iterable[Process]) -> None:
    """Call just before a signal that ends `doomed`. A file that another of the job's processes has open may live on."""
    dying = {process.pid for process in doomed}
    files = processes.open_for_writing(dying, appending=False)
    if files:
        files -= processes.open_for_writing(process.pid for process in family if process.pid not in dying)
    if files:
        with contextlib.suppress(OSError):
            killed = {str(inode): time.time() for _, inode in files}
            disk.write_json(job_folder / _NOTE, {**disk.read_json(job_folder / _NOTE), **killed})


def among(job_folder: Path, listing: Listing) -> list[str]:
    """The torn ones among a job's results. They are known by inode, since files move when the job ends."""
    killed = disk.read_json(job_folder / _NOTE)
    return [
        path
        for path, (_, status) in (listing.items() if killed else ())
        if status.st_mtime <= killed.get(str(status.st_ino), 0) + _DYING_SECONDS
        if path.startswith(("outputs/", "files/")) and not path.endswith((PARTIAL, *_READ_BY_LINE))
        if "tfevents" not in os.path.basename(path)
    ]


def are_noted(job_folder: Path) -> bool:
    return (job_folder / _NOTE).exists()


def forget(job_folder: Path) -> None:
    disk.remove(job_folder / _NOTE)
