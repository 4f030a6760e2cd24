"""Tasks that say what a cluster costs, and make sure that the costs end."""

import sys

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import UsageError

from .connecting import open_nodes, stack_named
from .decorator import task
from .questions import agreed, ask
from .views import console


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
    cluster="Take this unverified cluster for an orphan: you know that no stack holds it.",
)
def audit(
    delete: bool = False,
    running: bool = False,
    results: bool = False,
    yes: bool = False,
    json: bool = False,
    stack: str = "",
    cluster: str = "",
) -> int:
    """Search every region for what still exists. Exits 1 if something billable has no stack, 2 if it cannot tell."""
    from ..operations import audit as library
    from .views.audit import show

    if (running or results) and not delete:
        raise UsageError(
            "--running and --results only say what --delete may touch.", "Add --delete, or leave them out."
        )
    done = library.audit(target := stack_named(stack), abandoned=cluster)
    if delete and (doomed := library.deletable(done, running, results, target.sink)):
        library.delete(doomed, agreed if yes else ask, target.sink)
        done = library.audit(target, abandoned=cluster)
    elif delete:
        console.say("There is nothing to delete.")
    owners = library.spend_by_owner(done)
    console.print_json({**library.as_json(done), "owners": owners}) if json else show(done, owners)
    return done.status


@task(
    yes="Do not ask before ending a running job, or losing files.",
    force="Destroy even if results cannot be fetched, or Pulumi fails.",
)
def down(yes: bool = False, force: bool = False, stack: str = "") -> int:
    """Let the job save, fetch all results, destroy the cluster, and check that nothing billable is left."""
    from ..operations.down import take_down
    from .views.audit import show

    # A forced end of the bill does not wait for an answer that a script cannot give.
    at_a_terminal = ask if sys.stdin.isatty() and not yes else None
    try:
        done, region = take_down(stack_named(stack), agreed if yes else ask, force, at_a_terminal)
    except KeyboardInterrupt:
        console.say(f"\nInterrupted, so the charges may go on. To finish: {fab('down')}")
        raise
    show(done)
    # Many accounts forbid most regions. What matters here is the one that the cluster was in.
    return done.status if done.leaks or {"AWS", region} & done.problems.keys() else 0
