"""Where a cluster's money went: to each job, to idle time, and to the disks of stopped nodes."""

from gpuherd.agent.protocol.frames import Message
from gpuherd.core.units import HOURS_A_MONTH

from ..cluster import spending
from ..cluster.destroyed import is_destroyed
from ..cluster.nodes import Nodes
from ..jobs import find
from ..results import download, stored_trees


def breakdown(cluster: Nodes) -> Message:
    """What a cluster has cost, by job. Seconds are of one node: two nodes for a minute make 120."""
    books, limits = spending.read(cluster), cluster.inventory.guarded
    ledgers = [entry.settled(limits) for entry in books.entries]
    began = min((ledger.first for ledger in ledgers), default=0)
    rows: list[Message] = []
    for job in find.records(cluster, trust_store=True):
        # Attempts on an earlier cluster were paid from that one's budget.
        attempts = [attempt for attempt in job["attempts"] if (attempt["ended"] or began) >= began]
        if job["cluster"] == cluster.inventory.cluster:
            own = download.summary({**job, "attempts": attempts})
            rows.append({key: own[key] for key in ("id", "workload", "state", "seconds", "cost_usd")})
            rows[-1]["cause"] = job.get("cause", "")
            rows[-1]["node_seconds"] = own["seconds"] * job.get("node_share", len(job["nodes"]))
            if cluster.backend.allots():
                rows[-1]["gpu_hours"] = own["seconds"] * job.get("allocation", {}).get("gpus", 0) / 3600
    stopped = [name for name, found in cluster.live.items() if found.state in ("stopped", "stopping")]
    spent, disks = books.spent, sum(ledger.disk_usd for ledger in ledgers)
    return {
        "cluster": cluster.inventory.cluster,
        "destroyed": is_destroyed(cluster),
        "hourly_usd": cluster.inventory.hourly_usd,
        "budget_usd": limits.budget,
        "spent_usd": spent,
        "jobs": rows,
        **({"gpu_hours": sum(row["gpu_hours"] for row in rows)} if cluster.backend.allots() else {}),
        "idle_usd": max(0, spent - disks - sum(row["cost_usd"] for row in rows)),
        "idle_node_seconds": max(0, sum(one.seconds for one in ledgers) - sum(row["node_seconds"] for row in rows)),
        "stopped_disks_usd": disks,
        "stopped_nodes": stopped,
        "stored_inputs": stored_trees.inputs_usage(cluster),
        "disk_usd_per_month": limits.stopped_hourly_usd * HOURS_A_MONTH,
    }
