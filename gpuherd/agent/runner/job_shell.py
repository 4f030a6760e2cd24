"""A shell in a job's folder, with its environment and variables, for `fab ssh --job`."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from ..containers import docker, engines
from ..files.checkout import Checkout
from ..jobs import by_hand, results
from ..jobs.job_folder import MARKER, JobFolder
from ..protocol.records import LaunchPlan
from ..system import disk
from . import launch

_OPEN = """#!/bin/sh
trap : HUP INT QUIT
{enter}
status=$?
{leave}
exit $status
"""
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


def prepare(job: JobFolder, plan: LaunchPlan | None) -> str:
    """Write the shell's scripts.

    Returns the program that opens the shell. An ended job has given up its folder, and `plan` is of a new one.
    """
    outputs = job.folder / "outputs"
    if plan:
        checkout = Checkout(job.root, job.request["checkout"] + by_hand.SHELL_SUFFIX)
        outputs = by_hand.lay_out(job.folder, checkout, results.saved(job))
        job.note_work_by_hand()
    folder, tools = job.folder / "shell", job.root / "tools" / "py-spy"
    package, top = __name__.rsplit(".", 2)[0], Path(__file__).parents[2]

    def call(function: str) -> str:
        program = f"import sys; sys.path.append(sys.argv[1]); import {package}.runner.job_shell as shell"
        program += f"; shell.{function}(*sys.argv[2:])"
        return shlex.join([sys.executable, "-Xutf8", "-ISc", program, str(top), str(job.root), job.id])

    scripts = {
        folder / "open": _OPEN.format(enter=call("enter"), leave=call("leave")),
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


def leave(root: str, identifier: str) -> None:
    JobFolder(Path(root), identifier).note_work_by_hand()


def enter(root: str, identifier: str) -> NoReturn:
    job = JobFolder(Path(root), identifier)
    plan = disk.read_record(job.folder / "shell" / "launch.json", LaunchPlan)
    if engines.is_docker(plan):
        plan = docker.for_shell(plan)
    attempt = max(1, len(job.saved_state()["attempts"]))
    launch.start(job, plan, {}, attempt, (job.request["address"], 29500), script=job.folder / "shell" / "run.sh")
