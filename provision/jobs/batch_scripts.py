"""Fit a user's own batch script to a cluster. Slurm is given its header; any other backend runs its one task."""

from dataclasses import replace

from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import ARRAY_TASK, BatchScript
from gpuherd.agent.slurm.commands import minutes
from gpuherd.core import batch_header

from ..cluster.nodes import Nodes
from ..workload import slurm_lines
from ..workload.definition import Workload

_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")


def fitted(workload: Workload, script: BatchScript, cluster: Nodes) -> Workload:
    """The workload with what its header asks for."""
    script = BatchScript(file=script["file"], options=_with_flags(workload, script["options"]))
    check_tasks(script, cluster)
    asked = batch_header.resources(script["options"])
    workload = replace(
        _with_array(workload, script),
        batch_script=script,
        nodes=asked.nodes,
        cpus=asked.cpus,
        memory=asked.memory,
        stated=workload.stated | {"nodes"},
    )
    if asked.gpus is not None and "gpus" not in workload.stated:
        workload = replace(workload, gpus=asked.gpus, stated=workload.stated | {"gpus"})
    if script["options"].get("chdir", "").startswith("/"):
        cluster.warn_once(
            f"{script['file']} runs in {script['options']['chdir']}, and not among the files that are sent. "
            "Only what it saves in $OUTPUT_DIR comes home. To use this folder, take --chdir out."
        )
    if cluster.backend.allots():
        return _on_slurm(workload)
    limit = minutes(script["options"].get("time", ""))
    return replace(workload, timeout=workload.timeout or (limit * 60 if limit else None))


def _with_flags(workload: Workload, header: dict[str, str]) -> dict[str, str]:
    """`--nodes` and `--gpus` win over the header, as the options on sbatch's command line do."""
    options = dict(header)
    if "nodes" in workload.stated and workload.nodes != "all":
        options["nodes"] = str(workload.nodes)
    if "gpus" in workload.stated and isinstance(workload.gpus, int | float):
        options = {name: value for name, value in options.items() if name not in _GPU_OPTIONS}
        options["gres"] = f"gpu:{max(1, int(workload.gpus))}" if workload.gpus else ""
    return options


def _on_slurm(workload: Workload) -> Workload:
    in_container = isinstance(workload.environment, dict) and "rapids" not in workload.environment
    if in_container and "srun" in slurm_lines.calls(workload):
        raise WorkloadError(
            "The script calls srun, which is not in its container.",
            "Take `environment` out of workload.yaml, and write: srun apptainer exec --nv IMAGE COMMAND",
        )
    # With none named it has all that come with its nodes, as at a site that hands out whole ones.
    return replace(workload, stated=workload.stated | {"gpus"})


def _with_array(workload: Workload, script: BatchScript) -> Workload:
    """A job array is a sweep over the numbers of its tasks."""
    if "array" not in script["options"]:
        return workload
    if workload.sweep:
        remedy = "Take --array out of its header, or deploy it once for each value, with --set."
        raise WorkloadError(f"{script['file']} is a job array, which is a sweep already.", remedy)
    try:
        indices = batch_header.array_indices(script["options"]["array"])
    except ValueError as error:
        raise WorkloadError(f"Cannot use --array in {script['file']}: {error}.", "Write: --array=0-15") from None
    whole = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1]}
    values = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in whole.items()}
    sweep = {ARRAY_TASK: [str(index) for index in indices]}
    return replace(workload, vars={**workload.vars, **values}, sweep=sweep, concurrent=True)


def check_tasks(script: BatchScript, cluster: Nodes) -> None:
    """Refuse a script of several tasks where there is no Slurm to start them."""
    asked = batch_header.resources(script["options"])
    if cluster.backend.allots() or (asked.tasks == 1 and asked.nodes == 1):
        return
    wanted = f"{asked.nodes} nodes" if asked.nodes > 1 else f"{asked.tasks} tasks"
    raise WorkloadError(
        f"{script['file']} asks for {wanted}, and this cluster has no Slurm whose srun could start them.",
        "Deploy it on a Slurm stack. Or write a workload.yaml with `nodes` and `run: torchrun train.py`, "
        "which runs on any backend.",
    )
