"""Time in the pretend EC2: shutdowns linger, ended things are forgotten, schedules fire. Importing it changes moto."""

import json
import time
from datetime import UTC, datetime

from moto.core.responses import ActionResult
from moto.ec2 import ec2_backends
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models.instances import Instance, InstanceState, StateReason
from moto.ec2.responses import EC2Response
from moto.scheduler.models import scheduler_backends

from tests.rehearsal import auto_scaling
from tests.rehearsal.ec2_gaps import wrap
from tests.rehearsal.world import WORLD

INSTANCE_SECONDS, SPOT_REQUEST_SECONDS = 3600, 4 * 3600
_remove = Instance.terminate
_ending = []
"""Instances from the start of their shutdown until EC2 forgets them."""


def reset():
    _ending.clear()
    auto_scaling.reset()


def _spot_requests(backend):
    return vars(backend).setdefault("rehearsed_spot_requests", {})


@wrap(Instance)
def terminate(_, self):
    previous = InstanceState(self.state, self.state_code)
    if self not in _ending:
        self.ended, self.lingers = time.time(), WORLD.settings["shutdown_seconds"]
        self._state = InstanceState("shutting-down", 32)
        self.state_reason = StateReason("Client.UserInitiatedShutdown: User initiated", "Client.UserInitiatedShutdown")
        _ending.append(self)
        _finish_shutdowns()
    return previous


@wrap(Instance)
def stop(old, self):
    return _unless_ended(old, self)


@wrap(Instance)
def start(old, self):
    previous = _unless_ended(old, self)
    if reason := WORLD.settings["launch_failure"]:
        self.stop()
        self.state_reason = StateReason(reason, reason.partition(":")[0])
    return previous


def _unless_ended(change, instance):
    if instance in _ending:
        raise EC2ClientError("IncorrectInstanceState", f"The instance '{instance.id}' is {instance.state}.")
    return change(instance)


def _seconds_dead(instance):
    return WORLD.since(instance.ended) - instance.lingers if hasattr(instance, "ended") else -1


def catch_up():
    _finish_shutdowns()
    auto_scaling.catch_up()


def _finish_shutdowns():
    for instance in list(_ending):
        backend = instance.ec2_backend
        if instance.state == "shutting-down" and _seconds_dead(instance) >= 0:
            reason = instance.state_reason
            _remove(instance)
            instance.state_reason = reason
        if _seconds_dead(instance) > INSTANCE_SECONDS:
            _ending.remove(instance)
            backend.tags.pop(instance.id, None)
            for key, reservation in list(backend.reservations.items()):
                reservation.instances = [each for each in reservation.instances if each is not instance]
                if not reservation.instances:
                    del backend.reservations[key]


def look():
    """A client that waits for a shutdown or a launch makes the time pass."""
    if auto_scaling.is_busy() or any(instance.state == "shutting-down" for instance in _ending):
        WORLD.jump(WORLD.settings["look_seconds"])


def reclaim(backend, instance_id):
    instance = backend.get_instance(instance_id)
    instance.terminate()
    instance.state_reason = StateReason("Server.SpotInstanceTermination: Spot", "Server.SpotInstanceTermination")
    instance.reclaimed = True


def power_off(backend, instance_id):
    """The instance shuts itself down."""
    instance = backend.get_instance(instance_id)
    if instance.lifecycle == "spot":
        instance.terminate()
    else:
        instance.stop()
    instance.state_reason = StateReason("Client.InstanceInitiatedShutdown: Off", "Client.InstanceInitiatedShutdown")


def _due(schedule):
    moment = schedule.start_date
    if schedule.schedule_expression.startswith("at("):
        moment = datetime.fromisoformat(schedule.schedule_expression[3:-1]).replace(tzinfo=UTC).timestamp()
    return WORLD.since(schedule.last_modified_date) >= moment - schedule.last_modified_date


def advance(seconds, account, may):
    """Move the clock, and fire the schedules that are due. `may` judges a role's action on a resource."""
    while seconds > 0:
        WORLD.jump(step := min(seconds, 600))
        seconds -= step
        catch_up()
        for region, scheduler in scheduler_backends[account].items():
            for group in scheduler.schedule_groups.values():
                for schedule in filter(_due, group.schedules.values()):
                    _fire(schedule.target, ec2_backends[account][region], may)
        catch_up()


def _fire(target, backend, may):
    service, operation = target["Arn"].split(":")[-2:]
    action, given = f"{service}:{operation[0].upper()}{operation[1:]}", json.loads(target["Input"])
    if service == "autoscaling":
        group = auto_scaling.find(backend.account_id, backend.region_name, given["AutoScalingGroupName"])
        if group and may(target["RoleArn"], action, group.arn, {}):
            if operation == "executePolicy":
                group.execute(given["PolicyName"])
            else:
                group.resize(given["DesiredCapacity"])
        return
    (wanted,) = given["InstanceIds"]
    arn = f"arn:aws:ec2:{backend.region_name}:{backend.account_id}:instance/{wanted}"
    instance = backend.get_instance_by_id(wanted)
    if instance and instance not in _ending and may(target["RoleArn"], action, arn, backend.tags[wanted]):
        getattr(instance, operation.removesuffix("Instances"))()


@wrap(EC2Response)
def run_instances(old, self):
    result = old(self)
    for instance in result.result.instances:
        if instance.lifecycle == "spot":
            _spot_requests(self.ec2_backend)[instance.spot_instance_request_id] = instance
    return result


def _asked_requests(response):
    kept = _spot_requests(response.ec2_backend).items()
    known = {key: instance for key, instance in kept if _seconds_dead(instance) < SPOT_REQUEST_SECONDS}
    asked = response._get_param("SpotInstanceRequestIds", list(known))
    for key in set(asked) - known.keys():
        raise EC2ClientError(
            "InvalidSpotInstanceRequestID.NotFound", f"The spot instance request '{key}' does not exist"
        )
    return {key: known[key] for key in asked}


@wrap(EC2Response)
def describe_spot_instance_requests(_, self):
    requests = [
        {
            "SpotInstanceRequestId": key,
            "InstanceId": instance.id,
            "State": "closed" if instance.state == "terminated" else "active",
            "Status": {"Code": "fulfilled"},
            "Type": instance.market.get("SpotInstanceType", "one-time"),
            "InstanceInterruptionBehavior": instance.market.get("InstanceInterruptionBehavior", "terminate"),
        }
        for key, instance in _asked_requests(self).items()
    ]
    return ActionResult({"SpotInstanceRequests": requests})


@wrap(EC2Response)
def cancel_spot_instance_requests(_, self):
    cancelled = [{"SpotInstanceRequestId": key, "State": "cancelled"} for key in _asked_requests(self)]
    return ActionResult({"CancelledSpotInstanceRequests": cancelled})


def _refuse_while_used(used, what):
    if used:
        raise EC2ClientError("DependencyViolation", f"The {what} has dependencies and cannot be deleted.")


def _present(response):
    return [each for each in response.ec2_backend.all_instances() if each.state != "terminated"]


@wrap(EC2Response)
def delete_subnet(old, self):
    subnet = self._get_param("SubnetId")
    endpoints = [each for each in self.ec2_backend.vpc_end_points.values() if each.state != "deleted"]
    used = {each.subnet_id for each in _present(self)} | {one for each in endpoints for one in each.subnet_ids or ()}
    _refuse_while_used(subnet in used, f"subnet '{subnet}'")
    return old(self)


@wrap(EC2Response)
def delete_security_group(old, self):
    group = self._get_param("GroupId")
    _refuse_while_used(any(one.id == group for each in _present(self) for one in each.security_groups), group)
    return old(self)
