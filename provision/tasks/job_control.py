"""Tasks for jobs that have been started."""

from collections.abc import Sequence

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, UsageError

from .connecting import choose, connect, open_nodes
from .decorator import task
from .questions import ask
from .views import console


@task(state="Only the jobs in these states, like failed or queued,running.")
def jobs(json: bool = False, stack: str = "", name: str = "", state: str = "") -> None:
    """List the jobs, oldest first, each with the metric that it would be ranked by."""
    from ..jobs.find import counts, in_states, named, parse_states, records
    from ..operations.scores import scores
    from ..results import stored
    from ..results.retention import with_retention
    from .views.job_list import show

    states = parse_states(state)
    with open_nodes(stack, or_destroyed=True) as cluster:
        listing = stored.list_meanwhile(cluster)
        known = named(records(cluster, listing=listing), name)
        found = with_retention(cluster, in_states(known, states), listing.result())
        if json:
            console.print_json(found)
        elif found:
            show(found, known, scores(cluster, found), bool(cluster.inventory.store))
        elif known:
            console.say(f"No job is {' or '.join(states)}. There are: {counts(known)}.")
        else:
            console.say(f"There are no jobs yet. Start one with: {fab('deploy', 'WORKLOAD')}")


@task(
    follow="Keep printing until the job ends.",
    node="Only the logs of these nodes, like node1 or node0,node2.",
    tail="Only the last so many lines.",
)
def logs(job: str = "", follow: bool = False, node: str = "", stack: str = "", tail: str = "") -> None:
    """Print a job's log."""
    from .views.job import describe

    if tail and not (tail.isascii() and tail.isdigit() and len(tail) < 10):
        raise UsageError(f"--tail takes a number of lines, not {tail!r}.", f"For example: {fab('logs', tail=50)}")
    with connect(stack=stack) as cluster:
        found = cluster.job(job)
        found.stream(node.split(",") if node else (), to_end=follow, tail=int(tail) if tail else None)
    if follow:
        console.say(describe(found.record))
    elif found.record["state"] == "queued":
        console.say(
            f"Job {found.id} is queued" + ("." if found.record["attempts"] else ", and has printed nothing yet.")
        )


@task()
def wait(job: str = "", stack: str = "", name: str = "") -> int:
    """Wait for a job, fetch its results and exit with its status."""
    from ..api import Sweep
    from .views.job import wait_and_show

    with connect(stack=stack) as cluster:
        if isinstance(chosen := choose(cluster, job, name), Sweep):
            from .views import sweep

            if sweep.is_sweep(chosen):
                return sweep.wait_and_show(chosen)
        return max(wait_and_show(each, show_logs=False) for each in chosen)


@task(all="All of your running and queued jobs.", yes="Do not ask before ending another's job.")
def cancel(job: str = "", all: bool = False, stack: str = "", name: str = "", yes: bool = False) -> None:
    """End a job. It gets SIGTERM and 60 seconds to save."""
    from gpuherd.agent.protocol.records import FINAL

    from ..jobs.find import in_short, is_own, other_owners

    with connect(stack=stack) as cluster:
        chosen = [each for each in choose(cluster, job, name, all) if each.record["state"] not in FINAL]
        if not chosen:
            console.say("There is nothing to cancel: " + ("every job" if all or name else "that job") + " has ended.")
            return
        chosen = [each for each in chosen if is_own(each.record)] or chosen
        if not yes and (others := other_owners(each.record for each in chosen)):
            ask(f"That would end {in_short([each.id for each in chosen])}, of {others}. Go ahead?")
        console.say(f"Cancelling {in_short([each.id for each in chosen])}")
        cluster.cancel(chosen)
    first = "" if name else chosen[0].id
    console.say(f"No process is left. What was saved comes with: {fab('fetch', name=name, job=first)}")
    console.say(f"To go on from there: {fab('resume', name=name, job=first)}")


@task(
    all="Every job, and the notebook workspace.",
    code="Its exact code too, in runs/JOB_ID/code.",
    only="Only these files, by name or path, like '*.json' or checkpoints/best. May be repeated.",
)
def fetch(
    job: str = "", all: bool = False, stack: str = "", name: str = "", code: bool = False, only: Sequence[str] = ()
) -> int:
    """Bring a job's results to runs/JOB_ID, also while it runs."""
    from ..results import download, retention

    status = 0
    with connect(stack=stack) as cluster:
        workspaces = [] if job or name or only else cluster.fetch_notebooks()
        for folder in workspaces:
            print(folder)
        chosen = choose(cluster, job, name, all or bool(workspaces and not cluster.jobs()))
        for each in chosen:
            if not each.record["nodes"]:
                if not (name or all):
                    console.say(f"Job {each.id} has not started, so it has no results.")
                continue
            if all and not (code or only) and download.is_up_to_date(each.record, cluster.stack.runs):
                print(download.run_folder(each.id, cluster.stack.runs))
                continue
            try:
                print(each.fetch(refresh=False, code=code, only=only))
            except HerdError as error:  # One job holds up no other.
                console.say(f"Error: {error}")
                status = 1
        records = [each.record for each in chosen]
        if only and not status:
            download.check_matched(records, only, cluster.stack.runs)
        with cluster.sessions.borrow(or_destroyed=True) as nodes:
            retention.let_expire(nodes, records)
    return status
