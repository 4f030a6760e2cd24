"""Run `pulumi up` with one zone, type and region after another until AWS has the machines."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuherd.agent.guard.ledgers import close_disks, close_ledgers, read_limits
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab, pulumi, set_config
from gpuherd.agent.protocol.errors import ConfigError, HerdError, PulumiError
from gpuherd.core.backends.aws.account import REMEDIES, Account, remedy_for
from gpuherd.core.backends.aws.bucket import bucket_arguments, expiry_rules, prepare_store, store_address
from gpuherd.core.backends.aws.instances import await_shutdowns, ended_nodes
from gpuherd.core.backends.aws.planning.plan import RentalPlan
from gpuherd.core.backends.aws.planning.preflight import SHORTAGE, Preflight, account_for
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.stack_state import ATTEMPT_VARIABLE, nodes_in, origin_of, rentals_in
from gpuherd.core.backends.interface import Progress, Resources, StackSettings, Updates
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.pulumi_state import SOLD_OUT, Locked, update_failed
from gpuherd.core.spec import ClusterSpec

_MEMORY_VERSION = 1
_SOLD_OUT = re.compile(r"Insufficient(Instance)?Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow|\bUnsupported\b")
_OVER_QUOTA = re.compile("VcpuLimitExceeded|MaxSpotInstanceCountExceeded")


def bring_up(stack: StackSettings, spec: ClusterSpec, updates: Updates, agree: Callable[[str], None]) -> None:
    """`agree` is told the price before the first try of each type, and raises to call it off."""
    before, progress = stack.resources(), stack.sink.say
    origin = origin_of(before)
    account = account_for(origin, spec.region, stack.aws_profile(), spec.fallback_regions)
    # What a failed first `pulumi up` left is no cluster yet, unless it got as far as a node.
    new = all(_is_ours(each["urn"]) for each in before) and (
        origin is None or not (nodes_in(before) or _store(account, origin.cluster).listing(store_keys.NODES))
    )
    home = spec.region or account.region
    regions = list(dict.fromkeys([account.region, *([home, *spec.fallback_regions] if new else ())]))
    shortages, code = [], SHORTAGE
    for region in regions:
        try:
            plan = _rent(stack, updates, account.in_region(region), spec, before, agree)
        except Locked:  # What has appeared in the stack meanwhile is another update's.
            raise
        except HerdError as error:
            # A fallback region can be unfit for any reason, such as not being enabled.
            passable = error.code in (SHORTAGE, SOLD_OUT) or (region != regions[0] and isinstance(error, ConfigError))
            going_on = passable and len(regions) > 1
            if new and (going_on or stack.resources() != before):
                _remove_all(stack, updates, account.in_region(region))
            if not going_on:
                raise
            if error.code == SOLD_OUT:
                code = SOLD_OUT
            shortages.append(f"{region}: {error.cause.splitlines()[0]}")
            progress(f"Passing over {shortages[-1]}")
            before = []
        else:
            if shortages:
                price = f"{plan.machine.name} x {spec.nodes} at ${plan.hourly_usd:.2f} an hour"
                progress(f"The cluster is in {region}, not {regions[0]}: {price}")
            return
    raise PulumiError(
        "\n".join(["No region could supply the nodes.", *shortages]),
        f"{_later(code)}See where you have quota: {fab('quota', regions=True)}",
        code,
    )


def _rent(
    stack: StackSettings,
    updates: Updates,
    account: Account,
    spec: ClusterSpec,
    before: Resources,
    agree: Callable[[str], None],
) -> RentalPlan:
    """In the account's region. Returns the plan that worked. `before` is the stack's state."""
    cluster = origin.cluster if (origin := origin_of(before)) else None
    older, tried, progress = _rental_ids(before), [], stack.sink.say
    code = SHORTAGE
    if cluster:
        await_shutdowns(account, cluster, progress)
    for plan in _plans(account, spec, cluster, progress, agree):
        known = _zone_that_worked(plan)
        for zone in sorted(plan.zones, key=lambda zone: zone != known):
            tried.append(f"{' or '.join(plan.instance_types)} in {plan.region if plan.roaming else zone}")
            progress(f"Trying {tried[-1]}")
            attempt = f"{plan.machine.name} {zone} {plan.region}"
            while not (failure := updates.up({ATTEMPT_VARIABLE: attempt})):
                # A refresh keeps a node that began to shut down in the meantime.
                ended = older & ended_nodes(account, cluster, "terminated").keys() if cluster else set()
                if not (cluster and ended and ended & _rental_ids(stack.resources())):
                    write_atomically(_memory(plan), json.dumps({"version": _MEMORY_VERSION, "zone": zone}))
                    return plan
                await_shutdowns(account, cluster, progress)
            _give_back(stack, updates, account, older)
            if _OVER_QUOTA.search(failure):
                if spec.fallback_types:
                    break
                raise _explained(failure, SHORTAGE)
            if not _SOLD_OUT.search(failure):
                raise _explained(failure)
            code = SOLD_OUT
    cause = f"AWS could not supply the nodes. Tried: {', '.join(tried)}."
    if held := nodes_in(stack.resources()):
        raise PulumiError(
            f"{cause} The stack still has {', '.join(held)}, which costs money and fixes the zone and type.",
            f"{_later(code)}To give it up and try the others: {fab('down')} && {fab('up')}",
            code,
        )
    more = f"{set_config('fallbackTypes', 'TYPE,TYPE')}. Or: {set_config('fallbackRegions', 'REGION,REGION')}"
    raise PulumiError(cause, f"{_later(code)}To allow more, run: {more}", code)


def _later(code: str) -> str:
    return f"To go on trying, run: {fab('up', wait='6h')}\n" if code == SOLD_OUT else ""


def _rental_ids(resources: Resources) -> set[str]:
    return {each.get("id", "") for each in rentals_in(resources)}


def _store(account: Account, cluster: str) -> Objects:
    return Objects(account, store_address(bucket_arguments(account)["Bucket"], cluster), account.identity.account_id)


def _remove_all(stack: StackSettings, updates: Updates, account: Account) -> None:
    """Of a cluster that never came up, only the region's bucket stays: others may be using it."""
    if resources := stack.resources():
        stack.sink.say("Removing what was made on the way")
        _destroy(updates, [])
    if origin := origin_of(resources):
        store = _store(account, origin.cluster)
        for key in store.listing(store_keys.NODES):
            store.delete(key)
        if expiry_rules(account):
            prepare_store(account, origin.cluster, None, {})


def _is_ours(urn: str) -> bool:
    return any(part in urn for part in ("::gpuherd:", "::pulumi:pulumi:Stack::", "::pulumi:providers:"))


def _plans(
    account: Account, spec: ClusterSpec, cluster: str | None, progress: Progress, agree: Callable[[str], None]
) -> Iterator[RentalPlan]:
    """One for each type that passes the preflight. Nodes that exist settle the type and the zone."""
    refusals = []
    types = [None, *(name for name in dict.fromkeys(spec.fallback_types) if name != spec.asked)]
    for name in types:
        preflight = Preflight(account, spec, cluster, name, waking=True)
        if preflight.plan is None:
            refusals.append(preflight.refusal())
            if len(types) > 1:
                progress(f"Passing over {name or spec.asked}: {refusals[-1].cause.splitlines()[0]}")
        else:
            notable = (check for check in preflight.checks if check.name in ("gpu", "price") or check.status == "warn")
            agree("\n".join(check.detail for check in notable))
            yield preflight.plan
        if preflight.kept:
            break
    if len(refusals) == types.index(name) + 1:
        raise refusals[0]


def _give_back(stack: StackSettings, updates: Updates, account: Account, older: set[str]) -> None:
    """Destroy the nodes of a failed try. Half a cluster costs money and would tie the next try to its zone."""
    resources = stack.resources()
    origin = origin_of(resources)
    if origin and (new := [each for each in rentals_in(resources) if each.get("id") not in older]):
        stack.sink.say("Giving back the nodes that did start")
        _destroy(updates, [each["urn"] for each in new])
        store = _store(account, origin.cluster)
        # Or the guards would count them as running for another half hour.
        ledgers = [store_keys.ledger(each.get("id", "")) for each in new]
        limits = read_limits(store)
        close_ledgers(store, limits, ledgers, "shutdown", "It was given back.")
        close_disks(store, limits, ledgers)


def _destroy(updates: Updates, urns: list[str]) -> None:
    if failure := updates.destroy(urns):
        raise PulumiError(
            f"Could not undo the failed attempt, and nodes may be running: {_explained(failure).cause}",
            f"Run: {pulumi('destroy')}",
        )


def _explained(failure: str, code: str = "") -> HerdError:
    remedy = remedy_for(failure) or next((text for text in REMEDIES.values() if text in failure), "")
    return update_failed(failure, remedy or f"Check the account with: {fab('doctor')}", code)


def _memory(plan: RentalPlan) -> Path:
    """The file that remembers which zone worked. Zone names are shuffled from one account to the next."""
    market = "spot" if plan.spec.spot else "on-demand"
    return home_folder("cache", "zones") / f"{plan.identity.account_id}-{plan.region}-{plan.machine.name}-{market}"


def _zone_that_worked(plan: RentalPlan) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_memory(plan).read_text())
        return str(record["zone"]) if record["version"] == _MEMORY_VERSION else None
    return None
