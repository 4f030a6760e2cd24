"""Tasks that start jobs."""

from collections.abc import Sequence

from .connecting import connect, open_nodes, stack_named
from .decorator import task
from .views import console

_WORKLOAD = "A bundled workload's name, or a folder."
_SET = "NAME=VALUE: change one of the workload's variables. May be repeated."
_DETACH = "Return once the job is queued, and print its id."


@task(
    workload=_WORKLOAD,
    set=_SET,
    input="NAME=PATH: upload a file or folder, and put its path on the node in NAME. May be repeated.",
    command="A bash script to run instead of the workload's own; the folder then needs no workload.yaml.",
    detach=_DETACH,
)
def deploy(
    workload: str,
    set: Sequence[str] = (),
    input: Sequence[str] = (),
    command: str = "",
    detach: bool = False,
    stack: str = "",
) -> int:
    """Run a workload on the cluster, follow it and fetch its results."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        try:
            job = cluster.deploy(workload, set, input, command)
        except KeyboardInterrupt:
            console.say("\nInterrupted before the job was under way. An upload goes on from here at the next deploy.")
            raise
        return follow_or_detach(job, detach)


@task(set=_SET, detach=_DETACH)
def resume(job: str = "", set: Sequence[str] = (), detach: bool = False, stack: str = "") -> int:
    """Go on with a job that was interrupted, cancelled or failed, from what it saved."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        return follow_or_detach(cluster.job(job).resume(set), detach)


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
