"""Make sure that a later attempt has the inputs of the first, and the code that it was resumed with."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from typing import Dict, List

from ..files.blobs import Blobs
from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.errors import SetupError
from ..protocol.records import GRACE, LaunchPlan
from ..system import disk

Stamps = Dict[str, List[int]]
"""The size and modification time of files, by path."""
_NOTED = 2000
"""Of a `node:` input, so many entries are noted at the first attempt. A data set can have millions."""


def check(job: JobFolder, plan: LaunchPlan) -> None:
    """Refuse an attempt whose inputs differ from those that the job has run on."""
    state = job.saved_state()
    for name, version in state.get("handed", {}).items():
        if plan["handed"].get(name, version) != version:
            raise _changed(job, name, f"it was version {version}, and is now {plan['handed'][name]}")
    ran = [each for each in state.get("attempts", ()) if each["started"] and each["ended"]]
    note = job.folder / "node-inputs.json"
    paths = {name: plan["inputs"][name] for name, source in job.request["inputs"].items() if source["kind"] == "node"}
    noted = disk.read_json(note) if ran else {}
    for name in paths.keys() & noted.keys():
        # The end of a lost attempt is known only to its last sign of life.
        spells = [(each["began"], (each["ended"] or 0) + (GRACE if each["exit_code"] is None else 0)) for each in ran]
        if path := _first_difference(paths[name], noted[name], spells):
            raise _changed(job, name, f"{path} is not as it was")
    if paths and not noted:
        if ran:
            print(f"Warning: the job comes from another node, so {', '.join(paths)} cannot be compared.", flush=True)
        disk.write_json(note, {name: _stamps(path, _NOTED) for name, path in paths.items()})


def _changed(job: JobFolder, name: str, how: str) -> SetupError:
    return SetupError(
        f"Input {name} has changed since the job began: {how}.",
        f"Put it back, or give this job's outputs to a new one: {fab('deploy', 'FOLDER', input=f'SAVED=job:{job.id}')}",
        "input-changed",
    )


def _stamps(top: str, most: int | None) -> Stamps:
    found = itertools.islice(disk.walk(top, lambda path: os.path.basename(path) != "__pycache__"), most)
    if os.path.isfile(top):
        found = itertools.islice([("", os.stat(top))], most)
    return {path: [status.st_size, status.st_mtime_ns] for path, status in found if stat.S_ISREG(status.st_mode)}


def _first_difference(top: str, noted: Stamps, spells: list[tuple[float, float]]) -> str | None:
    """A file that has changed other than while the job ran, since that is the job's own doing."""

    def by_the_job(nanoseconds: int) -> bool:
        return any(began <= nanoseconds / 1e9 <= ended for began, ended in spells)

    now = _stamps(top, None)
    for path, stamp in now.items():
        new = path not in noted and stamp[1] / 1e9 > spells[0][0]
        if (new or noted.get(path, stamp) != stamp) and not by_the_job(stamp[1]):
            return os.path.join(top, path).rstrip("/")
    for path in noted.keys() - now.keys():
        folder = os.path.dirname(os.path.join(top, path))
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not by_the_job(os.stat(folder).st_mtime_ns):
            return os.path.join(top, path)
    return None


def give_way_to_new_code(job: JobFolder) -> None:
    """Drop the job's own versions of the files that have been edited at home since. `earlier` has them by now."""
    blobs, code = Blobs(job.root), job.request["code"]
    old_code = results.noted_code(job)
    digests = {each.get("code_digest") for each in job.saved_state()["attempts"]}
    if old_code == code or (old_code is None and len(digests) == 1):
        return
    before = {}
    with contextlib.suppress(SetupError):
        before = {entry.path: entry.content for entry in blobs.entries(old_code or "none")}
    for entry in blobs.entries(code):
        own = job.folder / "files" / entry.path
        if entry.content and before.get(entry.path) != entry.content and (own.is_file() or own.is_symlink()):
            print(f"The new code's {entry.path} replaces the job's own, which stays under earlier/.", flush=True)
            own.unlink()
