"""Free the nodes' disks of what can be had again: environments, uploads, and results that have been fetched."""

from collections.abc import Callable

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import UnderWay
from gpuherd.agent.protocol.records import folder_name
from gpuherd.agent.protocol.replies import CleanReport
from gpuherd.core.ssh.link import Link
from gpuherd.core.units import format_size

from ..cluster.nodes import Nodes
from ..jobs import find
from ..results import download


def clean(cluster: Nodes, cache: bool, unfetched: bool, agree: Callable[[str], None] | None = None) -> list[str]:
    """What happened on each node, in sentences.

    Results that are not home go only with `unfetched`, and once `agree` has been asked. It raises for no.
    """
    reports = _clean(cluster, cache, unfetched=False)
    kept = [each for report in reports for each in report["unfetched"].items()]
    if unfetched and kept and agree:
        jobs = sorted({folder.partition("@")[0] for folder, _ in kept})
        agree(
            f"In the stack {cluster.stack.name}, {format_size(sum(size for _, size in kept))} of the results of "
            f"{find.in_short(jobs)} are not in ./runs, and may be the only copy. Delete them?"
        )
        reports = [
            {**again, "freed": first["freed"] + again["freed"]}
            for first, again in zip(reports, _clean(cluster, cache, unfetched=True), strict=True)
        ]
    return [line for name, report in zip(cluster.names, reports, strict=True) for line in _describe(name, report)]


def _clean(cluster: Nodes, cache: bool, unfetched: bool) -> list[CleanReport]:
    requests = cluster.link(cluster.names[0]).agent().unfinished().values()
    parents = [source["job"] for each in requests for source in each["inputs"].values() if source["kind"] == "job"]
    unfinished = [job["id"] for job in find.unfinished(find.records(cluster))] if requests else []
    under_way = UnderWay(jobs=[*unfinished, *parents], checkouts=[each["checkout"] for each in requests])

    def on_node(link: Link) -> CleanReport:
        fetched = {}
        for job in link.agent().records():
            for name in job["nodes"] if cluster.backend.allots() else {link.name} & {*job["nodes"]}:
                key = job["id"] if name == link.name else folder_name(job["id"], name)
                fetched[key] = download.received(download.node_folder(job, name, cluster.stack.runs))
        return link.agent().clean(fetched, under_way, cache, unfetched)

    return cluster.each(on_node, cluster.names)


def _describe(node: str, done: CleanReport) -> list[str]:
    lines = [f"{node}: freed {format_size(done['freed'])}; {format_size(done['free'])} are free"]
    if done["in_use"]:
        lines.append("  Environments and caches were kept, since a job or a server is using them.")
    elif done["cache"]:
        lines.append(f"  CACHE_DIR holds {format_size(done['cache'])}. To empty it: {fab('clean', cache=True)}")
    if kept := done["unfetched"]:
        lines.append(f"  {format_size(sum(kept.values()))} of results were kept, since they are not in ./runs yet.")
        lines.append(f"  Fetch them with: {fab('fetch', all=True)}. Or drop them with: {fab('clean', unfetched=True)}")
    if waiting := done["unmirrored"]:
        lines.append(f"  The results of {find.in_short(waiting)} were kept, since the store does not have them yet.")
        lines.append(f"  Once it has, run: {fab('clean')}")
    return lines
