"""Open a stack's cluster, or what is left of it after `destroy`."""

from gpuherd.core import history
from gpuherd.core.backends.interface import Backend, LiveNode, Progress, ReadableStore, backend_for
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.route import Route

from .nodes import Cluster
from .stack import HalfUp, NoCluster, NoStack, Stack


class Destroyed(Backend):
    """What is left of a cluster: its store."""

    def live_nodes(self) -> list[LiveNode]:
        return [LiveNode(node, "gone", "the cluster was destroyed") for node in self.inventory.nodes]

    def store(self) -> ReadableStore | None:
        return backend_for(self.inventory).store()

    def route(self, node: Node, progress: Progress) -> Route:
        raise NoCluster("The cluster has been destroyed.", self.unreachable_remedy(node))

    def unreachable_remedy(self, node: Node) -> str:
        return "Run: pulumi up"

    def stop(self, progress: Progress) -> None:
        progress("The cluster has been destroyed.")

    start = stop


def open_cluster(stack: Stack) -> Cluster:
    """The stack's cluster, or after `destroy` its last one, of which only jobs and costs can be asked."""
    try:
        return Cluster(stack)
    except (NoCluster, NoStack) as error:
        name = stack.name if isinstance(error, NoCluster) else stack.given  # The stack may have been removed too.
        past = history.of_stack(stack.project, name)
        if name and past and past[-1].inventory.backend == "ssh":
            places = ", ".join(f"{node.id}:{node.work_dir}" for node in past[-1].inventory.nodes)
            remedy = f"Any results are still on the hosts, for scp: {places}. For a new cluster, run: pulumi up"
            raise NoCluster(error.cause, remedy) from None
        known = [each for each in past if each.inventory.store]
        if isinstance(error, HalfUp) and known:
            stack.sink.warn(str(error))
        if type(error) is NoCluster and not known:
            raise NoCluster(f"{error.cause} This machine knows of no stored results for it.", error.remedy) from None
        if len({each.stack for each in known}) != 1:
            raise
    cluster = Cluster(stack, known[-1].inventory)
    cluster.backend = Destroyed(cluster.inventory)
    return cluster


def is_destroyed(cluster: Cluster) -> bool:
    return isinstance(cluster.backend, Destroyed)


def earlier_clusters(cluster: Cluster) -> list[Inventory]:
    """The stack's other clusters that this machine has used, oldest first."""
    known = remember(cluster)
    past = [each.inventory for each in history.of_stack(known.project, known.stack)]
    return [inventory for inventory in past if inventory.cluster != cluster.inventory.cluster]


def remember(cluster: Cluster) -> history.KnownCluster:
    """`up` does this, but may have run on another machine."""
    stack = cluster.stack
    known = history.recall(cluster.inventory.cluster)
    return known or history.remember(cluster.inventory, stack.folder, stack.project, stack.name)
