"""Spot nodes: find the instance that stands behind each one now, and have their groups begin and cease to rent."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpuherd.agent.guard.ledgers import LOST, close_ledgers, open_ledgers, read_ledgers
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab, reconfigure
from gpuherd.agent.protocol.budget import worth_starting
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.core.backends.aws import groups, stop_schedule, tags
from gpuherd.core.backends.aws.account import Account, remedy_for
from gpuherd.core.backends.aws.groups import Group
from gpuherd.core.backends.aws.instances import await_shutdowns, describe_instances, is_spot
from gpuherd.core.backends.aws.inventory import AwsFacts
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.interface import LiveNode, Progress
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.units import format_duration

Instance = dict[str, Any]

_POLL_SECONDS = 3
_RETRY_SECONDS = 180
"""For which a group may go on failing. An account's first launches can fail until IAM knows of the group's role."""
_WAIT_SECONDS = 2100
"""Longer than a lease, which ends the search for a replacement."""
_ON = ("pending", "running")
_SOLD_OUT = re.compile("InsufficientInstanceCapacity|UnfulfillableCapacity|not have sufficient|no Spot capacity")


def _is_on(instance: Instance) -> bool:
    return instance["State"]["Name"] in _ON


class SpotNodes:
    """The nodes of an inventory, whose ids are the names of their groups."""

    def __init__(self, account: Account, inventory: Inventory) -> None:
        self.account, self.inventory, self.facts = account, inventory, AwsFacts.of(inventory)

    @property
    def _store(self) -> Objects:
        return Objects(self.account, str(self.inventory.store), self.facts.account_id)

    def _instances(self) -> list[Instance]:
        return describe_instances(self.account, {f"tag:{tags.CLUSTER}": self.inventory.cluster})

    def _groups(self) -> dict[str, Group]:
        """Those that exist, by the name of their node."""
        found = groups.named_groups(self.account, [node.id for node in self.inventory.nodes])
        return {node.name: found[node.id] for node in self.inventory.nodes if node.id in found}

    def live(self, instances: Collection[Instance]) -> list[LiveNode]:
        """Each node's state, given the cluster's instances."""
        found = self._groups()
        return [self._live(node, found.get(node.name), instances) for node in self.inventory.nodes]

    def _live(self, node: Node, group: Group | None, instances: Collection[Instance]) -> LiveNode:
        own = [each for each in instances if is_spot(each) and tags.tags_of(each).get(tags.NODE) == node.name]
        last = max(own, key=lambda each: (_is_on(each), each["LaunchTime"]), default=None)
        if last and _is_on(last):
            id_, private = last["InstanceId"], last.get("PrivateIpAddress", "")
            host = self.facts.host(id_, last.get("PublicIpAddress"), private)
            present = replace(node, id=id_, host=host, private_address=private)
            if group is None or group.size == 0:
                return LiveNode(present, "stopping")
            return LiveNode(present, "pending" if id_ in group.leaving else last["State"]["Name"])
        absent = replace(node, id=last["InstanceId"] if last else node.id, host="", private_address="")
        if group is None:
            return LiveNode(absent, "gone", "its Auto Scaling group was deleted")
        if group.size == 0:
            return LiveNode(absent, "stopped", "nothing is rented for it", diskless=True)
        return LiveNode(absent, "pending", "AWS is looking for a spot instance", diskless=True)

    def rent(self, progress: Progress) -> list[LiveNode]:
        """Have every node run. If AWS cannot supply one, the groups that were empty are emptied again."""
        found = self._groups()
        if gone := [node.name for node in self.inventory.nodes if node.name not in found]:
            raise NodeError(
                f"Cannot start {', '.join(gone)}, whose Auto Scaling group was deleted.", f"Rent anew with: {fab('up')}"
            )
        empty = {name: group for name, group in found.items() if group.size == 0}
        if not empty:
            return self._await_running({}, set(), progress)
        self._await_off(empty, progress)
        await_shutdowns(self.account, self.inventory.cluster, progress)
        self._close_ledgers(empty, "lost", LOST)
        if not worth_starting(self.inventory.guarded, list(read_ledgers(self._store, strict=False).values())):
            raise NodeError(
                "No node was rented, since the rest of the budget would not pay for a start and a stop.",
                f"Raise it with: {reconfigure('budget', 'DOLLARS')}",
                "budget",
            )
        past = {each["InstanceId"] for each in self._instances() if not _is_on(each)}
        past.update(id_ for group in empty.values() for id_ in groups.failed_launches(self.account, group.name))
        stop_schedule.lease(self._store, self.inventory.guarded, list(empty))
        try:
            for group in empty.values():
                groups.set_size(self.account, group.name, 1)
            return self._await_running(empty, past, progress)
        except HerdError:
            with suppress(HerdError):  # The lease ends it otherwise.
                self._empty(empty, "It was given back.", progress)
            raise

    def _await_running(self, raised: dict[str, Group], past: set[str], progress: Progress) -> list[LiveNode]:
        """`raised` are the groups that were just given size 1. `past` has the ids of earlier instances and failures."""
        began, said, counted = time.monotonic(), "", set(past)
        failing_since: float | None = None
        while True:
            nodes = self.live([each for each in self._instances() if each["InstanceId"] not in past])
            new = {each.node.name: each.node.id for each in nodes if each.has_disk and each.node.id not in counted}
            if new := {name: id_ for name, id_ in new.items() if name in raised}:
                open_ledgers(self._store, self.inventory.guarded, new, started=False)
                counted.update(new.values())
            if not (waiting := [each for each in nodes if each.state != "running"]):
                return nodes
            waited = time.monotonic() - began
            for each in waiting:
                name = each.node.name
                # A reading from before the change of size can come for some seconds.
                if each.state != "pending" and (name not in raised or waited > _RETRY_SECONDS):
                    raise NodeError(
                        f"{name} is {each.state}: {each.reason or 'it is ending'}.", f"See: {fab('status')}"
                    )
                if name in raised and not each.has_disk and (failures := self._new_failures(raised[name], past)):
                    failing_since = failing_since or time.monotonic()
                    overdue = time.monotonic() - failing_since > _RETRY_SECONDS
                    if overdue or _is_final(failures, raised[name]):
                        raise _refusal(name, failures[0])
            words = ", ".join(f"{each.node.name}: {each.reason or each.state}" for each in waiting)
            if waited > _WAIT_SECONDS:
                raise NodeError(f"After {format_duration(waited)}, {words}.", "Look at it in the EC2 console.")
            if words != said:
                progress(f"Waiting for {words}")
                said = words
            time.sleep(_POLL_SECONDS)

    def _new_failures(self, group: Group, past: set[str]) -> list[str]:
        return [why for id_, why in groups.failed_launches(self.account, group.name).items() if id_ not in past]

    def release(self, reason: str, progress: Progress) -> None:
        """End the nodes' instances, with their disks. No others are rented in their place."""
        self._empty(self._groups(), reason, progress)

    def _empty(self, chosen: dict[str, Group], reason: str, progress: Progress) -> None:
        for group in chosen.values():
            groups.set_size(self.account, group.name, 0)
        self._await_off(chosen, progress)
        with suppress(HerdError):  # A store that is gone must not hold up a destroy.
            self._close_ledgers(chosen, "shutdown", reason)

    def _await_off(self, names: Collection[str], progress: Progress) -> None:
        """Wait until these nodes, whose groups have size 0, have no instance that is charged for."""
        deadline, said = time.monotonic() + _WAIT_SECONDS, False
        while True:
            on = [each.node.name for each in self.live(self._instances()) if each.has_disk and each.node.name in names]
            if not on:
                return
            if time.monotonic() > deadline:
                raise NodeError(f"AWS has not ended {', '.join(on)}.", "Look at it in the EC2 console.")
            if not said:
                progress(f"Waiting for AWS to end {', '.join(on)}")
                said = True
            time.sleep(_POLL_SECONDS)

    def _close_ledgers(self, names: Collection[str], cause: str, reason: str) -> None:
        """Or these nodes would count for another half hour, as if a replacement might be booting."""
        store = self._store
        on = {store_keys.ledger(each["InstanceId"]) for each in self._instances() if _is_on(each)}
        entries = read_ledgers(store, strict=False)
        off = [key for key, (ledger, _) in entries.items() if ledger.is_open and ledger.node in names and key not in on]
        close_ledgers(store, self.inventory.guarded, off, cause, reason)


def _is_final(failures: list[str], group: Group) -> bool:
    """Whether more tries are of no use. A group tries its zones one after another."""
    if _SOLD_OUT.search(failures[0]):
        return len(failures) >= len(group.zones)
    return bool(remedy_for(failures[0]))


def _refusal(node: str, why: str) -> NodeError:
    if _SOLD_OUT.search(why):
        return NodeError(
            f"AWS has no spot instance for {node} (InsufficientInstanceCapacity). It says: {why}",
            f"To try every zone and fallback type: {fab('up')}",
        )
    return NodeError(
        f"AWS could not rent {node}. It says: {why}", remedy_for(why) or f"Check the account with: {fab('doctor')}"
    )
