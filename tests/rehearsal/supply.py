"""Whether the pretend EC2 has another instance for this account, and what a spot instance costs."""

from datetime import UTC, datetime
from fnmatch import fnmatch

from moto.ec2.models.instance_types import INSTANCE_TYPES

from gpuherd.core.aws_catalog import LIST_PRICES
from tests.rehearsal.world import WORLD

_QUOTAS = {"g": ("L-DB2E81BA", "L-3819A6DF"), "p": ("L-417A185B", "L-7212CCBC")}
_SPOT_SHARES = {"a": 0.5, "b": 0.45, "c": 0.4}


def grant_requests():
    """Raise the quotas whose requests have waited for long enough."""
    wait = WORLD.settings["grant_seconds"]
    for request in WORLD.settings["requests"]:
        if wait is not None and request["Status"] == "PENDING" and WORLD.since(request["Created"]) >= wait:
            request["Status"] = "APPROVED"
            WORLD.settings["quotas"][f"{request['Region']} {request['QuotaCode']}"] = request["DesiredValue"]


def quota(region, code):
    grant_requests()
    return WORLD.settings["quotas"].get(f"{region} {code}", WORLD.settings["quotas"].get(code, 384))


def vcpus(instance_type):
    return INSTANCE_TYPES[instance_type]["VCpuInfo"]["DefaultVCpus"]


def is_over_quota(backend, wanted, spot):
    """A spot request counts until its instance is terminated."""
    counted = ("pending", "running", "shutting-down") if spot else ("running",)
    others = [
        each.instance_type
        for each in backend.all_instances()
        if each.state in counted and (each.lifecycle == "spot") == spot and each.instance_type[0] == wanted[0]
    ]
    needed = sum(map(vcpus, [wanted, *others]))
    return wanted[0] in _QUOTAS and needed > quota(backend.region_name, _QUOTAS[wanted[0]][spot])


def take(place):
    """Take one instance from what is left of `TYPE ZONE`. False if it is sold out."""
    capacity = WORLD.settings["capacity"]
    for pattern, left in capacity.items():
        if fnmatch(place, pattern):
            if left == 0:
                return False
            capacity[pattern] -= 1
    return True


def spot_price_history(region, types, only_zone=None):
    """Newest first. Until a test arranges others, the prices are made up, and lowest in zone c."""
    history = []
    for name in (name for name in types if name in LIST_PRICES):
        for zone in [only_zone] if only_zone else [region + letter for letter in _SPOT_SHARES]:
            changes = [(WORLD.began - 86400, LIST_PRICES[name] * _SPOT_SHARES.get(zone[-1], 0.5))]
            changes += [(when, usd) for when, pattern, usd in WORLD.spot_prices if fnmatch(f"{name} {zone}", pattern)]
            history += [
                {
                    "InstanceType": name,
                    "AvailabilityZone": zone,
                    "SpotPrice": f"{usd:.4f}",
                    "Timestamp": datetime.fromtimestamp(when, UTC),
                }
                for when, usd in changes
            ]
    return sorted(history, key=lambda entry: entry["Timestamp"], reverse=True)
