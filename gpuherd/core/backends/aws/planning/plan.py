"""Everything that was decided about a cluster before renting it. Nothing here asks AWS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpuherd.agent.protocol.advice import set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.aws_catalog import TYPES, InstanceType
from gpuherd.core.backends.aws.account import Identity
from gpuherd.core.backends.aws.instances import Rented
from gpuherd.core.backends.aws.network import Subnet
from gpuherd.core.backends.aws.planning.images import Image
from gpuherd.core.backends.aws.prices import NodePrice
from gpuherd.core.spec import ClusterSpec

_ROOM_GB = 75


@dataclass(frozen=True)
class RentalPlan:
    spec: ClusterSpec
    identity: Identity
    region: str
    machine: InstanceType
    zones: Sequence[str]
    """Where the nodes could go, best first. They all go in the first."""
    subnet: Subnet | None
    """The one named by `subnetId`."""
    image: Image
    disk_gb: int
    allow_from: Sequence[str]
    price: NodePrice
    rented: Sequence[Rented]
    stand_ins: Sequence[str] = ()
    """The fallback types that a spot node's group may rent as well."""
    roaming: Sequence[str] = ()
    """The zones in any of which a lone spot node may be rented. Empty for nodes that are bound to one."""
    waking: Sequence[str] = ()
    """The stopped spot nodes that are to be rented again."""

    @property
    def node_names(self) -> list[str]:
        return [f"node{index}" for index in range(self.spec.nodes)]

    @property
    def instance_types(self) -> list[str]:
        return [self.machine.name, *self.stand_ins]

    @property
    def subnet_zones(self) -> Sequence[str]:
        return self.roaming or [self.zone]

    @property
    def zone(self) -> str:
        return self.zones[0]

    @property
    def login(self) -> str:
        return next((node.login for node in staying(self.spec, self.rented) if node.login), self.image.login)

    @property
    def hourly_usd(self) -> float:
        return round(self.price.running * self.spec.nodes, 6)

    @property
    def grouped(self) -> bool:
        """Whether the nodes go in a placement group.

        Joining or leaving a placement group replaces a node, so a cluster stays as it began.
        """
        if kept := staying(self.spec, self.rented):
            return any(node.grouped for node in kept)
        return self.spec.nodes > 1 and self.machine.clusterable


def _as_asked(spec: ClusterSpec, node: Rented) -> bool:
    known = TYPES.get(node.instance_type)
    return spec.asked in (node.asked_type, node.instance_type, known and f"{known.gpu_name}:{known.gpus}")


def replacing_keys(spec: ClusterSpec, node: Rented) -> list[str]:
    """The config keys whose new values this node cannot take on."""
    changed = {
        "ami": node.image_choice not in ("", spec.ami),
        "spot": spec.spot != node.spot,
        "efa": spec.efa != node.efa,
        "zone": spec.zone not in (None, node.zone),
        "subnetId": spec.subnet_id != node.subnet_choice,
        "gpu" if spec.gpu else "instanceType": node.spot and not _as_asked(spec, node),
        "diskGb": node.auto_scaling and node.disk_gb > 0 and spec.disk_gb not in (None, node.disk_gb),
        "fallbackTypes": node.stand_in not in ("", *spec.fallback_types),
        "nodes": bool(node.stand_in) and spec.nodes > 1,
    }
    return [key for key, differs in changed.items() if differs]


def staying(spec: ClusterSpec, rented: Sequence[Rented]) -> list[Rented]:
    names = {f"node{index}" for index in range(spec.nodes)}
    return [node for node in rented if node.name in names and not replacing_keys(spec, node)]


def choose_type(spec: ClusterSpec, kept: Sequence[Rented]) -> str:
    """The instance type to rent. A fallback type that `fab up` settled on holds until `instanceType` changes."""
    settled = (node.instance_type for node in kept if node.asked_type == spec.instance_type)
    return next((name for name in settled if name in spec.fallback_types), spec.instance_type)


def settled_type(spec: ClusterSpec, kept: Sequence[Rented]) -> str | None:
    """The type of nodes that have the `gpu` asked for. It holds whatever the prices do."""
    return next((node.instance_type for node in kept if _as_asked(spec, node)), None)


def choose_disk(spec: ClusterSpec, image: Image, kept: Sequence[Rented]) -> int:
    present = max((node.disk_gb for node in kept), default=0)
    if spec.disk_gb is None:
        return max(present, image.minimum_gb) if present else math.ceil((image.minimum_gb + _ROOM_GB) / 25) * 25
    if spec.disk_gb < (least := max(present, image.minimum_gb)):
        why = "the nodes' disks cannot shrink from" if present > spec.disk_gb else "the image alone needs"
        raise ConfigError(
            f"diskGb is {spec.disk_gb}, but {why} {least} GB.",
            f"Run: {set_config('diskGb', least if present else least + _ROOM_GB)}",
        )
    return spec.disk_gb
