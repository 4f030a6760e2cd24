"""Free the nodes' disks of what can be had again: environments, uploads, and results that have been fetched."""

from gpuherd.agent.protocol.records import folder_name
from gpuherd.agent.protocol.replies import CleanReport
from gpuherd.core.ssh.link import Link
from gpuherd.core.units import format_size

from ..cluster.nodes import Cluster
from ..results import download


def clean(cluster: Cluster, cache: bool, unfetched: bool) -> list[str]:
    """What happened on each node, in sentences."""

    def on_node(link: Link) -> list[str]:
        fetched = {}
        for job in link.agent().records():
            for name in job["nodes"] if cluster.backend.allots() else {link.name} & {*job["nodes"]}:
                key = job["id"] if name == link.name else folder_name(job["id"], name)
                fetched[key] = download.received(download.node_folder(job, name, cluster.stack.runs))
        return _describe(link.name, link.agent().clean(fetched, cache, unfetched))

    return [line for lines in cluster.each(on_node, cluster.names) for line in lines]


def _describe(node: str, done: CleanReport) -> list[str]:
    lines = [f"{node}: freed {format_size(done['freed'])}; {format_size(done['free'])} are free"]
    if done["in_use"]:
        lines.append("  Environments and caches were kept, since a job or a server is using them.")
    elif done["cache"]:
        lines.append(f"  CACHE_DIR holds {format_size(done['cache'])}. To empty it: fab clean --cache")
    if kept := done["unfetched"]:
        lines.append(f"  {format_size(sum(kept.values()))} of results were kept, since they are not in ./runs yet.")
        lines.append("  Run `fab fetch --all` and clean again, or drop them with: fab clean --unfetched")
    return lines
