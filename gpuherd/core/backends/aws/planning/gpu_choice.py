"""Turn the `gpu` key into an instance type."""

from collections.abc import Callable, Sequence

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.aws_catalog import InstanceType, parse_gpu
from gpuherd.core.backends.aws import instances, network, prices
from gpuherd.core.backends.aws.account import Account, AwsError
from gpuherd.core.backends.aws.instances import Rented
from gpuherd.core.backends.aws.planning.plan import settled_type
from gpuherd.core.spec import ClusterSpec


def choose(
    account: Account, spec: ClusterSpec, kept: Sequence[Rented], within_quota: Callable[[InstanceType], bool]
) -> tuple[str, str]:
    """The type, and why. With no quota for any it is the cheapest, so that the right quota is asked for.

    Types are ranked by their on-demand prices, which are what the budget counts.
    """
    assert spec.gpu
    if settled := settled_type(spec, kept):
        return settled, f"The nodes stay {settled}, which was chosen for gpu {spec.gpu}."
    name, count = parse_gpu(spec.gpu)
    zone = network.describe_subnet(account, spec.subnet_id).zone if spec.subnet_id else spec.zone
    wanted = f"{count} or more {name}{' and EFA' * spec.efa} in {zone or account.region}"
    machines = [
        offer.machine
        for offer in prices.gpu_offers(account, count, gpu=name)[0]
        if offer.machine.architecture == "x86_64" and (offer.machine.efa or not spec.efa)
    ]
    lacking: list[str] = []
    for machine in (each for each in machines if _offered(account, each, zone)):
        if within_quota(machine):
            passed = f" that your quota has room for ({', '.join(lacking)} would cost less)" if lacking else ""
            return machine.name, f"{machine.name} is the cheapest type with {wanted}{passed}."
        lacking.append(machine.name)
    if lacking:
        return lacking[0], f"{lacking[0]} is the cheapest type with {wanted}. Your quota has room for none."
    raise ConfigError(f"No instance type has {wanted}.", f"See where there is one: {fab('prices', gpu=spec.gpu)}")


def _offered(account: Account, machine: InstanceType, zone: str | None) -> bool:
    try:
        zones = instances.zones_offering(account, machine.name)
    except AwsError:
        return True  # The check of the zone says that it could not ask.
    return zone in zones if zone else bool(zones)
