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
    console.print_table(["", "", "Node time", "GPU-hours"], table)


def show(found: Message) -> None:
    if "gpu_hours" in found:
        _show_gpu_hours(found)
        return
    rows = _rows(found, "cost_usd")
    rows.append(("Idle", "booting, waiting and stopping", found["idle_node_seconds"], found["idle_usd"]))
    budget = "no budget" if found["budget_usd"] is None else f"of the ${found['budget_usd']:g} budget"
    rows.append(("Total", budget, sum(row[2] for row in rows), found["spent_usd"]))
    console.show(f"Cluster {found['cluster']}" + (", destroyed" if found["destroyed"] else ""))
    table = [(name, what, format_duration(seconds), format_usd(usd)) for name, what, seconds, usd in rows]
    console.print_table(["", "", "Node time", "Cost"], table)
    for kept in found["stored_inputs"]:
        until = (
            f"until {expiry(kept)}"
            if kept["expires"]
            else f"until deleted with: {fab('audit', delete=True, results=True)}"
        )
        console.show(f"The store keeps {format_size(kept['bytes'])} of inputs from {kept['cluster']} {until}")
    if monthly := found["disk_usd_per_month"]:
        console.show(
            f"Disks of stopped nodes have cost {format_usd(found['stopped_disks_usd'])} more, outside the budget."
        )
        if stopped := found["stopped_nodes"]:
            console.show(
                f"Those of {', '.join(stopped)} go on costing {format_usd(monthly * len(stopped))} a month, "
                f"which the cap cannot stop. To end that: {fab('down')}"
            )
        elif not found["destroyed"]:
            console.show(
                f"Once a node stops, its disk goes on costing {format_usd(monthly)} a month until: {fab('down')}"
            )
