"""The limits that a cluster's guards enforce, from its spec."""

import json

from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.store import objects
from gpuherd.core.spec import ClusterSpec


def limits_for(spec: ClusterSpec, nodes: int, hourly_usd: float, disk_hourly_usd: float = 0) -> Limits:
    """The limits that a spec asks for. Prices are for one node. Only S3 deletes anything by itself."""
    rented = spec.backend == "aws"
    return Limits(
        backend=spec.backend,
        nodes=nodes,
        hourly_usd=hourly_usd,
        budget=spec.budget,
        idle_timeout=spec.idle_timeout,
        delete_after=spec.delete_after if rented else None,
        keep_results=spec.keep_results if rented else None,
        spot=spec.spot and spec.backend != "ssh",
        disk_hourly_usd=disk_hourly_usd,
    )


def as_stored(limits: Limits) -> str:
    return json.dumps({"version": objects.VERSION, **limits._asdict()})
