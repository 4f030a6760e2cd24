"""What is saved in the shell of a job that has ended. It comes home under `by-hand/`, beside the job's own results.

The shell works on copies, so that a script run by hand cannot change what the job saved.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path

from ..files.checkout import Checkout
from ..protocol.manifest import Entry
from ..system import disk, processes
from .links import Listing

FOLDER = "by-hand"
SHELL_SUFFIX = "-shell"
"""Makes the name of the shell's checkout from that of the job's."""


def lay_out(job_folder: Path, checkout: Checkout, saved: Listing) -> Path:
    """Give a fresh checkout copies of what the job `saved`, and what was done by hand before. Returns OUTPUT_DIR."""
    top = job_folder / FOLDER
    for path in copies_in(job_folder):
        (top / path).unlink()
    (top / "outputs").mkdir(parents=True, exist_ok=True)
    disk.need_space(job_folder, sum(status.st_size for _, status in saved.values()), "a copy of the job's results")
    placed, copied = checkout.placed(), {}
    for path, (source, _) in saved.items():
        area, below = path.split("/", 1)
        target = checkout.place_of(below) if area == "files" else top / path
        in_input = checkout.root / "inputs" in target.parent.resolve().parents
        if in_input or (area == "outputs" and os.path.lexists(target)):
            continue
        with contextlib.suppress(PermissionError, FileNotFoundError, IsADirectoryError):
            target.parent.mkdir(parents=True, exist_ok=True)
            disk.remove(target)
            status = os.stat(shutil.copy2(source, target))
            if area == "outputs":
                copied[path] = [status.st_size, status.st_mtime_ns]
            else:
                os.utime(target, (int(status.st_mtime),) * 2)
                placed[below] = Entry(below, "", status.st_size, stat.S_IFREG | 0o644, int(status.st_mtime))
    disk.write_json(top / "copied.json", copied)
    checkout.remember(list(placed.values()))
    checkout.hand_to(top)
    return top / "outputs"


def is_open(job_folder: Path) -> bool:
    """Whether somebody has a shell in the job now."""
    return (job_folder / FOLDER).exists() and bool(processes.with_argument(f"{job_folder}/shell/open"))


def copies_in(job_folder: Path) -> set[str]:
    """The files in the shell's OUTPUT_DIR that are still as they were copied from the job's."""
    unchanged = set()
    for path, stamp in disk.read_json(job_folder / FOLDER / "copied.json").items():
        with contextlib.suppress(OSError):
            status = (job_folder / FOLDER / path).lstat()
            if [status.st_size, status.st_mtime_ns] == stamp:
                unchanged.add(path)
    return unchanged
