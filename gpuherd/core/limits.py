"""The limits that a cluster's guards enforce, from its spec."""

import json

from gpuherd.agent.protocol.budget import PLATFORMS, Limits
from gpuherd.agent.store import objects
from gpuherd.core.spec import ClusterSpec


def limits_for(spec: ClusterSpec, nodes: int, hourly_usd: float, disk_hourly_usd: float = 0) -> Limits:
    """The limits that a spec asks for. Prices are for one node. Only a cloud deletes anything by itself.

    With no `keepResults` of the user's, nothing expires before it has been fetched, so no guard need allow for it.
    """
    platform = PLATFORMS[spec.backend]
    rented = platform.rented
    return Limits(
        backend=spec.backend,
        nodes=nodes,
        hourly_usd=hourly_usd,
        budget=spec.budget,
        idle_timeout=spec.idle_timeout,
        delete_after=spec.delete_after if rented else None,
        keep_results=spec.keep_results if rented and "keep_results" in spec.model_fields_set else None,
        keep_fetched=spec.keep_results if rented else None,
        spot=spec.spot and not platform.borrowed,
        disk_hourly_usd=disk_hourly_usd,
        delete_at_cap=rented and not spec.keeps_stopped_nodes,
    )


def as_stored(limits: Limits) -> str:
    return json.dumps({"version": objects.VERSION, **limits._asdict()})
