"""A shell in a job's folder, with its environment and variables, for `fab ssh --job`."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from ..jobs import results
from ..jobs.job_folder import MARKER, Job
from ..protocol.records import LaunchPlan
from ..system import disk
from . import launch

# Without the marker the job's end does not end the shell. A start-up file could put another Python first.
_SHELL = """unset {marker}
export OUTPUT_DIR={outputs} PS1='(job) \\W\\$ ' PATH="$PATH":{tools}
exec bash --norc
"""
# Ubuntu lets only root look into a process that is not one's own child.
_PY_SPY = """#!/bin/sh
here=${0%/*}
[ -x "$here/bin/py-spy" ] || python -m pip install -q --target "$here" py-spy || exit
grep -qs '[12]' /proc/sys/kernel/yama/ptrace_scope && sudo -n true 2>/dev/null && exec sudo "$here/bin/py-spy" "$@"
exec "$here/bin/py-spy" "$@"
"""


def prepare(job: Job, plan: LaunchPlan | None) -> str:
    """Write the shell's scripts.

    Returns the program that opens the shell. An ended job has given up its folder, and `plan` is of a new one.
    """
    outputs = _copy_results(job, Path(plan["folder"])) if plan else job.folder / "outputs"
    folder, tools = job.folder / "shell", job.root / "tools" / "py-spy"
    package, top = __name__.rsplit(".", 2)[0], Path(__file__).parents[2]
    enter = (
        f"import sys; sys.path.append(sys.argv[1]); from {package}.runner.job_shell import enter; enter(*sys.argv[2:])"
    )
    opener = shlex.join([sys.executable, "-Xutf8", "-ISc", enter, str(top), str(job.root), job.id])
    scripts = {
        folder / "open": f"#!/bin/sh\nexec {opener}\n",
        folder / "run.sh": _SHELL.format(
            marker=MARKER, outputs=shlex.quote(str(outputs)), tools=shlex.quote(str(tools))
        ),
        tools / "py-spy": _PY_SPY,
    }
    for script, text in scripts.items():
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(os.fsencode(text))
        script.chmod(0o755)
    disk.write_json(folder / "launch.json", plan or job.launch_plan())
    return str(folder / "open")


def _copy_results(job: Job, folder: Path) -> Path:
    """Copy what the job saved, so that a script run by hand cannot change its results. Returns the outputs' folder."""
    places, saved = {"files": folder, "outputs": folder.with_name(f"{folder.name}.outputs")}, results.saved(job)
    disk.remove(places["outputs"])
    places["outputs"].mkdir()
    disk.need_space(job.root, sum(status.st_size for _, status in saved.values()), "a copy of the job's results")
    for path, (source, _) in saved.items():
        area, below = path.split("/", 1)
        with contextlib.suppress(PermissionError, FileNotFoundError, IsADirectoryError):
            (places[area] / below).parent.mkdir(parents=True, exist_ok=True)
            if job.root / "inputs" not in (places[area] / below).parent.resolve().parents:
                disk.remove(places[area] / below)
                shutil.copy2(source, places[area] / below)
    return places["outputs"]


def enter(root: str, identifier: str) -> NoReturn:
    job = Job(Path(root), identifier)
    plan = disk.read_record(job.folder / "shell" / "launch.json", LaunchPlan)
    if "image" in plan:  # A container of its own, beside the job's.
        plan["options"][1] += f"-shell{os.getpid()}"
        plan["options"] += ["--interactive", *(["--tty"] if os.isatty(0) else [])]
    attempt = max(1, len(job.saved_state()["attempts"]))
    launch.start(job, plan, {}, attempt, (job.request["address"], 29500), script=job.folder / "shell" / "run.sh")
