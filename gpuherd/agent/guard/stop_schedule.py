"""The stop from outside: EventBridge Scheduler ends an instance whose guard or kernel no longer can.

The stop repeats every hour. On a stopped instance that does nothing, and it is already waiting for one that is
started from the console and never gets as far as its guard.

A spot node's stop names its Auto Scaling group, and so covers every replacement, also one that never boots.
"""

from __future__ import annotations

import json
import time
from typing import Callable, NamedTuple

from ..protocol.frames import Message
from ..protocol.store_records import ClusterSettings

Call = Callable[[str, Message], bool]
"""Makes the API call `Create`, `Update` or `Delete`. False if the schedule is missing or, for the first, exists."""


STOP_POLICY = "stop"
"""The scaling policy that sets a group's size to 0. With the right to run it, nothing can be rented."""


def emptying(group: str) -> Message:
    """The arguments of Auto Scaling's `ExecutePolicy` that end a group's node, and rent no other."""
    return {"AutoScalingGroupName": group, "PolicyName": STOP_POLICY, "HonorCooldown": False}


def _once(moment: float) -> Message:
    expression = time.strftime("at(%Y-%m-%dT%H:%M:%S)", time.gmtime(moment))
    return {"ScheduleExpression": expression, "ActionAfterCompletion": "DELETE"}


class _Order(NamedTuple):
    """A schedule's name, and the call that it makes."""

    name: str
    operation: str
    arguments: Message


def _deletion(instance: str) -> _Order:
    return _Order(f"delete-{instance}", "ec2:terminateInstances", {"InstanceIds": [instance]})


class Schedules:
    def __init__(self, call: Call, settings: ClusterSettings, instance: str, node: str = "") -> None:
        self.call, self.settings, self.instance, self.node = call, settings, instance, node
        self.group = settings.get("groups", {}).get(node, "")
        """The Auto Scaling group that rents this node, if it has one."""

    def stop_at(self, moment: float | None, *, only_if_absent: bool = False) -> None:
        when = {"ScheduleExpression": "rate(1 hour)", "StartDate": int(moment)} if moment else None
        if only_if_absent and when:
            self.call("Create", self._definition(self._stop(), when))
        else:
            self._set(self._stop(), when)

    def delete_at(self, moment: float | None) -> None:
        self._set(_deletion(self.instance), _once(moment) if moment else None)

    def move_deletion(self, machine: str, moment: float | None) -> bool:
        if moment is None:
            return self._delete(_deletion(machine))
        return self.call("Update", self._definition(_deletion(machine), _once(moment)))

    def _stop(self) -> _Order:
        if self.group:
            return _Order(f"stop-{self.node}", "autoscaling:executePolicy", emptying(self.group))
        verb = "terminate" if self.settings["spot"] else "stop"  # One-time spot cannot be stopped.
        return _Order(f"stop-{self.instance}", f"ec2:{verb}Instances", {"InstanceIds": [self.instance]})

    def _delete(self, order: _Order) -> bool:
        return self.call("Delete", {"Name": order.name, "GroupName": self.settings["schedule_group"]})

    def _set(self, order: _Order, when: Message | None) -> None:
        if when is None:
            self._delete(order)
        elif not any(self.call(action, self._definition(order, when)) for action in ("Update", "Create")):
            self.call("Update", self._definition(order, when))  # The owner's `up` made it in between.

    def _definition(self, order: _Order, when: Message) -> Message:
        role = self.settings["scheduler_role"]
        return {
            "Name": order.name,
            "GroupName": self.settings["schedule_group"],
            **when,
            "ScheduleExpressionTimezone": "UTC",
            "FlexibleTimeWindow": {"Mode": "OFF"},
            "State": "ENABLED",
            "Target": {
                "Arn": f"arn:{role.split(':')[1]}:scheduler:::aws-sdk:{order.operation}",
                "RoleArn": role,
                "Input": json.dumps(order.arguments),
                # By default it tries for a day, by when the instance may be in use again.
                "RetryPolicy": {"MaximumEventAgeInSeconds": 300, "MaximumRetryAttempts": 10},
            },
        }
