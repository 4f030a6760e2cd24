"""The files that a user has written in the home folders of rented nodes, which no fetch brings home."""

from gpuherd.agent.guard.stopped_disk import HOME_FILES
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.ssh.link import Link

from ..cluster import spending
from ..cluster.nodes import Nodes


def at_risk(cluster: Nodes) -> list[str]:
    """A sentence for each node that is known to have some. A stopped node's guard has looked as it stopped."""
    if not cluster.inventory.guarded.platform.rented:
        return []
    books = spending.read(cluster)
    ledgers = {name: entry.ledger for name in cluster.names if (entry := books.latest(name))}
    found = {
        name: ledger.kept_because
        for name, ledger in ledgers.items()
        if cluster.live[name].state == "stopped"
        and cluster.live[name].has_disk
        and ledger.kept_because.startswith(HOME_FILES)
    }

    def look(link: Link) -> str:
        return link.agent().home_file(ledgers[link.name].first)

    running = [name for name in cluster.running if name in ledgers]
    for name, path in zip(running, cluster.attempt(look, running), strict=True):
        if path and not isinstance(path, HerdError):
            found[name] = f"{HOME_FILES} {path!r}"
    return [f"{name}: {what}." for name, what in sorted(found.items())]
