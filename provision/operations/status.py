"""How a cluster stands: its nodes, its money, the jobs under way and the results that are not home yet."""

from gpuherd.agent.guard.ledgers import LOST
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL
from gpuherd.core.backends.interface import LiveNode

from ..cluster import spending
from ..cluster.destroyed import is_destroyed, open_cluster
from ..cluster.nodes import Nodes
from ..cluster.stack import Stack
from ..jobs import find, losses
from ..results import retention, stored


def _reason(found: LiveNode, books: spending.Spending) -> str:
    """Why a node is not running.

    The guard knows why it stopped a node. For what was done from outside, the backend knows more.
    """
    entry = books.latest(found.node.name)
    if found.state in ("running", "pending") or entry is None:
        return found.reason
    if entry.ledger.cause in ("budget", "idle", "held", "spot", "cut-off"):
        return entry.ledger.reason
    if entry.ledger.cause == "shutdown":
        return found.reason or entry.ledger.reason
    return f"{LOST} {found.reason}".strip()


def survey(stack: Stack) -> Message:
    with open_cluster(stack) as cluster:
        return of_cluster(cluster)


def of_cluster(cluster: Nodes) -> Message:
    books, destroyed = spending.read(cluster), is_destroyed(cluster)
    nodes = [
        {
            "name": name,
            "state": found.state,
            "reason": _reason(found, books),
            "host": found.node.host,
            "port": found.node.port,
            "seconds_until_deletion": books.deletion(name) if found.state == "stopped" else None,
            "guard_silent": found.state == "running" and books.is_silent(name),
        }
        for name, found in cluster.live.items()
    ]
    listing = stored.list_meanwhile(cluster)
    answers = find.ask(cluster, everyone=True)
    for name, answer in answers.items():
        if isinstance(answer, HerdError) and name in cluster.running:
            nodes[cluster.names.index(name)].update(state="unreachable", reason=" ".join(str(answer).split()))
    copies = listing.result()
    known = retention.with_retention(cluster, find.merged(cluster, answers, copies=copies), copies)
    under_way, inventory = find.unfinished(known), cluster.inventory
    has_own_nodes = not destroyed and not cluster.backend.allots()
    here = [job for job in known if job["cluster"] == inventory.cluster]
    return {
        "cluster": inventory.cluster,
        "backend": inventory.backend,
        "destroyed": destroyed,
        "hourly_usd": inventory.hourly_usd,
        "budget_usd": books.limits.budget,
        "spent_usd": books.spent,
        "spot_saved_usd": books.saved if books.limits.spot else None,
        "seconds_until_cap": books.seconds_until_stop(len(cluster.running)) if has_own_nodes else None,
        "idle_timeout": books.limits.idle_timeout,
        "nodes": [] if destroyed else nodes,
        "jobs": under_way,
        "losses": sorted((loss for job in here for loss in losses.of_job(job)), key=lambda loss: loss["at"]),
        "unfetched": [job for job in known if not job["fetched"] and job["state"] in FINAL],
        "unfetched_notebooks": retention.notebooks(cluster),
    }
