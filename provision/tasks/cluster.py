"""Tasks for the cluster as a whole."""

from .connecting import open_nodes, stack_named
from .decorator import task
from .views import console


@task()
def status(json: bool = False, stack: str = "") -> None:
    """Show the nodes, why any stopped, the spend and time until the cap, and the jobs."""
    from ..operations import status as library
    from .views.status import show

    found = library.survey(stack_named(stack))
    console.print_json(found) if json else show(found)


@task(force="Stop even if a job is running; it gets 60 seconds to save.")
def stop(force: bool = False, stack: str = "") -> None:
    """Stop the nodes and keep their disks."""
    from ..operations import power

    with open_nodes(stack) as cluster:
        power.stop(cluster, force)


@task()
def start(stack: str = "") -> None:
    """Start stopped nodes."""
    from ..operations import power

    with open_nodes(stack) as cluster:
        power.start(cluster)
