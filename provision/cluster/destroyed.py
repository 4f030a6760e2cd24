"""Open a stack's cluster, or what is left of it after `destroy`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import JobDescription
from gpuherd.core import history
from gpuherd.core.backends.interface import Backend, LiveNode, backend_named
from gpuherd.core.backends.left_on_hosts import as_left
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory
from gpuherd.core.pulumi_state import project_file

from .nodes import Nodes
from .stack import HalfUp, NoCluster, NoStack, Stack


class Unknown(HerdError):
    """Nobody could be asked whether a cluster still exists."""

    code = "unknown"


class Destroyed(Nodes):
    """A cluster whose backend has said that its nodes are gone. What is left of it is its store."""

    destroyed = True

    @cached_property
    def live(self) -> dict[str, LiveNode]:
        return {node.name: LiveNode(node, "gone", "the cluster was destroyed") for node in self.inventory.nodes}


def open_cluster(stack: Stack) -> Nodes:
    """The stack's cluster, or after `destroy` its last one, of which only jobs and costs can be asked."""
    try:
        return Nodes(stack)
    except (NoCluster, NoStack) as error:
        name = stack.name if isinstance(error, NoCluster) else stack.given  # The stack may have been removed too.
        past = history.of_stack(stack.project, name, stack.folder)
        if name and not isinstance(error, HalfUp):
            _look_for_past(stack, name, past[-1].inventory.backend if past else "")
            past = history.of_stack(stack.project, name, stack.folder)
        if not name and len({each.stack for each in past}) == 1 and not project_file(Path(past[-1].folder)):
            # Pulumi remembers the selected stack by the project's path.
            stack.sink.say(
                f"The project has moved. To select its stack again: {pulumi('stack', 'select', past[-1].stack)}"
            )
            return open_cluster(replace(stack, given=past[-1].stack))
        for path in history.damaged():
            stack.sink.warn(f"{path} is damaged, so the results of that cluster cannot be found. See: {fab('audit')}")
        past = [replace(each, inventory=as_left(each.inventory)) for each in past]
        if name and past and past[-1].inventory.is_borrowed and not past[-1].inventory.store:
            places = ", ".join(f"{node.id}:{node.work_dir}" for node in past[-1].inventory.nodes)
            remedy = f"Any results are still on the hosts, for scp: {places}. For a new cluster, run: {pulumi('up')}"
            raise NoCluster(error.cause, remedy) from None
        known = [each for each in past if each.inventory.store]
        if isinstance(error, HalfUp) and known:
            stack.sink.warn(str(error))
        if type(error) is NoCluster and not known:
            raise NoCluster(f"{error.cause} No stored results were found for it.", error.remedy) from None
        if len({each.stack for each in known}) != 1:
            raise
    cluster = Nodes(stack, known[-1].inventory)
    if cluster.inventory.is_borrowed or not (names := remaining(cluster.backend)):
        return Destroyed(stack, cluster.inventory)
    still, owner = f"the cluster {cluster.inventory.cluster} still has {', '.join(names)}", known[-1].stack
    if not name:
        raise NoStack(f"No stack is selected, but {still}.", f"See it with: {fab('status', stack=owner)}")
    stack.sink.warn(
        f"The stack lists no nodes, but {still}. To end the charges: {fab('down', force=True, stack=owner)}"
    )
    return cluster


def _look_for_past(stack: Stack, name: str, backend: str) -> None:
    """Note the destroyed clusters that another machine has used. With no `backend`, that of the stack's config."""
    if not backend:
        from gpuherd.core.spec import ClusterSpec

        backend = ClusterSpec.model_fields["backend"].default
        with suppress(HerdError):
            backend = stack.spec().backend
    with suppress(HerdError):
        name = name.rpartition("/")[2]
        for inventory, began in backend_named(backend).past_clusters(stack, stack.project, name):
            if not history.recall(inventory.cluster):
                history.remember(inventory, stack.folder, stack.project, name, began)


def remaining(backend: Backend) -> list[str]:
    """The nodes that exist, by the backend's own word."""
    try:
        return [found.node.name for found in backend.live_nodes() if found.state != "gone"]
    except HerdError as error:
        raise Unknown(
            f"Whether the cluster {backend.inventory.cluster} still exists is unknown. {error.cause}",
            f"{error.remedy}\nThen look with `fab audit`, or in {backend.console()}.".strip(),
        ) from None


def last_known(stack: Stack) -> history.KnownCluster | None:
    """The stack's last cluster by this machine's own notes, for when Pulumi cannot tell. None if that is unclear."""
    name, past = stack.given, []
    with suppress(HerdError):
        name = stack.name
    with suppress(HerdError):
        past = history.of_stack(stack.project, name, stack.folder)
    if not past:  # The login or Pulumi.yaml is what has been lost.
        here = (each for each in history.everything() if Path(each.folder) == stack.folder.resolve())
        past = [each for each in here if name.rpartition("/")[2] in ("", each.stack)]
    return past[-1] if len({each.stack for each in past}) == 1 else None


def is_destroyed(cluster: Nodes) -> bool:
    return cluster.destroyed


def known_clusters(cluster: Nodes) -> list[Inventory]:
    """The stack's clusters, this one included, oldest first."""
    known = remember(cluster)
    searched = home_folder("cache", "searched") / cluster.inventory.cluster
    if not (cluster.destroyed or searched.exists()):
        _look_for_past(cluster.stack, known.stack, cluster.inventory.backend)
        searched.touch()
    return [as_left(each.inventory) for each in history.of_stack(known.project, known.stack, cluster.stack.folder)]


def earlier_clusters(cluster: Nodes) -> list[Inventory]:
    """The stack's other clusters, oldest first."""
    return [inventory for inventory in known_clusters(cluster) if inventory.cluster != cluster.inventory.cluster]


@contextmanager
def holder_of(cluster: Nodes, job: JobDescription) -> Iterator[Nodes]:
    """Whom to ask for a job's files. Those of a destroyed cluster of the user's own hosts are still on the hosts."""
    is_past = cluster.destroyed or job["cluster"] != cluster.inventory.cluster
    known = history.recall(job["cluster"]) if is_past else None
    if known and known.inventory.is_borrowed:
        with Nodes(cluster.stack, known.inventory) as hosts:
            yield hosts
    else:
        yield cluster


def remember(cluster: Nodes) -> history.KnownCluster:
    """Note the cluster in this machine's history. `up` does this, but may have run on another machine."""
    stack = cluster.stack
    known = history.recall(cluster.inventory.cluster)
    return known or history.remember(cluster.inventory, stack.folder, stack.project, stack.name)
