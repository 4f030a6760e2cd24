"""Tasks for the cluster as a whole."""

from dataclasses import asdict

from gpuherd.agent.protocol.errors import UsageError

from .connecting import open_nodes, stack_named
from .decorator import task
from .questions import agreed, ask
from .views import console


@task(all="Show every stack that this machine or its Pulumi login knows, each on one line.")
def status(json: bool = False, all: bool = False, stack: str = "") -> None:
    """Show the nodes, why any stopped, the spend and time until the cap, and the jobs."""
    from ..operations import status as library
    from .views.status import show

    if all and stack:
        raise UsageError("--all and --stack both pick stacks.", "Keep one of the two.")
    if all:
        _status_of_all(json)
        return
    found = library.survey(stack_named(stack))
    console.print_json(found) if json else show(found)


def _status_of_all(json: bool) -> None:
    from ..operations import overview
    from .views.overview import show

    here = stack_named("")
    rows = overview.survey(here.base, here.sink)
    if json:
        console.print_json({"version": overview.VERSION, "stacks": [asdict(row) for row in rows]})
    else:
        show(rows)


@task(
    force="Stop even if a job is running; it gets 60 seconds to save.",
    yes="Do not ask before ending another's job, or losing files.",
)
def stop(force: bool = False, stack: str = "", yes: bool = False) -> None:
    """Stop the nodes. All but spot nodes keep their disks."""
    from ..operations import power

    with open_nodes(stack) as cluster:
        power.stop(cluster, force, agreed if yes else ask)


@task()
def start(stack: str = "") -> None:
    """Start stopped nodes."""
    from ..operations import power

    with open_nodes(stack) as cluster:
        power.start(cluster)
