"""Set the stop from outside before a node boots, in case it never gets as far as its guard."""

from functools import partial

from gpuherd.agent.guard.ledgers import open_ledgers, plan_deletion_anew, read_ledgers
from gpuherd.agent.guard.stop_schedule import Schedules
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import pulumi
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.store_records import ClusterSettings
from gpuherd.agent.store import objects
from gpuherd.core.backends.aws.account import Account, AwsError, ignoring, patiently
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.interface import Progress


def _call(account: Account, action: str, definition: Message) -> bool:
    with ignoring("ConflictException" if action == "Create" else "ResourceNotFoundException"):
        # Scheduler tries out the role, which may be too new for IAM to have told it of.
        patiently(lambda: account.call("scheduler", f"{action.lower()}_schedule", **definition), "ValidationException")
        return True
    return False


def lease(store: Objects, limits: Limits, nodes: list[str]) -> None:
    """Set the time at which these spot nodes' groups are emptied, unless a guard puts it off.

    A group with no lease would replace a node that never boots without end, so a failure here is not passed over.
    """
    settings = objects.read_record(store, store_keys.SETTINGS, ClusterSettings)
    if not settings.get("groups", {}).keys() >= set(nodes):
        raise AwsError("The cluster's settings are missing from the store.", f"Run: {pulumi('up', refresh=True)}")
    moment = open_ledgers(store, limits, {}, started=False)
    for node in nodes:
        Schedules(partial(_call, store.account), settings, "", node).stop_at(moment)


def arm(store: Objects, limits: Limits, instances: dict[str, str], warn: Progress, *, started: bool) -> None:
    """Set the stop schedules of instances.

    `instances` are by node. Unless they have just been `started`, they may have guards, whose word stands.
    """
    try:
        settings = objects.read_record(store, store_keys.SETTINGS, ClusterSettings)
        moment = open_ledgers(store, limits, instances, started)
        if not settings:
            raise AwsError("The cluster's settings are missing from the store.")
        for instance in instances.values():
            schedules = Schedules(partial(_call, store.account), settings, instance)
            if started:
                schedules.delete_at(None)
            else:  # New limits move the deletion of a node that is stopped.
                plan_deletion_anew(store, limits, store_keys.ledger(instance), read_ledgers(store), schedules)
            schedules.stop_at(moment if limits.leased else None, only_if_absent=not started)
    except AwsError as error:
        warn(f"Until a node's guard is up, no schedule would stop it if it hung. {error}")
