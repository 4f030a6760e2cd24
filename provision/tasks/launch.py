"""Tasks that start jobs."""

from collections.abc import Sequence

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import UsageError

from .connecting import connect, open_nodes, stack_named
from .decorator import task
from .views import console

_WORKLOAD = "A bundled workload's name, a folder, a YAML file in one, or a batch script with #SBATCH lines."
_SET = "NAME=VALUE: change one of the workload's variables. A name like a.b is passed as an argument. May be repeated."
_ENV = "NAME=VALUE: set a variable, also one that the workload does not mention. May be repeated."
_TIMEOUT = "End the job after this long, like 12h, or none."
_DETACH = "Return once the job is queued, and print its id."


@task(
    workload=_WORKLOAD,
    set=_SET,
    input="NAME=PATH: send a file, a folder or job:ID's outputs, and put its path in NAME. May be repeated.",
    command="A bash script to run instead of the workload's own; the folder then needs no workload.yaml.",
    detach=_DETACH,
    env=_ENV,
    timeout=_TIMEOUT,
    name="A name for the job. Several jobs can share one.",
    sweep="NAME=a,b,c: run a job for each value, side by side. Repeat it for a grid. Also range(a,b), uniform(a,b) and "
    "loguniform(a,b).",
    samples="Draw so many runs at random from the values of --sweep.",
    sample_seed="Draw the same runs as the sweep that recorded this seed.",
    nodes="Run beside other jobs, on so many nodes.",
    gpus="Run beside other jobs, with so many GPUs on each node, or a share of one, like 0.25.",
    stop_early="End the runs of a sweep that are clearly behind in this metric. Add :min or :max if need be.",
    secret="NAME: give the job this variable from your environment, and record it nowhere. May be repeated.",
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
    sweep: Sequence[str] = (),
    nodes: str = "",
    gpus: str = "",
    stop_early: str = "",
    samples: str = "",
    sample_seed: str = "",
    secret: Sequence[str] = (),
    *,
    args: Sequence[str],
) -> int:
    """Run a workload on the cluster, follow it and fetch its results. Words after -- are the script's arguments."""
    from .head_start import connect_for_job

    with connect_for_job(stack_named(stack)) as cluster:
        try:
            job = cluster.deploy(
                workload,
                set,
                input,
                command,
                env,
                timeout,
                name,
                nodes=nodes,
                gpus=gpus,
                sweep=sweep,
                args=args,
                samples=samples,
                sample_seed=sample_seed,
                stop_early=stop_early,
                secrets=secret,
                wait_next=not detach,
            )
        except KeyboardInterrupt:
            console.say("\nInterrupted before the job was under way. An upload goes on from here at the next deploy.")
            raise
        from .views.job import follow_or_detach  # While the job starts.

        return follow_or_detach(job, detach)


@task(
    job="A job's id, its end or its name (default: the latest). One of another stack moves to this one.",
    set=_SET,
    detach=_DETACH,
    code="Take the code from this folder, and keep the outputs.",
    timeout=_TIMEOUT,
    name="The jobs with this name that did not succeed.",
    env=_ENV,
    all="Every job that was interrupted, and the queue, which is handed its secrets again.",
)
def resume(
    job: str = "",
    set: Sequence[str] = (),
    detach: bool = False,
    stack: str = "",
    code: str = "",
    name: str = "",
    timeout: str = "",
    all: bool = False,
    env: Sequence[str] = (),
    *,
    args: Sequence[str],
) -> int:
    """Go on with a job that did not succeed, from what it saved. Words after -- change its arguments."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        if sum(map(bool, (job, name, all))) > 1:
            raise UsageError("--job, --name and --all each pick jobs.", "Keep one of them.")
        if not (name or all):
            return follow_or_detach(cluster.resume_job(job, set, code, timeout, env=env, args=args), detach)
        if resumed := cluster.resume(name, set, code, timeout, env=env, args=args):
            return follow_or_detach(resumed, detach)
    console.say(f"Every job named {name} has succeeded or is under way." if name else "No job is interrupted or waits.")
    return 0


@task(
    job="A job's id, its end, or a folder from `fab fetch --code` (default: the running job, else the latest).",
    set=_SET,
    input="NAME=PATH: where an input lies now. It must be unchanged. May be repeated.",
    detach=_DETACH,
)
def rerun(
    job: str = "",
    set: Sequence[str] = (),
    input: Sequence[str] = (),
    detach: bool = False,
    stack: str = "",
    *,
    args: Sequence[str],
) -> int:
    """Start a new job with an earlier one's code, values, arguments, inputs and package versions."""
    from .views.job import follow_or_detach

    with connect(stack=stack) as cluster:
        return follow_or_detach(cluster.rerun(job, set, input, args=args), detach)


@task(workload=_WORKLOAD)
def bootstrap(workload: str, stack: str = "") -> None:
    """Build a workload's environment on the nodes without running it."""
    from ..interactive import shell
    from ..workload.definition import load

    loaded = load(workload, to_run=False, sink=stack_named(stack).sink)
    with open_nodes(stack) as cluster:
        shell.bootstrap(cluster, loaded)
    console.say(f"The environment of {loaded.name} is ready")


@task(copy="Copy this bundled workload, whole, to a folder of its name here.")
def workloads(copy: str = "", json: bool = False, stack: str = "") -> None:
    """List the bundled workloads and their variables, or copy one to change it."""
    from ..workload.bundled import copy_bundled
    from ..workload.definition import bundled, load

    if copy:
        folder = f"./{copy_bundled(copy)}"
        console.say(f"Copied to {folder}. To run it: {fab('deploy', folder)}")
        if json:
            console.print_json({"name": copy, "path": folder})
        return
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
        console.print_table(["Workload", "What it does", "Variables"], rows, fold=["What it does", "Variables"])
        console.say("To change one, take a copy with `fab workloads --copy NAME` and deploy that.")
