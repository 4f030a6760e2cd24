"""Compare the account's regions: what a GPU costs in each, and where the quota has room for a cluster."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws import instances, prices
from gpuherd.core.backends.aws.account import Account, AwsError
from gpuherd.core.backends.aws.planning import quota
from gpuherd.core.spec import ClusterSpec

Answer = TypeVar("Answer")


def _in_each(account: Account, ask: Callable[[Account], Answer]) -> list[Answer]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(ask, map(account.in_region, account.enabled_regions())))


@dataclass(frozen=True)
class RegionalOffer:
    region: str
    offer: prices.Offer
    source: str


def offers(account: Account, gpus: float, gpu_memory_gb: float, gpu: str) -> list[RegionalOffer]:
    """In every region that says which types it has, cheapest first. Raises if the regions cannot be listed."""

    def ask(local: Account) -> list[RegionalOffer]:
        try:
            machines = instances.describe_types(local, "g*", "p*")
        except AwsError:
            return []  # Many accounts forbid most regions.
        found, source = prices.gpu_offers(local, gpus, gpu_memory_gb, gpu, machines)
        if source == prices.TABLE and prices.regional_margin(local.region) != 1:
            found = [replace(offer, hourly_usd=None) for offer in found]
        return [RegionalOffer(local.region, offer, source) for offer in found]

    everywhere = [each for found in _in_each(account, ask) for each in found]
    return sorted(everywhere, key=lambda each: each.offer.hourly_usd or float("inf"))


@dataclass(frozen=True)
class Room:
    """A region's quota for the cluster. The numbers are vCPUs, and None where `problem` says why there are none."""

    region: str
    instance_type: str | None = None
    quota: str | None = None
    limit: int | None = None
    in_use: int | None = None
    needed: int | None = None
    can_launch: bool = False
    problem: str = ""


def rooms(account: Account, spec: ClusterSpec, own_cluster: str | None) -> list[Room]:
    """Those where the cluster can launch come first."""
    anywhere = spec.model_copy(update={"zone": None, "subnet_id": None})

    def ask(local: Account) -> Room:
        try:
            name = quota.type_for(local, anywhere, own_cluster)
            if not instances.zones_offering(local, name):
                return Room(local.region, name, problem=f"No zone offers {name}.")
            ((pool, needed),) = quota.needs_of_type(local, anywhere, name).items()
            limit, used = quota.limit(local, "ec2", pool.code), quota.vcpus_in_use(local, own_cluster).get(pool, 0)
        except HerdError as error:
            return Room(local.region, problem=error.cause)
        return Room(local.region, name, str(pool), limit, used, needed, used + needed <= limit)

    return sorted(_in_each(account, ask), key=lambda room: not room.can_launch)
