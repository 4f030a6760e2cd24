"""vCPU quotas: how much is allowed, how much is in use, and asking for more."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core import aws_catalog
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import Account, AwsError, ignoring
from gpuherd.core.backends.aws.instances import describe_instances, describe_types, is_spot, rented_nodes
from gpuherd.core.backends.aws.planning import gpu_choice
from gpuherd.core.backends.aws.planning.plan import staying
from gpuherd.core.spec import ClusterSpec

# On-demand and spot codes.
CODES = {
    "G": ("L-DB2E81BA", "L-3819A6DF"),
    "P": ("L-417A185B", "L-7212CCBC"),
    "standard": ("L-1216C47A", "L-34B43A08"),
}
_OPEN = ("PENDING", "CASE_OPENED")


@dataclass(frozen=True)
class Pool:
    """Instance families that share one quota."""

    families: str
    spot: bool

    @property
    def code(self) -> str:
        return CODES[self.families][self.spot]

    def __str__(self) -> str:
        return f"{'spot' if self.spot else 'on-demand'} {self.families}"


def pool_of(instance_type: str, spot: bool) -> Pool | None:
    """The quota that a type counts against. None for the rarer families, which each have a quota of their own."""
    letters = re.split(r"[\d-]", instance_type)[0]
    if letters in ("g", "gr", "vt"):
        return Pool("G", spot)
    if letters == "p":
        return Pool("P", spot)
    return Pool("standard", spot) if letters in (*"acdhimrtz", "im", "is") else None


def limit(account: Account, service: str, code: str) -> int:
    try:
        reply = account.call("service-quotas", "get_service_quota", ServiceCode=service, QuotaCode=code)
    except AwsError as error:
        if error.code != "NoSuchResourceException":
            raise
        reply = account.call("service-quotas", "get_aws_default_service_quota", ServiceCode=service, QuotaCode=code)
    return int(reply["Quota"]["Value"])


def vcpus_in_use(account: Account, own_cluster: str | None) -> dict[Pool | None, int]:
    """The vCPUs in use by everything but `own_cluster`, whose nodes the caller counts as what it needs."""
    others = [
        instance
        for instance in describe_instances(account, {"instance-state-name": ["pending", "running"]})
        if own_cluster is None or tags.tags_of(instance).get(tags.CLUSTER) != own_cluster
    ]
    sizes = describe_types(account, *{instance["InstanceType"] for instance in others}) if others else {}
    used: dict[Pool | None, int] = {}
    for instance in others:
        if machine := sizes.get(instance["InstanceType"]):
            pool = pool_of(machine.name, is_spot(instance))
            used[pool] = used.get(pool, 0) + machine.vcpus
    return used


@dataclass(frozen=True)
class Request:
    vcpus: int
    status: str
    """As AWS words it. `CASE_CLOSED` does not tell the outcome; the quota itself does."""
    date: str

    @property
    def open(self) -> bool:
        return self.status in _OPEN

    def __str__(self) -> str:
        return f"{self.vcpus} vCPUs asked on {self.date}: {self.status.lower().replace('_', ' ')}"


def _request(entry: dict[str, Any]) -> Request:
    return Request(int(entry["DesiredValue"]), entry["Status"], f"{entry['Created']:%Y-%m-%d}")


def latest_request(account: Account, pool: Pool) -> Request | None:
    """The open request if there is one, else the newest."""
    history = account.pages(
        "service-quotas",
        "list_requested_service_quota_change_history_by_quota",
        "RequestedQuotas",
        ServiceCode="ec2",
        QuotaCode=pool.code,
    )
    return _request(max(history, key=lambda entry: (entry["Status"] in _OPEN, entry["Created"]))) if history else None


@dataclass(frozen=True)
class QuotaStanding:
    pool: Pool
    limit: int
    in_use: int
    needed: int
    request: Request | None = None

    @property
    def enough(self) -> bool:
        return self.needed == 0 or self.in_use + self.needed <= self.limit


def room_for(account: Account, spec: ClusterSpec, own_cluster: str | None) -> Callable[[InstanceType], bool]:
    """Tells whether the cluster would be within its quota with a type. True where AWS does not say."""

    @functools.cache
    def free(pool: Pool | None) -> float:
        with suppress(AwsError):
            if pool:
                return limit(account, "ec2", pool.code) - vcpus_in_use(account, own_cluster).get(pool, 0)
        return math.inf

    return lambda machine: machine.vcpus * spec.nodes <= free(pool_of(machine.name, spec.spot))


def type_for(account: Account, spec: ClusterSpec, own_cluster: str | None) -> str:
    if not spec.gpu:
        return spec.instance_type
    kept = staying(spec, rented_nodes(account, own_cluster)) if own_cluster else []
    return gpu_choice.choose(account, spec, kept, room_for(account, spec, own_cluster))[0]


def needs_of(account: Account, spec: ClusterSpec, own_cluster: str | None = None) -> dict[Pool, int]:
    return needs_of_type(account, spec, type_for(account, spec, own_cluster))


def needs_of_type(account: Account, spec: ClusterSpec, name: str) -> dict[Pool, int]:
    machine = aws_catalog.TYPES.get(name) or describe_types(account, name).get(name)
    if machine is None:
        raise ConfigError(f"{account.region} has no instance type {name}.", aws_catalog.nearest_type(name))
    if (pool := pool_of(name, spec.spot)) is None:
        raise ConfigError(f"{name} has a quota of its own.", "See it in the Service Quotas console, under EC2.")
    return {pool: machine.vcpus * spec.nodes}


def standings(account: Account, needs: dict[Pool, int], own_cluster: str | None) -> list[QuotaStanding]:
    """The GPU quotas, and any other in `needs`."""
    used = vcpus_in_use(account, own_cluster)
    pools = dict.fromkeys([*(Pool(families, spot) for families in "GP" for spot in (False, True)), *needs])
    return [
        QuotaStanding(
            pool,
            limit(account, "ec2", pool.code),
            used.get(pool, 0),
            needs.get(pool, 0),
            latest_request(account, pool),
        )
        for pool in pools
    ]


def request_increase(account: Account, standing: QuotaStanding) -> str:
    """Ask for what is missing, unless that has been done. Returns what happened, for the user."""
    wanted, earlier = standing.in_use + standing.needed, standing.request
    if standing.enough:
        return f"Your {standing.pool} quota of {standing.limit} vCPUs is enough; nothing was requested."
    if earlier and earlier.open:
        more = f" Once it closes, ask again for {wanted}." if earlier.vcpus < wanted else ""
        return f"A request is already open ({earlier}).{more}"
    if earlier and earlier.status == "APPROVED" and earlier.vcpus >= wanted:
        return f"A request was granted ({earlier}) and has yet to take effect."
    with ignoring("ResourceAlreadyExistsException"):
        account.call(
            "service-quotas",
            "request_service_quota_increase",
            ServiceCode="ec2",
            QuotaCode=standing.pool.code,
            DesiredValue=float(wanted),
        )
        return f"Asked for {wanted} {standing.pool} vCPUs in {account.region}. Follow it with: {fab('quota')}"
    return "A request is already open."
