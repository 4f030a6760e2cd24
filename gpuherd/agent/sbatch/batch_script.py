"""Start a user's own batch script as Slurm starts one, and give it the variables that sbatch promises."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import zlib
from typing import cast

from ..jobs.job_folder import JobFolder
from ..protocol.records import ARRAY_TASK, BatchScript, BuildRequest, JobRequest, LaunchPlan, is_concurrent
from ..system import processes

_COPY, _PID = "batch_script", "batch_script.pid"


def finds_own_software(request: BuildRequest) -> bool:
    """Whether this is a batch script on Slurm for which nothing is built. Its PATH is then the login's, untouched."""
    is_own = "batch_script" in cast(JobRequest, request).get("about", {}) and "allotted_cores" in request
    return is_own and request["environment"]["kind"] == "host" and not request["environment"].get("setup")


def starter(job: JobFolder, script: BatchScript) -> str:
    """Write the script to the job's folder, and return the line of bash that becomes it, with `"$@"` as arguments.

    The interpreter is named as the kernel would name it, since a scratch folder may forbid running files.
    """
    text, options = job.request["about"]["command"], script["options"]
    (job.folder / _COPY).write_bytes(os.fsencode(text))
    first_line = re.match(r"#!\s*?(\S.*)", text.partition("\n")[0])
    interpreter = first_line[1].strip().split(None, 1) if first_line else ["bash"]
    steps = [f"echo $$ >{shlex.quote(str(job.folder / _PID))}"]
    if "array" not in options:  # A sweep is an array on Slurm, and a script may take its seed from the task's number.
        steps.append('unset "${!SLURM_ARRAY_@}"')
    if "chdir" in options:
        steps.append(f"cd -- {shlex.quote(options['chdir'])}")
    if "input" in options:
        steps.append(f"exec <{shlex.quote(options['input'])}")
    return "; ".join([*steps, f'exec {shlex.join([*interpreter, str(job.folder / _COPY)])} "$@"'])


def pass_on(job: JobFolder, number: int) -> None:
    """Send a signal to the script's shell alone, if it is running."""
    with contextlib.suppress(OSError, ValueError):
        shell = int((job.folder / _PID).read_text())
        processes.send([each for each in processes.family(job.marker) if each.pid == shell], number)


def variables(request: JobRequest, script: BatchScript, plan: LaunchPlan) -> dict[str, object]:
    """Slurm's variables for the script. A container gets only those that are named."""
    if "allotted_cores" in request:
        return {name: value for name, value in os.environ.items() if name.startswith("SLURM")}
    return _variables_without_slurm(request, script, plan)


def _variables_without_slurm(request: JobRequest, script: BatchScript, plan: LaunchPlan) -> dict[str, object]:
    """What Slurm would tell a job of one task, with the cores and cards that it really has."""
    about, options = request["about"], script["options"]
    cores = max(1, int(about["needs"]["cpus"])) if is_concurrent(about) else len(os.sched_getaffinity(0))
    found: dict[str, object] = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), _number(about["id"])),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_TASKS_PER_NODE"), 1),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), 0),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "localhost"),
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), cores),
        "SLURM_JOB_NAME": options.get("job-name", script["file"]),
    }
    if options.keys() & {"ntasks", "ntasks-per-node"}:
        found.update(SLURM_NTASKS=1, SLURM_NPROCS=1)
    if "ntasks-per-node" in options:
        found["SLURM_NTASKS_PER_NODE"] = 1
    if options.get("cpus-per-task", "").isdecimal():
        found["SLURM_CPUS_PER_TASK"] = min(cores, int(options["cpus-per-task"]))
    if plan["gpus"]:
        found["SLURM_GPUS_ON_NODE"] = len(plan["gpus"])
    if ARRAY_TASK in about["vars"]:
        found["SLURM_ARRAY_JOB_ID"] = _number(about.get("sweep", about["id"]))
    for item in options.get("export", "").split(","):
        name, equals, value = item.partition("=")
        if equals:
            found[name] = value
    return found


def _number(job: str) -> int:
    """A job's id as a number, since scripts compute ports from Slurm's."""
    return zlib.crc32(job.encode()) >> 2
