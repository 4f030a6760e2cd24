"""Tasks that ask AWS before there is a cluster: `quota`, `prices` and `up`."""

import re
import sys
from contextlib import suppress
from dataclasses import asdict, astuple
from typing import TYPE_CHECKING

from gpuherd.agent.protocol.advice import fab, set_config
from gpuherd.agent.protocol.errors import HerdError, UsageError
from gpuherd.core.units import parse_duration

from .connecting import open_nodes, stack_named
from .decorator import task
from .views import console

if TYPE_CHECKING:
    from gpuherd.core.backends.aws.account import Account
    from gpuherd.core.spec import ClusterSpec


def _settings(name: str, region: str = "") -> tuple["ClusterSpec", str | None, str | None]:
    """A stack's spec, AWS profile and cluster id. These tasks also work before there is a stack."""
    from gpuherd.core.spec import ClusterSpec

    from ..cluster.stack import NoCluster

    stack = stack_named(name)
    try:
        profile = stack.aws_profile()
    except HerdError as error:
        if name:
            raise
        console.say(f"{error.cause} Going by the default config.")
        return ClusterSpec.from_config({"region": region}), None, None
    spec, cluster, home = stack.spec(), None, None
    with suppress(NoCluster):
        inventory = stack.inventory()
        cluster, home = inventory.cluster, inventory.region
    return spec.model_copy(update={"region": region or home or spec.region}), profile, cluster


@task(
    request="Ask AWS for the vCPUs that the stack lacks.",
    regions="Show in which of the account's regions the stack has the quota to launch.",
)
def quota(stack: str = "", request: bool = False, json: bool = False, regions: bool = False) -> None:
    """Show the GPU quotas, what is in use and what the stack needs."""
    from gpuherd.core.backends.aws.account import Account
    from gpuherd.core.backends.aws.planning import quota as quotas

    if request and regions:
        raise UsageError("--request asks in the stack's region only.", f"Run: {set_config('region', 'REGION')}")
    spec, profile, cluster = _settings(stack)
    account = Account(spec.region, profile)
    if regions:
        _show_rooms(account, spec, cluster, json)
        return
    needs = quotas.needs_of(account, spec, cluster)
    standings = quotas.standings(account, needs, cluster)
    if request:
        for standing in standings:
            if standing.needed:
                console.say(quotas.request_increase(account, standing))
        standings = quotas.standings(account, needs, cluster)
    if json:
        console.print_json(
            [
                {
                    "quota": str(each.pool),
                    "code": each.pool.code,
                    "region": account.region,
                    "limit": each.limit,
                    "in_use": each.in_use,
                    "needed": each.needed,
                    "request": each.request and asdict(each.request),
                }
                for each in standings
            ]
        )
        return
    console.print_table(
        (f"vCPUs in {account.region}", "code", "limit", "used by others", "this stack needs", "last request"),
        [(each.pool, each.pool.code, each.limit, each.in_use, each.needed or "", each.request) for each in standings],
        drop=["code", "used by others"],
        fold=["last request"],
    )
    if not request and any(not each.enough and not (each.request and each.request.open) for each in standings):
        console.say(f"That is too few for this stack. Run: {fab('quota', request=True)}")


def _show_rooms(account: "Account", spec: "ClusterSpec", cluster: str | None, json: bool) -> None:
    from gpuherd.core.backends.aws.planning.regions import rooms

    found = rooms(account, spec, cluster)
    if json:
        console.print_json([asdict(room) for room in found])
        return
    console.print_table(
        ("region", "type", "quota", "vCPUs", "used by others", "this stack needs", "can launch"),
        [(*astuple(room)[:-2], room.problem or ("yes" if room.can_launch else "no")) for room in found],
        drop=["type", "quota", "used by others"],
        fold=["can launch"],
    )
    if usable := [room.region for room in found if room.can_launch and room.region != account.region]:
        console.say(f"To let `fab up` go there if need be: {set_config('fallbackRegions', ','.join(usable[:3]))}")
    elif not any(room.can_launch for room in found):
        console.say(f"No region has the quota for this stack. Run: {fab('quota', request=True)}")


def _number(flag: str, text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", digits := text.lower().removesuffix("gb").strip()):
        raise UsageError(
            f"--{flag} takes a number, not {text!r}.", f"For example: {fab('prices', gpus=4, gpu_memory=24)}"
        )
    return float(digits)


@task(
    gpus="At least this many GPUs in a node.",
    gpu_memory="At least this many GB in each GPU.",
    region="An AWS region (default: the stack's).",
    gpu="Only this GPU, like a100 or A100:8, and in all of the account's regions unless --region names one.",
)
def prices(
    stack: str = "", gpus: str = "1", gpu_memory: str = "0", region: str = "", json: bool = False, gpu: str = ""
) -> None:
    """List GPU instance types, cheapest first, with spot prices."""
    from gpuherd.core.aws_catalog import parse_gpu
    from gpuherd.core.backends.aws.account import Account, AwsError
    from gpuherd.core.backends.aws.planning import regions
    from gpuherd.core.backends.aws.prices import gpu_offers

    name, count = parse_gpu(gpu) if gpu else ("", 1)
    wanted = max(count, _number("gpus", gpus)), _number("gpu-memory", gpu_memory), name
    spec, profile, _ = _settings(stack, region)
    account = Account(spec.region, profile)
    found, where = None, account.region
    if gpu and not region:
        try:
            found, where = regions.offers(account, *wanted), "the account's regions"
        except AwsError as error:
            console.say(f"{error.cause} Showing {where} only.")
    if found is None:
        offers, source = gpu_offers(account, *wanted)
        found = [regions.RegionalOffer(where, offer, source) for offer in offers]
    rows = [
        {
            "type": (machine := each.offer.machine).name,
            "gpus": machine.gpus,
            "gpu": machine.gpu_name,
            "gpu_memory_gb": machine.gpu_memory_gb,
            "vcpus": machine.vcpus,
            "memory_gib": round(machine.memory_gib),
            "hourly_usd": each.offer.hourly_usd,
            "spot_usd": each.offer.spot_usd,
            "region": each.region,
            "source": each.source,
        }
        for each in found
    ]
    headings = ("type", "GPUs", "GPU", "GB each", "vCPUs", "GiB", "$/hour", "spot", *["region"] * bool(gpu))
    if json:
        console.print_json(rows)
    elif rows:
        cells = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows]
        console.print_table(headings, [row[: len(headings)] for row in cells], drop=["GiB", "vCPUs"])
        sources = " and ".join(sorted({each.source for each in found}))
        console.show(f"For {where}. On-demand prices are from {sources}; spot is for the cheapest zone.")
    else:
        print(f"No type in {where} has that much. Lower --gpus or --gpu-memory.")


@task(
    yes="Do not ask before renting.",
    wait="While AWS is sold out, go on trying for so long, like 6h. The `notify` hook hears how that ends.",
)
def up(stack: str = "", yes: bool = False, wait: str = "") -> None:
    """Bring the cluster up, trying other zones, the fallback types and the fallback regions when AWS is sold out."""
    from ..cluster.up import bring_up, bring_up_within
    from ..operations.power import start_waiting_jobs

    def agree(terms: str) -> None:
        console.say(terms)
        if not yes and sys.stdin.isatty():
            console.say("Go ahead? [y/N] ", end="")
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise UsageError("Called off.")

    try:
        seconds = parse_duration(wait) if wait else 0
    except ValueError:
        raise UsageError(f"--wait takes a time, not {wait!r}.", "Write a number with a unit, like 30m or 6h.") from None
    target = stack_named(stack)
    before = 0
    with suppress(HerdError):
        before = len(target.inventory().nodes)
    if seconds:
        bring_up_within(seconds, target, agree)
    else:
        bring_up(target, agree)
    nodes = len(target.inventory().nodes)
    if 0 < before < nodes and not target.inventory().store:  # Through a store, a new node finds the queue by itself.
        with open_nodes(stack) as cluster:
            start_waiting_jobs(cluster)
    console.show(f"{nodes} {'node is' if nodes == 1 else 'nodes are'} up. Next: {fab('deploy', 'gpu-check')}")
