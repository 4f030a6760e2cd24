"""Open a stack's cluster, or what is left of it after `destroy`."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import history
from gpuherd.core.backends.interface import Backend, LiveNode
from gpuherd.core.inventory import Inventory
from gpuherd.core.pulumi_state import project_file

from .nodes import Cluster
from .stack import HalfUp, NoCluster, NoStack, Stack


class Unknown(HerdError):
    """Nobody could be asked whether a cluster still exists."""

    code = "unknown"


class Destroyed(Cluster):
    """A cluster whose backend has said that its nodes are gone. What is left of it is its store."""

    destroyed = True

    @cached_property
    def live(self) -> dict[str, LiveNode]:
        return {node.name: LiveNode(node, "gone", "the cluster was destroyed") for node in self.inventory.nodes}


def open_cluster(stack: Stack) -> Cluster:
    """The stack's cluster, or after `destroy` its last one, of which only jobs and costs can be asked."""
    try:
        return Cluster(stack)
    except (NoCluster, NoStack) as error:
        name = stack.name if isinstance(error, NoCluster) else stack.given  # The stack may have been removed too.
        past = history.of_stack(stack.project, name, stack.folder)
        if not name and len({each.stack for each in past}) == 1 and not project_file(Path(past[-1].folder)):
            # Pulumi remembers the selected stack by the project's path.
            stack.sink.say(
                f"The project has moved. To select its stack again: {pulumi('stack', 'select', past[-1].stack)}"
            )
            return open_cluster(replace(stack, given=past[-1].stack))
        for path in history.damaged():
            stack.sink.warn(f"{path} is damaged, so the results of that cluster cannot be found. See: {fab('audit')}")
        if name and past and past[-1].inventory.is_borrowed:
            places = ", ".join(f"{node.id}:{node.work_dir}" for node in past[-1].inventory.nodes)
            remedy = f"Any results are still on the hosts, for scp: {places}. For a new cluster, run: {pulumi('up')}"
            raise NoCluster(error.cause, remedy) from None
        known = [each for each in past if each.inventory.store]
        if isinstance(error, HalfUp) and known:
            stack.sink.warn(str(error))
        if type(error) is NoCluster and not known:
            raise NoCluster(f"{error.cause} This machine knows of no stored results for it.", error.remedy) from None
        if len({each.stack for each in known}) != 1:
            raise
    cluster = Cluster(stack, known[-1].inventory)
    if not (names := remaining(cluster.backend)):
        return Destroyed(stack, cluster.inventory)
    still, owner = f"the cluster {cluster.inventory.cluster} still has {', '.join(names)}", known[-1].stack
    if not name:
        raise NoStack(f"No stack is selected, but {still}.", f"See it with: {fab('status', stack=owner)}")
    stack.sink.warn(
        f"The stack lists no nodes, but {still}. To end the charges: {fab('down', force=True, stack=owner)}"
    )
    return cluster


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


def is_destroyed(cluster: Cluster) -> bool:
    return cluster.destroyed


def known_clusters(cluster: Cluster) -> list[Inventory]:
    """The stack's clusters that this machine has used, this one included, oldest first."""
    known = remember(cluster)
    return [each.inventory for each in history.of_stack(known.project, known.stack, cluster.stack.folder)]


def earlier_clusters(cluster: Cluster) -> list[Inventory]:
    """The stack's other clusters that this machine has used, oldest first."""
    return [inventory for inventory in known_clusters(cluster) if inventory.cluster != cluster.inventory.cluster]


def remember(cluster: Cluster) -> history.KnownCluster:
    """Note the cluster in this machine's history. `up` does this, but may have run on another machine."""
    stack = cluster.stack
    known = history.recall(cluster.inventory.cluster)
    return known or history.remember(cluster.inventory, stack.folder, stack.project, stack.name)
