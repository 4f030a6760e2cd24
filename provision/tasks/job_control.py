"""Tasks for jobs that have been started."""

from .connecting import connect, open_nodes
from .decorator import task
from .views import console


@task()
def jobs(json: bool = False, stack: str = "") -> None:
    """List the jobs, oldest first."""
    import time

    from gpuherd.core.units import format_duration

    from ..jobs.find import records
    from ..results.retention import expiry, mirror_age, with_retention

    with open_nodes(stack, or_destroyed=True) as cluster:
        found = with_retention(cluster, records(cluster))
    if json:
        console.print_json(found)
    elif not found:
        console.say("There are no jobs yet. Start one with: fab deploy WORKLOAD")
    else:
        rows = [
            (
                *(job["id"], job["workload"], job["state"], job["exit_code"]),
                time.strftime("%b %d %H:%M", time.localtime(job["submitted"])),
                format_duration(job["seconds"]),
                f"${job['cost_usd']:.2f}",
                "yes" if job["fetched"] else "no",
                mirror_age(job),
                job["mirrored"] and expiry(job),
            )
            for job in found
        ]
        headings = ["Job", "Workload", "State", "Exit", "Submitted", "Time", "Cost", "Fetched", "Mirrored", "Expires"]
        columns = len(headings) if cluster.inventory.store else -2
        console.print_table(headings[:columns], [row[:columns] for row in rows])


@task(follow="Keep printing until the job ends.", node="Only the logs of these nodes, like node1 or node0,node2.")
def logs(job: str = "", follow: bool = False, node: str = "", stack: str = "") -> None:
    """Print a job's log."""
    from .views.job import describe

    with connect(stack=stack) as cluster:
        found = cluster.job(job)
        found.stream(node.split(",") if node else (), to_end=follow)
    if follow:
        console.say(describe(found.record))
    elif found.record["state"] == "queued":
        console.say(f"Job {found.id} is queued, and has printed nothing yet.")


@task()
def wait(job: str = "", stack: str = "") -> int:
    """Wait for a job, fetch its results and exit with its status."""
    from .views.job import wait_and_show

    with connect(stack=stack) as cluster:
        return wait_and_show(cluster.job(job), show_logs=False)


@task(all="The running job and all that are queued.")
def cancel(job: str = "", all: bool = False, stack: str = "") -> None:
    """End a job. It gets SIGTERM and 60 seconds to save."""
    from gpuherd.agent.protocol.records import FINAL

    with connect(stack=stack) as cluster:
        chosen = [each for each in (cluster.jobs() if all else [cluster.job(job)]) if each.record["state"] not in FINAL]
        if not chosen:
            console.say("There is nothing to cancel: " + ("every job" if all else "that job") + " has ended.")
            return
        console.say(f"Cancelling {', '.join(each.id for each in chosen)}")
        cluster.cancel(chosen)
    which = f"--job {chosen[0].id}{cluster.stack.flag}"
    console.say(f"No process is left. What was saved comes with: fab fetch {which}")
    console.say(f"To go on from there: fab resume {which}")


@task(all="Every job, and the notebook workspace.")
def fetch(job: str = "", all: bool = False, stack: str = "") -> int:
    """Bring a job's results to runs/JOB_ID, also while it runs."""
    from gpuherd.agent.protocol.errors import HerdError

    status = 0
    with connect(stack=stack) as cluster:
        workspaces = [] if job else cluster.fetch_notebooks()
        for folder in workspaces:
            print(folder)
        for each in cluster.jobs() if all or (workspaces and not cluster.jobs()) else [cluster.job(job)]:
            try:
                print(each.fetch(refresh=False))
            except HerdError as error:  # One job holds up no other.
                console.say(f"Error: {error}")
                status = 1
    return status
