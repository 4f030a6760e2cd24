"""`fab up`: `pulumi up`, tried with one zone, type and region after another until AWS has the machines."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulumi import automation

from gpuherd.agent.guard.ledgers import close_disks, close_ledgers, read_limits
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab, pulumi, set_config
from gpuherd.agent.protocol.errors import ConfigError, HerdError, PulumiError
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import REMEDIES, Account, remedy_for
from gpuherd.core.backends.aws.bucket import bucket_arguments, expiry_rules, prepare_store, store_address
from gpuherd.core.backends.aws.instances import await_shutdowns, ended_nodes
from gpuherd.core.backends.aws.planning.plan import Plan
from gpuherd.core.backends.aws.planning.preflight import SHORTAGE, Preflight, account_for
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.stack_state import ATTEMPT_VARIABLE, INSTANCE, nodes_in, origin_of
from gpuherd.core.backends.interface import Progress
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import resources_in
from gpuherd.core.spec import ClusterSpec

from . import locks

_MEMORY_VERSION = 1
_SOLD_OUT = re.compile(r"Insufficient(Instance)?Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow|\bUnsupported\b")
_OVER_QUOTA = re.compile("VcpuLimitExceeded|MaxSpotInstanceCountExceeded")


def open_stack(folder: Path, name: str, environment: dict[str, str]) -> automation.Stack:
    """Open a stack for Pulumi's automation API, without leaving it selected in place of the stack that was."""
    os.environ["PATH"] += os.pathsep + os.path.dirname(find_program("pulumi"))
    workspace = automation.LocalWorkspace(str(folder), env_vars=environment | {"PATH": os.environ["PATH"]})
    selected = workspace.stack()
    stack = automation.Stack.select(name, workspace)
    if selected and selected.name != name:
        workspace.select_stack(selected.name)
    return stack


def bring_up(
    stack: automation.Stack,
    spec: ClusterSpec,
    profile: str | None,
    progress: Progress,
    agree: Callable[[str], None],
) -> None:
    """Bring a cluster up, in one zone and type after another.

    `agree` is told the price before the first try of each type, and raises to call it off.
    """
    if spec.backend != "aws":
        if failure := _up(stack, progress):
            raise _explained(failure)
        return
    before = _resources(stack)
    origin = origin_of(before)
    account = account_for(origin, spec.region, profile, spec.fallback_regions)
    # What a failed first `pulumi up` left is no cluster yet, unless it got as far as a node.
    new = all(_is_ours(each["urn"]) for each in before) and (
        origin is None or not (nodes_in(before) or _store(account, origin.cluster).listing(store_keys.NODES))
    )
    home = spec.region or account.region
    regions = list(dict.fromkeys([account.region, *([home, *spec.fallback_regions] if new else ())]))
    shortages = []
    for region in regions:
        try:
            plan = _rent(stack, account.in_region(region), spec, before, progress, agree)
        except locks.Locked:  # What has appeared in the stack meanwhile is another update's.
            raise
        except HerdError as error:
            # A fallback region can be unfit for any reason, such as not being enabled.
            passable = error.code == SHORTAGE or (region != regions[0] and isinstance(error, ConfigError))
            going_on = passable and len(regions) > 1
            if new and (going_on or _resources(stack) != before):
                _remove_all(stack, account.in_region(region), progress)
            if not going_on:
                raise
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
        f"Try again later, or see where you have quota: {fab('quota', regions=True)}",
        SHORTAGE,
    )


def _rent(
    stack: automation.Stack,
    account: Account,
    spec: ClusterSpec,
    before: list[dict[str, Any]],
    progress: Progress,
    agree: Callable[[str], None],
) -> Plan:
    """In the account's region. Returns the plan that worked. `before` is the stack's state."""
    cluster = origin.cluster if (origin := origin_of(before)) else None
    older, tried = _instance_ids(before), []
    if cluster:
        await_shutdowns(account, cluster, progress)
    for plan in _plans(account, spec, cluster, progress, agree):
        known = _zone_that_worked(plan)
        for zone in sorted(plan.zones, key=lambda zone: zone != known):
            tried.append(f"{plan.machine.name} in {zone}")
            progress(f"Trying {tried[-1]}")
            attempt = f"{plan.machine.name} {zone} {plan.region}"
            while not (failure := _up(stack, progress, attempt)):
                # A refresh keeps a node that began to shut down in the meantime.
                ended = older & ended_nodes(account, cluster, "terminated").keys() if cluster else set()
                if not (cluster and ended and ended & _instance_ids(_resources(stack))):
                    write_atomically(_memory(plan), json.dumps({"version": _MEMORY_VERSION, "zone": zone}))
                    return plan
                await_shutdowns(account, cluster, progress)
            _give_back(stack, account, older, progress)
            if _OVER_QUOTA.search(failure):
                if spec.fallback_types:
                    break
                raise _explained(failure, SHORTAGE)
            if not _SOLD_OUT.search(failure):
                raise _explained(failure)
    cause = f"AWS could not supply the nodes. Tried: {', '.join(tried)}."
    if held := nodes_in(_resources(stack)):
        raise PulumiError(
            f"{cause} The stack still has {', '.join(held)}, which costs money and fixes the zone and type.",
            f"Try again later. To give it up and try the others: {fab('down')} && {fab('up')}",
            SHORTAGE,
        )
    more = f"{set_config('fallbackTypes', 'TYPE,TYPE')}. Or: {set_config('fallbackRegions', 'REGION,REGION')}"
    raise PulumiError(cause, f"Try again later, or run: {more}", SHORTAGE)


def _resources(stack: automation.Stack) -> list[dict[str, Any]]:
    return resources_in(stack.export_stack().deployment)


def _instance_ids(resources: list[dict[str, Any]]) -> set[str]:
    return {each.get("id", "") for each in resources if each["type"] == INSTANCE}


def _store(account: Account, cluster: str) -> Objects:
    return Objects(account, store_address(bucket_arguments(account)["Bucket"], cluster), account.identity.account_id)


def _remove_all(stack: automation.Stack, account: Account, progress: Progress) -> None:
    """Of a cluster that never came up, only the region's bucket stays: others may be using it."""
    if resources := _resources(stack):
        progress("Removing what was made on the way")
        _destroy(stack, None)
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
) -> Iterator[Plan]:
    """One for each type that passes the preflight. Nodes that exist settle the type and the zone."""
    refusals = []
    types = [None, *(name for name in dict.fromkeys(spec.fallback_types) if name != spec.asked)]
    for name in types:
        preflight = Preflight(account, spec, cluster, name)
        if preflight.plan is None:
            refusals.append(preflight.refusal())
            if len(types) > 1:
                progress(f"Passing over {name or spec.asked}: {refusals[-1]}")
        else:
            notable = (check for check in preflight.checks if check.name in ("gpu", "price") or check.status == "warn")
            agree("\n".join(check.detail for check in notable))
            yield preflight.plan
        if preflight.kept:
            break
    if len(refusals) == types.index(name) + 1:
        raise refusals[0]


def _up(stack: automation.Stack, progress: Progress, attempt: str = "") -> str:
    """Pulumi's complaint, or nothing. It refreshes first, so that lost nodes are rented again."""
    stack.workspace.env_vars[ATTEMPT_VARIABLE] = attempt  # type: ignore[index]
    return _update(stack, lambda: stack.up(on_output=progress, refresh=True, color="never", suppress_outputs=True))


def _update(stack: automation.Stack, work: Callable[[], object]) -> str:
    def attempt() -> str:
        try:
            work()
        except automation.CommandError as error:
            return str(error)
        return ""

    return locks.update(Path(stack.workspace.work_dir), stack.name, attempt)


def _give_back(stack: automation.Stack, account: Account, older: set[str], progress: Progress) -> None:
    """Destroy the nodes of a failed try. Half a cluster costs money and would tie the next try to its zone."""
    if new := [each for each in _resources(stack) if each["type"] == INSTANCE and each.get("id") not in older]:
        progress("Giving back the nodes that did start")
        _destroy(stack, [each["urn"] for each in new])
        store = _store(account, new[0]["inputs"]["tags"][tags.CLUSTER])
        # Or the guards would count them as running for another half hour.
        ledgers = [store_keys.ledger(each.get("id", "")) for each in new]
        limits = read_limits(store)
        close_ledgers(store, limits, ledgers, "shutdown", "It was given back.")
        close_disks(store, limits, ledgers)


def _destroy(stack: automation.Stack, urns: list[str] | None) -> None:
    if failure := _update(stack, lambda: stack.destroy(target=urns, color="never")):
        raise PulumiError(
            f"Could not undo the failed attempt, and nodes may be running: {_explained(failure).cause}",
            f"Run: {pulumi('destroy')}",
        )


def _explained(failure: str, code: str = "") -> HerdError:
    errors = re.findall(r"^\s*(?:stderr: )?(?:error:|\*) (.+)", failure, re.MULTILINE)
    first = next((line for line in errors if not line.endswith("occurred:")), "see above")
    remedy = remedy_for(failure) or next((text for text in REMEDIES.values() if text in failure), "")
    return PulumiError(f"`pulumi up` failed: {first}", remedy or f"Check the account with: {fab('doctor')}", code)


def _memory(plan: Plan) -> Path:
    """The file that remembers which zone worked. Zone names are shuffled from one account to the next."""
    market = "spot" if plan.spec.spot else "on-demand"
    return home_folder("cache", "zones") / f"{plan.identity.account_id}-{plan.region}-{plan.machine.name}-{market}"


def _zone_that_worked(plan: Plan) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_memory(plan).read_text())
        return str(record["zone"]) if record["version"] == _MEMORY_VERSION else None
    return None
