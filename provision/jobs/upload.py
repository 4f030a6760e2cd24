"""Send a workload's files to the nodes that lack them."""

from gpuherd.agent.files import trees
from gpuherd.agent.protocol.frames import Message
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Nodes
from ..progress import Meter
from ..workload.package import Package
from ..workload.scan import Tree

_WORTH_ASKING = 1 << 20


def send_package(package: Package, cluster: Nodes, names: list[str]) -> None:
    """Send a package to these nodes. Inputs leave this machine once: the other nodes get them from the first."""
    meter = Meter("Sent", cluster.sink)

    def to_node(link: Link) -> None:
        send_tree(link, package.code, meter)
        for each in package.inputs.values() if link.name == names[0] else ():
            if each.tree:
                send_tree(link, each.tree, meter, cluster)

    cluster.each(to_node, names)


def send_tree(link: Link, tree: Tree, meter: Meter, cluster: Nodes | None = None) -> None:
    """Send the files that a node lacks, in one round trip.

    A failure on the node shows at the link's next call. With `cluster`, its stores go first.
    """
    wanted = link.agent(payload=tree.entries.packed).offer()

    def size() -> int:
        return sum(entry.size - offset for entry, offset in trees.wanted_entries(tree.entries, wanted))

    if cluster and cluster.inventory.store and size() >= _WORTH_ASKING:
        from ..results import stored_trees

        if stored_trees.give_inputs(cluster, link, wanted.keys()) != wanted.keys():
            wanted = link.agent(payload=tree.entries.packed).offer()  # The node checks each against its digest.

    def put(message: Message, data: bytes) -> None:
        link.put(message, data)
        meter.advance(len(data))

    meter.expect(size())
    trees.send(put, tree.entries, wanted, lambda entry: tree.source(entry.path))
