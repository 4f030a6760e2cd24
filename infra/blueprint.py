"""What a backend offers to `GpuCluster`."""

from typing import Protocol

import pulumi

from gpuherd.agent.protocol.budget import Limits
from gpuherd.core.inventory import Inventory


class Blueprint(Protocol):
    """A backend's resources.

    Built from a spec before any resource is registered; its constructor refuses what cannot work.
    """

    machine: str
    """What one node is, in a word or two."""
    limits: Limits

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
        """Register the resources. Their names start with `name` and never change: that would replace them."""
