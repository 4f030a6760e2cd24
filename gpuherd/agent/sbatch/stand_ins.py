"""What a script finds in place of Slurm's programs, where the real ones are absent or would start everything twice.

An ordinary workload's script already runs once on each node, which is what a plain `srun` asks for. So here `srun`
only runs its command, as this node's task. It refuses any other layout.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.errors import WorkloadError
from ..system import disk

REFUSED = "refused"
"""In a job's folder: the option that `srun` could not follow. The job fails even if its script goes on."""
_SRUN = """#!/bin/bash
nodes=${NUM_NODES:-1}
refuse() {
    echo "srun: gpuherd cannot follow $1 here" >&2
    printf %s "$1" >"$GPUHERD_JOB/REFUSED"
    exit 1
}
while [[ $1 == -* ]]; do
    word=$1
    shift
    case $word in
    --) break ;;
    -[lOuvQ] | -K* | --label | --unbuffered | --verbose | --quiet | --pty | --kill-on-bad-exit*) continue ;;
    --exact | --exclusive* | --overlap | --overcommit | --whole) continue ;;
    --*=*) name=${word%%=*} value=${word#*=} ;;
    --* | -?) name=$word value=$1 && shift ;;
    *) name=${word:0:2} value=${word:2} ;;
    esac
    case $name in
    -N | --nodes | -n | --ntasks) [ "$value" = "$nodes" ] || refuse "$name $value" ;;
    --ntasks-per-node | --tasks-per-node) [ "$value" = 1 ] || refuse "$name $value" ;;
    -w | --nodelist) [ "$nodes" = 1 ] || refuse "$name $value" ;;
    --export) [ "$value" = ALL ] || refuse "$name $value" ;;
    -D | --chdir) cd -- "$value" || exit ;;
    -[AcGJmpqtW] | --account | --job-name | --jobid | --partition | --qos | --time | --wait | --distribution) ;;
    --cpus-per-* | --cpu[-_]bind | --hint | --gres* | --gpus* | --gpu-bind | --accel-bind | --mem* | --mpi) ;;
    *) refuse "$name" ;;
    esac
done
export SLURM_PROCID=${NODE_RANK:-0} SLURM_LOCALID=0 SLURM_NODEID=${NODE_RANK:-0}
export SLURM_NTASKS=$nodes SLURM_NPROCS=$nodes SLURM_NNODES=$nodes SLURM_JOB_NUM_NODES=$nodes
exec "$@"
""".replace("REFUSED", REFUSED)
_SCONTROL = """#!/bin/bash
[[ $1 == show && $2 == hostname* ]] && exec echo "${3:-$SLURM_JOB_NODELIST}"
echo "scontrol: this cluster has no Slurm" >&2
exit 1
"""
_MODULE = """#!/bin/bash
echo "gpuherd: passing over 'module $*', since this node has no modules." >&2
"""
_PROGRAMS = {"srun": _SRUN, "scontrol": _SCONTROL, "module": _MODULE}


def with_stand_ins(job: JobFolder, script: str) -> str:
    """The script, after a start of its first line that puts on its PATH those which it needs."""
    disk.remove(job.folder / REFUSED)
    about, is_allocated = job.request["about"], "allotted_cores" in job.request
    calls_srun = "srun" in about.get("slurm_calls", ())
    if "batch_script" in about and not is_allocated:
        return f"PATH={_folder_with(job.root, 'srun', 'scontrol', 'module')}:$PATH; {script}"
    if len(about["nodes"]) > 1 and (is_allocated or calls_srun):
        return f"PATH={_folder_with(job.root, 'srun')}:$PATH; {script}"
    if calls_srun:  # On one node a real srun starts nothing twice, so it goes first.
        return f"PATH=$PATH:{_folder_with(job.root, 'srun')}; {script}"
    return script


def _folder_with(root: Path, *names: str) -> str:
    """A folder with these programs, quoted for bash."""
    folder = root / "tools" / "-".join(names)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (folder / name).exists() or (folder / name).read_text() != _PROGRAMS[name]:
            draft = folder / f".{name}.{os.urandom(4).hex()}"  # Other nodes may share the folder, and be using it.
            draft.write_text(_PROGRAMS[name])
            draft.chmod(0o755)
            draft.replace(folder / name)
    return shlex.quote(str(folder))


def refusal(job: JobFolder) -> WorkloadError | None:
    """After the script: why its `srun` did not do what it was asked."""
    note = job.folder / REFUSED
    if not note.exists():
        return None
    return WorkloadError(
        f"`srun {os.fsdecode(note.read_bytes())}` cannot be followed: this job runs its script once on each node, "
        "and srun there starts that node's one task.",
        "Take the option out, and let torchrun start a process for each GPU. Or, on a Slurm stack, "
        f"give the script an #SBATCH header and run: {fab('deploy', 'SCRIPT')}",
        "launcher",
    )
