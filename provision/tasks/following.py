"""Tasks for jobs that have been started."""

from gpuherd.provision import console
from gpuherd.provision.tasks.frame import task


@task()
def jobs(json: bool = False, stack: str = "") -> None:
    """List the jobs, oldest first."""
    import time

    from gpuherd.core.units import format_duration
    from gpuherd.provision.archive import open_cluster
    from gpuherd.provision.jobs import records
    from gpuherd.provision.safekeeping import expiry, mirror_age, with_safekeeping
    from gpuherd.provision.stack import Stack

    with open_cluster(Stack(stack)) as cluster:
        found = with_safekeeping(cluster, records(cluster))
    if json:
        console.print_json(found)
    elif not found:
        console.say("There are no jobs yet. Start one with: fab deploy WORKLOAD")
    else:
        rows = [
            (
                *(job[key] for key in ("id", "workload", "state", "exit_code")),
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


@task(follow="Keep printing until the job ends.", node="Only this node's log, like node1.")
def logs(job: str = "", follow: bool = False, node: str = "", stack: str = "") -> None:
    """Print a job's log."""
    from gpuherd.core.errors import HerdError
    from gpuherd.provision.archive import open_cluster
    from gpuherd.provision.follow import follow as stream
    from gpuherd.provision.jobs import pick, records
    from gpuherd.provision.outcome import describe
    from gpuherd.provision.stack import Stack

    with open_cluster(Stack(stack)) as cluster:
        found = pick(records(cluster), job)
        shown = [node if node in found["nodes"] else cluster.known(node)] if node else found["nodes"]
        if shown[0] not in found["nodes"]:
            raise HerdError(f"Job {found['id']} did not run on {node}.", f"It ran on: {', '.join(found['nodes'])}.")
        last = stream(cluster, found, shown, to_end=follow)
    if follow:
        console.say(describe(last))
    elif last["state"] == "queued":
        console.say(f"Job {last['id']} is queued, and has printed nothing yet.")


@task()
def wait(job: str = "", stack: str = "") -> int:
    """Wait for a job, fetch its results and exit with its status."""
    from gpuherd.provision.archive import open_cluster
    from gpuherd.provision.jobs import pick, records
    from gpuherd.provision.outcome import attend
    from gpuherd.provision.stack import Stack

    with open_cluster(Stack(stack)) as cluster:
        return attend(cluster, pick(records(cluster), job), show_logs=False)


@task(all="The running job and all that are queued.")
def cancel(job: str = "", all: bool = False, stack: str = "") -> None:
    """End a job. It gets SIGTERM and 60 seconds to save."""
    from gpuherd.provision import jobs as library
    from gpuherd.provision.cluster import Cluster
    from gpuherd.provision.stack import Stack

    with Cluster(Stack(stack)) as cluster:
        known = library.records(cluster)
        ids = [each["id"] for each in library.unfinished(known if all else [library.pick(known, job)])]
        if not ids:
            console.say("There is nothing to cancel: " + ("every job" if all else "that job") + " has ended.")
            return
        console.say(f"Cancelling {', '.join(ids)}")
        library.cancel(cluster, ids)
    which = f"--job {ids[0]}{cluster.stack.flag}"
    console.say(f"No process is left. What was saved comes with: fab fetch {which}")
    console.say(f"To go on from there: fab resume {which}")


@task(all="Every job, and the notebook workspace.")
def fetch(job: str = "", all: bool = False, stack: str = "") -> None:
    """Bring a job's results to runs/JOB_ID, also while it runs."""
    from gpuherd.provision import results
    from gpuherd.provision.archive import open_cluster
    from gpuherd.provision.jobs import pick, records
    from gpuherd.provision.stack import Stack

    with open_cluster(Stack(stack)) as cluster:
        known = records(cluster)
        workspaces = [] if job else results.fetch_workspace(cluster)
        for folder in workspaces:
            print(folder)
        for each in known if all or (workspaces and not known) else [pick(known, job)]:
            print(results.fetch(cluster, each))
