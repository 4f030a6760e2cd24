"""Tasks that start jobs."""

from collections.abc import Sequence

from .connecting import choose, connect, open_nodes, stack_named
from .decorator import task
from .views import console

_WORKLOAD = "A bundled workload's name, a folder, or a YAML file in one."
_SET = "NAME=VALUE: change one of the workload's variables. May be repeated."
_TIMEOUT = "End the job after this long, like 12h, or none."
_DETACH = "Return once the job is queued, and print its id."


@task(
    workload=_WORKLOAD,
    set=_SET,
    input="NAME=PATH: send a file, a folder or job:ID's outputs, and put its path in NAME. May be repeated.",
    command="A bash script to run instead of the workload's own; the folder then needs no workload.yaml.",
    detach=_DETACH,
    env="NAME=VALUE: set a variable, also one that the workload does not mention. May be repeated.",
    timeout=_TIMEOUT,
    name="A name for the job. Several jobs can share one.",
)
def deploy(
    workload: str,
    set: Sequence[str] = (),
    input: Sequence[str] = (),
    command: str = "",
    detach: bool = False,
    stack: str = "",
    env: Sequence[str] = (),
    timeout: str = "",
    name: str = "",
) -> int:
    """Run a workload on the cluster, follow it and fetch its results."""
    with connect(stack=stack) as cluster:
        try:
            job = cluster.deploy(workload, set, input, command, env, timeout, name)
        except KeyboardInterrupt:
            console.say("\nInterrupted before the job was under way. An upload goes on from here at the next deploy.")
            raise
        from .views.job import follow_or_detach  # While the job starts.

        return follow_or_detach(job, detach)


@task(
    set=_SET,
    detach=_DETACH,
    code="Take the code from this folder, and keep the outputs.",
    timeout=_TIMEOUT,
    name="The jobs with this name that did not succeed.",
)
def resume(
    job: str = "",
    set: Sequence[str] = (),
    detach: bool = False,
    stack: str = "",
    code: str = "",
    name: str = "",
    timeout: str = "",
) -> int:
    """Go on with a job that was interrupted, cancelled or failed, from what it saved."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        chosen = choose(cluster, job, name)
        if name and not (
            chosen := [each for each in chosen if each.record["state"] in ("failed", "cancelled", "interrupted")]
        ):
            console.say(f"Every job named {name} has succeeded or is under way.")
        resumed = [each.resume(set, code, timeout) for each in chosen]
        return max([follow_or_detach(each, detach) for each in resumed], default=0)


@task(
    job="A job's id, its end, or a folder from `fab fetch --code` (default: the running job, else the latest).",
    set=_SET,
    input="NAME=PATH: where an input lies now. It must be unchanged. May be repeated.",
    detach=_DETACH,
)
def rerun(
    job: str = "", set: Sequence[str] = (), input: Sequence[str] = (), detach: bool = False, stack: str = ""
) -> int:
    """Start a new job with an earlier one's code, values, inputs and package versions."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        return follow_or_detach(cluster.rerun(job, set, input), detach)


@task(workload=_WORKLOAD)
def bootstrap(workload: str, stack: str = "") -> None:
    """Build a workload's environment on the nodes without running it."""
    from ..interactive import shell
    from ..workload.definition import load

    loaded = load(workload, to_run=False, sink=stack_named(stack).sink)
    with open_nodes(stack) as cluster:
        shell.bootstrap(cluster, loaded)
    console.say(f"The environment of {loaded.name} is ready")


@task()
def workloads(json: bool = False, stack: str = "") -> None:
    """List the bundled workloads and their variables."""
    from ..workload.definition import bundled, load

    found = [load(str(folder)) for folder in bundled().values()]
    if json:
        console.print_json(
            [
                {"name": one.name, "description": one.description, "vars": one.vars, "path": str(one.folder)}
                for one in found
            ]
        )
    else:
        rows = [(one.name, one.description, " ".join(one.vars)) for one in found]
        console.print_table(["Workload", "What it does", "Variables"], rows)
        console.say(f"To change one, copy its folder from {found[0].folder.parent} and deploy the copy.")
