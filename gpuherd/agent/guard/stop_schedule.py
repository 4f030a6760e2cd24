"""The stop from outside: EventBridge Scheduler ends an instance whose guard or kernel no longer can.

The stop repeats every hour. On a stopped instance that does nothing, and it is already waiting for one that is
started from the console and never gets as far as its guard.
"""

from __future__ import annotations

import json
import time
from typing import Callable

from ..protocol.frames import Message
from ..protocol.store_records import ClusterSettings

Call = Callable[[str, Message], bool]
"""Makes the API call `Create`, `Update` or `Delete`. False if the schedule is missing or, for the first, exists."""


def _once(moment: float) -> Message:
    expression = time.strftime("at(%Y-%m-%dT%H:%M:%S)", time.gmtime(moment))
    return {"ScheduleExpression": expression, "ActionAfterCompletion": "DELETE"}


class Schedules:
    def __init__(self, call: Call, settings: ClusterSettings, instance: str) -> None:
        self.call, self.settings, self.instance = call, settings, instance

    def stop_at(self, moment: float | None, *, only_if_absent: bool = False) -> None:
        verb = "terminate" if self.settings["spot"] else "stop"  # One-time spot cannot be stopped.
        when = {"ScheduleExpression": "rate(1 hour)", "StartDate": int(moment)} if moment else None
        if only_if_absent and when:
            self.call("Create", self._definition("stop", verb, when))
        else:
            self._set("stop", verb, when)

    def delete_at(self, moment: float | None) -> None:
        self._set("delete", "terminate", _once(moment) if moment else None)

    def move_deletion(self, machine: str, moment: float | None) -> bool:
        if moment is None:
            return self.call("Delete", {"Name": f"delete-{machine}", "GroupName": self.settings["schedule_group"]})
        theirs = Schedules(self.call, self.settings, machine)
        return self.call("Update", theirs._definition("delete", "terminate", _once(moment)))

    def _set(self, purpose: str, verb: str, when: Message | None) -> None:
        if when is None:
            self.call("Delete", {"Name": f"{purpose}-{self.instance}", "GroupName": self.settings["schedule_group"]})
        elif not any(self.call(action, self._definition(purpose, verb, when)) for action in ("Update", "Create")):
            self.call("Update", self._definition(purpose, verb, when))  # The owner's `up` made it in between.

    def _definition(self, purpose: str, verb: str, when: Message) -> Message:
        role = self.settings["scheduler_role"]
        return {
            "Name": f"{purpose}-{self.instance}",
            "GroupName": self.settings["schedule_group"],
            **when,
            "ScheduleExpressionTimezone": "UTC",
            "FlexibleTimeWindow": {"Mode": "OFF"},
            "State": "ENABLED",
            "Target": {
                "Arn": f"arn:{role.split(':')[1]}:scheduler:::aws-sdk:ec2:{verb}Instances",
                "RoleArn": role,
                "Input": json.dumps({"InstanceIds": [self.instance]}),
                # By default it tries for a day, by when the instance may be in use again.
                "RetryPolicy": {"MaximumEventAgeInSeconds": 300, "MaximumRetryAttempts": 10},
            },
        }
