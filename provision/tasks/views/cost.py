"""What `fab cost` prints."""

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.frames import Message
from gpuherd.core.units import format_duration, format_size, format_usd

from ...results.retention import expiry
from . import console


def _rows(found: Message, amount: str) -> list[tuple[str, str, float, float]]:
    return [
        (job["id"], f"{job['workload']}, {shown_state(job)}", job["node_seconds"], job[amount]) for job in found["jobs"]
    ]


def _show_gpu_hours(found: Message) -> None:
    rows = _rows(found, "gpu_hours")
    rows.append(("Total", "", sum(row[2] for row in rows), found["gpu_hours"]))
    table = [(name, what, format_duration(seconds), f"{hours:.3f}") for name, what, seconds, hours in rows]
    console.show(f"Cluster {found['cluster']}")
    console.print_table(["Job", "What", "Node time", "GPU-hours"], table, fold=["What"])
    if found["spent_usd"]:
        budget = "" if found["budget_usd"] is None else f" of the ${found['budget_usd']:g} budget"
        console.show(f"Spent {format_usd(found['spent_usd'])}{budget}")


def show(found: Message) -> None:
    if "gpu_hours" in found:
        _show_gpu_hours(found)
        return
    rows = _rows(found, "cost_usd")
    rows.append(("Idle", "booting, waiting and stopping", found["idle_node_seconds"], found["idle_usd"]))
    if found["disk_usd_per_month"]:
        rows.append(("Disks", "of stopped nodes", 0, found["stopped_disks_usd"]))
    budget = "no budget" if found["budget_usd"] is None else f"of the ${found['budget_usd']:g} budget"
    rows.append(("Total", budget, sum(row[2] for row in rows), found["spent_usd"]))
    console.show(f"Cluster {found['cluster']}" + (", destroyed" if found["destroyed"] else ""))
    table = [(name, what, format_duration(seconds), format_usd(usd)) for name, what, seconds, usd in rows]
    console.print_table(["Job", "What", "Node time", "Cost"], table, fold=["What"])
    for kept in found["stored_inputs"]:
        until = (
            f"until {expiry(kept)}"
            if kept["expires"]
            else f"until deleted with: {fab('audit', delete=True, results=True)}"
        )
        console.show(f"The store keeps {format_size(kept['bytes'])} of inputs from {kept['cluster']} {until}")
    monthly, stopped = found["disk_usd_per_month"], found["stopped_nodes"]
    if monthly and stopped:
        console.show(
            f"The disks of {', '.join(stopped)} go on costing {format_usd(monthly * len(stopped))} a month, which the "
            f"total counts. To end that: {fab('down')}"
        )
    elif monthly and not found["destroyed"]:
        console.show(f"Once a node stops, its disk costs {format_usd(monthly)} a month, which the total counts.")
