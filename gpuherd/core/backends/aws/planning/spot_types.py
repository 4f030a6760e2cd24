"""The instance types that may stand in for a spot node that AWS has taken back."""

from gpuherd.core import aws_catalog
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws import instances, prices
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.spec import ClusterSpec


def stand_ins(account: Account, spec: ClusterSpec, machine: InstanceType) -> list[str]:
    """The fallback types on which a job for this machine can go on, and whose price is known.

    Several nodes have none, since the ranks of one job would end up on unlike GPUs.
    """
    names = [name for name in dict.fromkeys(spec.fallback_types) if name != machine.name]
    if not (spec.spot and spec.nodes == 1 and names):
        return []
    described = instances.describe_types(account, *names)
    alike = [name for name in names if name in described and _is_alike(spec, machine, described[name])]
    return [name for name in alike if spec.hourly_usd is not None or prices.list_price(account, name)]


def _is_alike(spec: ClusterSpec, machine: InstanceType, other: InstanceType) -> bool:
    if aws_catalog.family(other.name) in aws_catalog.RETIRED | aws_catalog.FRACTIONAL:
        return False
    if spec.efa and not other.efa:
        return False
    return other.gpus == machine.gpus and other.architecture == machine.architecture


def dearest(account: Account, names: list[str]) -> str:
    """The type at whose price the budget has to count the node. One whose price is unknown may be the dearest."""

    def price(name: str) -> float:
        listed = prices.list_price(account, name)
        return listed[0] if listed else float("inf")

    return max(names, key=price) if names[1:] else names[0]
