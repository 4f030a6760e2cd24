"""`fab up`: `pulumi up`, tried in one zone and with one type after another until AWS has the machines."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pulumi import automation

from gpuherd.agent.guard.ledgers import close_ledgers, read_limits
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import REMEDIES, Account
from gpuherd.core.backends.aws.bucket import bucket_arguments, store_address
from gpuherd.core.backends.aws.planning.plan import Plan
from gpuherd.core.backends.aws.planning.preflight import Preflight, account_for
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.stack_state import ATTEMPT_VARIABLE, INSTANCE, nodes_in, origin_of
from gpuherd.core.backends.interface import Progress
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import resources_in
from gpuherd.core.spec import ClusterSpec

_MEMORY_VERSION = 1
_SOLD_OUT = re.compile(r"InsufficientInstanceCapacity|InsufficientCapacity|SpotMaxPriceTooLow|\bUnsupported\b")
_OVER_QUOTA = re.compile("VcpuLimitExceeded|MaxSpotInstanceCountExceeded")


def open_stack(folder: Path, name: str, environment: dict[str, str]) -> automation.Stack:
    """Without leaving it selected in place of the stack that was."""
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
    """`agree` is told the price before the first try of each type, and raises to call it off."""
    if spec.backend != "aws":
        if failure := _up(stack, progress):
            raise _explained(failure)
        return
    before = resources_in(stack.export_stack().deployment)
    origin = origin_of(before)
    account = account_for(origin, spec.region, profile)
    tried: list[str] = []
    try:
        for plan in _plans(account, spec, origin.cluster if origin else None, progress, agree):
            known = _zone_that_worked(plan)
            for zone in sorted(plan.zones, key=lambda zone: zone != known):
                tried.append(f"{plan.machine.name} in {zone}")
                progress(f"Trying {tried[-1]}")
                if not (failure := _up(stack, progress, f"{plan.machine.name} {zone}")):
                    record = {"version": _MEMORY_VERSION, "zone": zone}
                    write_atomically(_memory(plan), json.dumps(record))
                    return
                _give_back(stack, account, {each["id"] for each in before if each["type"] == INSTANCE}, progress)
                if _OVER_QUOTA.search(failure) and spec.fallback_types:
                    break
                if not _SOLD_OUT.search(failure):
                    raise _explained(failure)
        cause = f"AWS could not supply the nodes. Tried: {', '.join(tried)}."
        if held := nodes_in(before):
            raise PulumiError(
                f"{cause} The stack still has {', '.join(held)}, which costs money and fixes the zone and type.",
                "Try again later. To give it up and try the others: fab down && fab up",
            )
        raise PulumiError(
            cause, "Try again later, in another region, or with: pulumi config set fallbackTypes TYPE,TYPE"
        )
    except HerdError:
        if tried and origin is None and all(_is_ours(each["urn"]) for each in before):
            progress("Removing what was made on the way")
            _destroy(stack, None)
        raise


def _is_ours(urn: str) -> bool:
    return any(part in urn for part in ("::gpuherd:", "::pulumi:pulumi:Stack::", "::pulumi:providers:"))


def _plans(
    account: Account, spec: ClusterSpec, cluster: str | None, progress: Progress, agree: Callable[[str], None]
) -> Iterator[Plan]:
    """One for each type that passes the preflight. Nodes that exist settle the type and the zone."""
    refusals = []
    types = [None, *(name for name in dict.fromkeys(spec.fallback_types) if name != spec.instance_type)]
    for name in types:
        preflight = Preflight(account, spec, cluster, name)
        if preflight.plan is None:
            refusals.append(preflight.refusal())
            if len(types) > 1:
                progress(f"Passing over {name or spec.instance_type}: {refusals[-1]}")
        else:
            notable = (check for check in preflight.checks if check.name == "price" or check.status == "warn")
            agree("\n".join(check.detail for check in notable))
            yield preflight.plan
        if preflight.kept:
            break
    if len(refusals) == types.index(name) + 1:
        raise refusals[0]


def _up(stack: automation.Stack, progress: Progress, attempt: str = "") -> str:
    """Pulumi's complaint, or nothing. It refreshes first, so that lost nodes are rented again."""
    stack.workspace.env_vars[ATTEMPT_VARIABLE] = attempt  # type: ignore[index]
    try:
        stack.up(on_output=progress, refresh=True, color="never", suppress_outputs=True)
    except automation.CommandError as error:
        return str(error)
    return ""


def _give_back(stack: automation.Stack, account: Account, older: set[str], progress: Progress) -> None:
    """Half a cluster costs money and would tie the next try to its zone."""
    now = resources_in(stack.export_stack().deployment)
    if new := [each for each in now if each["type"] == INSTANCE and each.get("id") not in older]:
        progress("Giving back the nodes that did start")
        _destroy(stack, [each["urn"] for each in new])
        address = store_address(bucket_arguments(account)["Bucket"], new[0]["inputs"]["tags"][tags.CLUSTER])
        store = Objects(account, address, account.identity.account_id)
        # Or the guards would count them as running for another half hour.
        ledgers = [store_keys.ledger(each.get("id", "")) for each in new]
        close_ledgers(store, read_limits(store), ledgers, "shutdown", "It was given back.")


def _destroy(stack: automation.Stack, urns: list[str] | None) -> None:
    try:
        stack.destroy(target=urns, color="never")
    except automation.CommandError as error:
        raise PulumiError(
            f"Could not undo the failed attempt, and nodes may be running: {_explained(str(error)).cause}",
            "Run: pulumi destroy",
        ) from None


def _explained(failure: str) -> HerdError:
    errors = re.findall(r"^\s*(?:stderr: )?(?:error:|\*) (.+)", failure, re.MULTILINE)
    first = next((line for line in errors if not line.endswith("occurred:")), "see above")
    remedies = (text for code, text in REMEDIES.items() if re.search(rf"\b{code}[:)]", failure) or text in failure)
    return PulumiError(f"pulumi up failed: {first}", next(remedies, "Check the account with: fab doctor"))


def _memory(plan: Plan) -> Path:
    """Zone names are shuffled from one account to the next."""
    market = "spot" if plan.spec.spot else "on-demand"
    return home_folder("cache", "zones") / f"{plan.identity.account_id}-{plan.region}-{plan.machine.name}-{market}"


def _zone_that_worked(plan: Plan) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_memory(plan).read_text())
        return str(record["zone"]) if record["version"] == _MEMORY_VERSION else None
    return None
