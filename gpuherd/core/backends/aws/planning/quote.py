"""The preflight's last part: what a cluster will cost, and whether its budget can be kept."""

from collections.abc import Iterator

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.budget import spent, worth_starting
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.aws import prices
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.bucket import bucket_arguments, store_address
from gpuherd.core.backends.aws.prices import NodePrice
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.checks import Check
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec
from gpuherd.core.units import format_hours, format_usd

_SET_BUDGET = set_config("budget", "DOLLARS")


def quote(
    account: Account, spec: ClusterSpec, kind: str, zone: str, disk_gb: int, public: bool, renting: bool
) -> tuple[NodePrice, list[Check]]:
    """The price of one node of that kind. `renting` says that some node is yet to be made."""
    listed = prices.list_price(account, kind)
    found = listed if spec.hourly_usd is None else (spec.hourly_usd, "hourlyUsd")
    price = NodePrice.of(found[0] if found else 0.0, disk_gb, public, account.region)
    if found is None:
        detail = f"The price of {kind} is unknown, so no budget can be kept."
        remedy = f"Allow pricing:GetProducts, or run: {set_config('hourlyUsd', 'DOLLARS')}"
        return price, [Check("price", "warn" if spec.budget is None else "fail", detail, remedy)]
    hourly = price.running * spec.nodes
    detail = (
        f"{kind} x {spec.nodes} costs ${hourly:.2f} an hour, ${hourly * 24:.2f} a day. Each node: "
        f"instance ${price.instance:.3f}, disk ${price.disk:.3f}, address ${price.address:.3f}; from {found[1]}."
    )
    if spec.spot and found is listed and (spot := prices.spot_prices(account, [kind]).get(kind, {}).get(zone)):
        detail += f" That is the most that it can cost. The budget is charged the spot price, which is now ${spot:.3f}."
    return price, [_budget(spec, price, detail, renting), *_doubts(spec, kind, listed[0] if listed else 0)]


def check_money_left(account: Account, spec: ClusterSpec, price: NodePrice, cluster: str) -> None:
    """Refuse another node for a cluster whose budget is used up. It would only pay for its boot and its stop."""
    limits = limits_for(spec, spec.nodes, price.running, price.disk)
    if not limits.capped:
        return
    bucket = bucket_arguments(account)
    store = Objects(account, store_address(bucket["Bucket"], cluster), bucket["ExpectedBucketOwner"])
    entries = list(read_ledgers(store, strict=False).values())
    if entries and not worth_starting(limits, entries):
        raise ConfigError(
            f"No node was rented: {format_usd(spent(limits, entries))} of the ${spec.budget:g} budget is spent, "
            "and the rest would not pay for a start and a stop.",
            f"Raise it with: {_SET_BUDGET}",
        )


def _budget(spec: ClusterSpec, price: NodePrice, detail: str, renting: bool) -> Check:
    if spec.budget is None:
        return Check("price", "warn", f"{detail} No budget caps it.", f"Set one with: {_SET_BUDGET}")
    limits = limits_for(spec, spec.nodes, price.running, price.disk)
    detail += f" The ${spec.budget:g} budget buys {format_hours(limits.worth)}"
    if renting and not worth_starting(limits, []):
        return Check("price", "fail", f"{detail}, too little to start and stop.", f"Raise it with: {_SET_BUDGET}")
    return Check("price", "ok", f"{detail}.")


def _doubts(spec: ClusterSpec, kind: str, listed: float) -> Iterator[Check]:
    """Checks on a price given by hand.

    An `hourlyUsd` that is left over from a trial, or from a smaller type, would quietly lift the cap.
    """
    if spec.hourly_usd is None or spec.budget is None:
        return
    remedy = f"To go by the list price: {remove_config('hourlyUsd')}"
    if not spec.hourly_usd:
        yield Check("price", "fail", f"hourlyUsd is 0, but {kind} is not free, so no budget can be kept.", remedy)
    elif spec.hourly_usd < 0.8 * listed:
        detail = f"hourlyUsd is {spec.hourly_usd:g} and {kind} lists at ${listed:.2f}. At that price the cap would let "
        yield Check(
            "price", "warn", f"{detail}the bill reach up to ${spec.budget * listed / spec.hourly_usd:,.0f}.", remedy
        )
