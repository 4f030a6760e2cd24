"""The `inventory` in a stack's state: all that running a job knows about a cluster."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from gpuherd.agent.protocol.budget import PLATFORMS, Limits
from gpuherd.agent.protocol.errors import VersionError
from gpuherd.agent.protocol.records import decode

VERSION = 1
COMPONENT_TYPE = "gpuherd:index:GpuCluster"


def inventory_output(resources: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """The inventory among a stack's resources: the one that its program exports, or else that of its cluster."""
    for kind in ("pulumi:pulumi:Stack", COMPONENT_TYPE):
        for resource in resources:
            if resource["type"] == kind and (output := resource.get("outputs", {}).get("inventory")):
                return dict(output)
    return None


def cluster_label(stack: str) -> str:
    """What the ids of a stack's clusters begin with."""
    return re.sub("[^a-z0-9]+", "-", stack.lower()).strip("-")[:20] or "cluster"


# Not pydantic models: importing that would be a fifth of a warm deploy.
@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    host: str
    port: int
    user: str
    private_address: str
    id: str
    """The EC2 instance id, a local node's folder, or an `ssh` host as the user wrote it."""
    work_dir: str = "~/.gpuherd"
    """The one folder that jobs, environments and the agent live in."""


@dataclass(frozen=True, kw_only=True)
class Inventory:
    version: int = VERSION
    backend: str
    hourly_usd: float
    """What the whole cluster costs while it runs."""
    nodes: list[Node]
    cluster: str
    """An id that lasts from the `up` that makes the cluster to its `destroy`, and is never used again."""
    store: str | None = None
    """The cluster's part of the results store: a folder or an `s3://` address."""
    region: str | None = None
    limits: dict[str, Any] = field(default_factory=dict)
    aws: dict[str, Any] | None = None
    """See `AwsFacts`."""
    sends_hook: bool = False
    """The nodes have no store to read the `notify` hook from, so it goes with each job."""
    slurm: dict[str, Any] | None = None
    """`options` for sbatch, and the `nodes` of a job that names none."""

    @property
    def is_borrowed(self) -> bool:
        """Its machines were there before the stack, and stay after it."""
        return PLATFORMS[self.backend].borrowed

    @cached_property
    def guarded(self) -> Limits:
        """The limits as of the last `up`."""
        return decode(Limits, {"backend": self.backend, "nodes": len(self.nodes), "hourly_usd": 0.0, **self.limits})

    @classmethod
    def from_output(cls, output: dict[str, Any]) -> Self:
        if output.get("version") != VERSION:
            raise VersionError(
                f"The stack's inventory has version {output.get('version')}; this gpuherd reads {VERSION}.",
                "Upgrade gpuherd.",
            )
        return decode(cls, {**output, "nodes": [decode(Node, node) for node in output["nodes"]]})
