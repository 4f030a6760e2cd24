"""What nodes cost: from AWS's price list where it answers, else from the built-in table."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuherd.core import aws_catalog
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws.account import Account, AwsError
from gpuherd.core.backends.aws.instances import describe_types
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.units import HOURS_A_MONTH

LIVE = "AWS's price list"
TABLE = f"the built-in table (us-east-1, {aws_catalog.PRICES_DATE})"
GP3_USD_PER_GB_MONTH = 0.08
ADDRESS_USD_PER_HOUR = 0.005

_CACHE_VERSION = 1
_CACHE_SECONDS = 86400


def regional_margin(region: str) -> float:
    """The factor on built-in prices in a region.

    Built-in prices are the cheapest regions'. Elsewhere they are raised, so that a budget holds.
    """
    return 1.0 if region in ("us-east-1", "us-east-2", "us-west-2") else 1.75


@dataclass(frozen=True)
class NodePrice:
    """Dollars an hour for one node."""

    instance: float
    disk: float
    address: float

    @classmethod
    def of(cls, instance: float, disk_gb: int, public: bool, region: str) -> "NodePrice":
        disk = disk_gb * GP3_USD_PER_GB_MONTH * regional_margin(region) / HOURS_A_MONTH
        return cls(instance, disk, ADDRESS_USD_PER_HOUR if public else 0.0)

    @property
    def running(self) -> float:
        return self.instance + self.disk + self.address


def list_price(account: Account, instance_type: str) -> tuple[float, str] | None:
    """Dollars an hour on demand, and where that comes from."""
    with suppress(AwsError):
        if price := _list_prices(account, "instanceType", instance_type).get(instance_type):
            return price, LIVE
    if instance_type not in aws_catalog.LIST_PRICES:
        return None
    margin = regional_margin(account.region)
    source = TABLE if margin == 1 else f"{TABLE}, times {margin} to be safe in {account.region}"
    return aws_catalog.LIST_PRICES[instance_type] * margin, source


def _list_prices(account: Account, field: str, value: str) -> dict[str, float]:
    if account.partition != "aws":  # The price list is in that partition, and takes no other's credentials.
        return {}
    cache = home_folder("cache", "prices") / f"{account.region}-{value}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(cache.read_text())
        if kept["version"] == _CACHE_VERSION and 0 <= time.time() - kept["time"] < _CACHE_SECONDS:
            return dict(kept["prices"])
    terms = {
        field: value,
        "regionCode": account.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    matches = [{"Type": "TERM_MATCH", "Field": name, "Value": wanted} for name, wanted in terms.items()]
    # The Pricing API lives in a few regions only, and answers for all.
    entries = account.pages(
        "pricing", "get_products", "PriceList", "us-east-1", ServiceCode="AmazonEC2", Filters=matches
    )
    prices = {
        entry["product"]["attributes"]["instanceType"]: dollars
        for entry in map(json.loads, entries)
        for term in entry["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
        if (dollars := float(dimension["pricePerUnit"].get("USD", 0))) > 0
    }
    if prices:
        write_atomically(cache, json.dumps({"version": _CACHE_VERSION, "time": time.time(), "prices": prices}))
    return prices


def spot_prices(account: Account, types: Iterable[str]) -> dict[str, dict[str, float]]:
    """Type -> zone -> the price in force. Empty where AWS does not say: nothing depends on it."""
    prices: dict[str, dict[str, float]] = {}
    with suppress(AwsError):
        history = account.pages(
            "ec2",
            "describe_spot_price_history",
            "SpotPriceHistory",
            InstanceTypes=list(types),
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(UTC),
        )
        for entry in sorted(history, key=lambda entry: entry["Timestamp"]):
            prices.setdefault(entry["InstanceType"], {})[entry["AvailabilityZone"]] = float(entry["SpotPrice"])
    return prices


@dataclass(frozen=True)
class Offer:
    machine: InstanceType
    hourly_usd: float | None
    spot_usd: float | None
    """In the cheapest zone."""


def gpu_offers(
    account: Account,
    gpus: float = 1,
    gpu_memory_gb: float = 0,
    gpu: str = "",
    described: dict[str, InstanceType] | None = None,
) -> tuple[list[Offer], str]:
    """Types that our images can drive, with at least so many GPUs of that size and name, cheapest first.

    Also returns the source of the prices. `described` are the region's types, if they have been asked for already.
    """
    machines, prices, source = aws_catalog.TYPES, aws_catalog.LIST_PRICES, TABLE
    with suppress(AwsError):
        machines = describe_types(account, "g*", "p*") if described is None else described
        if live := _list_prices(account, "instanceFamily", "GPU instance"):
            prices, source = live, LIVE
    fitting = {
        name: machine
        for name, machine in machines.items()
        if machine.gpus >= max(gpus, 1)
        and machine.gpu_memory_gb >= gpu_memory_gb
        and aws_catalog.family(name) not in aws_catalog.RETIRED | aws_catalog.FRACTIONAL
        and gpu in ("", machine.gpu_name)
    }
    answered = machines is not aws_catalog.TYPES
    if not answered and account.region not in account.known_regions():
        raise account.unknown_region()
    spot = spot_prices(account, fitting) if fitting and answered else {}
    offers = [
        Offer(machine, prices.get(name), min(spot.get(name, {}).values(), default=None))
        for name, machine in fitting.items()
    ]
    offers.sort(key=lambda offer: (offer.hourly_usd or float("inf"), offer.machine.vcpus, offer.machine.name))
    return offers, source
