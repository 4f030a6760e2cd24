"""Tasks that say what a cluster costs, and make sure that the costs end."""

import sys

from gpuherd.agent.protocol.errors import HerdError, UsageError

from .connecting import open_nodes, stack_named
from .decorator import task
from .views import console


class CalledOff(HerdError):
    pass


def _ask(question: str) -> None:
    console.say(f"{question} [y/N] ", end="" if sys.stdin.isatty() else "\n")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CalledOff("Called off; nothing was deleted.", "To go ahead without being asked, add --yes.")


@task()
def cost(json: bool = False, stack: str = "") -> None:
    """Show what the cluster has cost, by job and idle time, and what stopped disks go on costing."""
    from ..operations import cost as library
    from .views.cost import show

    with open_nodes(stack, or_destroyed=True) as cluster:
        found = library.breakdown(cluster)
    console.print_json(found) if json else show(found)


@task(
    delete="Delete your own orphans, after asking.",
    running="With --delete: orphans with running nodes too.",
    results="With --delete: the stored results of your destroyed clusters too.",
    yes="With --delete: do not ask.",
)
def audit(
    delete: bool = False,
    running: bool = False,
    results: bool = False,
    yes: bool = False,
    json: bool = False,
    stack: str = "",
) -> int:
    """Search every region for what still exists. Exits 1 if something billable has no stack, 2 if it cannot tell."""
    from ..operations import audit as library
    from .views.audit import show

    if (running or results) and not delete:
        raise UsageError(
            "--running and --results only say what --delete may touch.", "Add --delete, or leave them out."
        )
    done = library.audit(target := stack_named(stack))
    if delete and (doomed := library.deletable(done, running, results, target.sink)):
        library.delete(doomed, (lambda _: None) if yes else _ask, target.sink)
        done = library.audit(target)
    elif delete:
        console.say("There is nothing to delete.")
    console.print_json(library.as_json(done)) if json else show(done)
    return done.status


@task(yes="Do not ask before ending a running job.", force="Destroy even if some results cannot be fetched.")
def down(yes: bool = False, force: bool = False, stack: str = "") -> int:
    """Let the job save, fetch all results, destroy the cluster, and check that nothing billable is left."""
    from ..cluster.stack import NoCluster
    from ..operations import audit as auditing
    from ..operations import down as library
    from .views.audit import show

    target, region = stack_named(stack), None
    try:
        cluster = open_nodes(stack, or_destroyed=True)
    except NoCluster:  # An `up` that failed may still have left something.
        backend = target.spec().backend
    else:
        backend, region = cluster.inventory.backend, cluster.inventory.region
        try:
            with cluster:
                library.bring_home(cluster, (lambda _: None) if yes else _ask)
        except HerdError as error:
            if isinstance(error, CalledOff):
                raise
            if not force:
                anyway = f"To destroy it all the same: fab down --force{target.flag}"
                raise UsageError(
                    f"The cluster is still up. {error.cause}", f"{error.remedy}\n{anyway}".strip()
                ) from None
            console.warn(error.cause)
    library.destroy(target)
    done = auditing.audit(target, with_aws=backend == "aws", results=False)
    show(done)
    # Many accounts forbid most regions. What matters here is the one that the cluster was in.
    return done.status if done.leaks or {"AWS", region} & done.problems.keys() else 0
