"""What `pulumi up` tells the user of a cluster: its price, its cap and the next command."""

from pathlib import Path

from gpuherd.agent.protocol.advice import Command, fab
from gpuherd.agent.protocol.budget import Limits
from gpuherd.core.units import format_duration, format_hours, format_usd


def terms(machine: str, limits: Limits) -> dict[str, str]:
    """Sentences by name, with none for what does not apply. `machine` says what one node is."""
    found = {}
    if hourly := limits.hourly_usd * limits.nodes:
        verb = "costs at most" if limits.spot else "costs"
        found["cost"] = (
            f"{machine} x {limits.nodes} {verb} {format_usd(hourly)} an hour, {format_usd(hourly * 24)} a day."
        )
    ends = []
    if limits.capped:
        ends.append(f"The ${limits.budget:g} budget buys {format_hours(limits.worth)}.")
    if limits.idle_timeout:
        ends.append(f"Idle limit: {format_duration(limits.idle_timeout)}.")
    if ends:
        found["limits"] = " ".join(ends)
    return found


def next_command(project: Path, stack: str = "") -> Command:
    """What to run on a new cluster: the project's own workload, or else the check of the GPUs."""
    return fab("deploy", "./" if (project / "workload.yaml").exists() else "gpu-check", stack=stack)
