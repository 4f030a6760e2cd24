"""The limits that a cluster's guards enforce, from its spec."""

import json
import math

from gpuherd.agent.protocol.budget import DAY, PLATFORMS, Limits
from gpuherd.agent.store import objects
from gpuherd.core.spec import ClusterSpec


def limits_for(spec: ClusterSpec, nodes: int, hourly_usd: float, disk_hourly_usd: float = 0) -> Limits:
    """The limits that a spec asks for. Prices are for one node. Only a cloud deletes anything by itself."""
    platform = PLATFORMS[spec.backend]
    rented = platform.rented
    limits = Limits(
        backend=spec.backend,
        nodes=nodes,
        hourly_usd=hourly_usd,
        budget=spec.budget,
        idle_timeout=spec.idle_timeout,
        delete_after=spec.delete_after if rented else None,
        keep_results=spec.keep_results if rented else None,
        spot=spec.spot and not platform.borrowed,
        disk_hourly_usd=disk_hourly_usd,
        delete_at_cap=rented and not spec.keeps_stopped_nodes,
    )
    if rented and "keep_results" not in spec.model_fields_set and limits.capped and limits.delete_at_cap:
        return limits._replace(keep_results=_outlasting_the_disks(limits))
    return limits


def _outlasting_the_disks(limits: Limits) -> float | None:
    """The default `keepResults`, made longer where the budget pays for the disks for longer, up to a year.

    A node is terminated only while the store has its results.
    """
    if not limits.stopped_hourly_usd:
        return limits.keep_results
    days = math.ceil((limits.budget or 0) / (limits.stopped_hourly_usd * limits.nodes) / 24)
    return max(limits.keep_results or 0, (min(days, 365) + 14) * DAY)


def as_stored(limits: Limits) -> str:
    return json.dumps({"version": objects.VERSION, **limits._asdict()})
