"""Auto Scaling groups of spot instances, as strict as AWS's. Importing this replaces moto's own.

moto's take a size above the maximum, rent on demand whatever the policy says, and know no delay or shortage.
"""

import copy
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from moto.autoscaling.exceptions import AutoscalingClientError
from moto.autoscaling.responses import AutoScalingResponse
from moto.core.responses import ActionResult, EmptyResult
from moto.ec2 import ec2_backends
from moto.ec2.models.instance_types import INSTANCE_TYPE_OFFERINGS
from moto.ec2.models.instances import InstanceState

from tests.rehearsal import supply
from tests.rehearsal.ec2_gaps import wrap
from tests.rehearsal.world import WORLD

_RETRY_SECONDS = 60
_GROUPS = {}
"""By account, region and name."""


@dataclass
class Group:
    backend: object
    settings: dict
    """As `DescribeAutoScalingGroups` gives them."""
    tags: dict = field(default_factory=dict)
    policies: dict = field(default_factory=dict)
    activities: list = field(default_factory=list)
    launched: list = field(default_factory=list)
    failed: float | None = None
    """When its last try failed."""
    deleting: bool = False

    @property
    def name(self):
        return self.settings["AutoScalingGroupName"]

    @property
    def arn(self):
        return self.settings["AutoScalingGroupARN"]

    @property
    def subnets(self):
        return [self.backend.get_subnet(each) for each in self.settings["VPCZoneIdentifier"].split(",")]

    @property
    def members(self):
        return [each for each in self.launched if each.state != "terminated"]

    @property
    def on(self):
        return [each for each in self.launched if each.state in ("pending", "running")]

    def resize(self, size):
        lowest, highest = self.settings["MinSize"], self.settings["MaxSize"]
        if not lowest <= size <= highest:
            raise _invalid(f"New SetDesiredCapacity value {size} is outside the limits of {lowest} to {highest}.")
        self.settings["DesiredCapacity"], self.failed = size, None

    def execute(self, name):
        if name not in self.policies:
            raise _invalid(f"Policy '{name}' not found")
        policy = self.policies[name]
        base = 0 if policy["AdjustmentType"] == "ExactCapacity" else self.settings["DesiredCapacity"]
        self.resize(min(max(base + policy["ScalingAdjustment"], self.settings["MinSize"]), self.settings["MaxSize"]))

    def catch_up(self):
        for instance in self.on:
            if instance.state == "pending" and WORLD.since(instance.rented) >= instance.boots_in:
                instance._state = InstanceState("running", 16)
        for instance in self.on[self.settings["DesiredCapacity"] :]:
            instance.terminate()
            self._note("Successful", "")
        if len(self.on) < self.settings["DesiredCapacity"] and self._may_try():
            self._try_to_launch()

    def _may_try(self):
        if self.failed is not None:
            return WORLD.since(self.failed) >= _RETRY_SECONDS
        lost = [each.ended for each in self.launched[-1:] if each.reclaimed]
        return not lost or WORLD.since(lost[0]) >= WORLD.settings["replace_seconds"]

    def _try_to_launch(self):
        launch = self.settings["MixedInstancesPolicy"]["LaunchTemplate"]
        offers = INSTANCE_TYPE_OFFERINGS["availability-zone"][self.backend.region_name]
        offered = {f"{offer['InstanceType']} {offer['Location']}" for offer in offers}
        why = "UnfulfillableCapacity - Unable to fulfill capacity due to your request configuration."
        subnets = sorted(self.subnets, key=lambda subnet: subnet.availability_zone)
        for kind in (each["InstanceType"] for each in launch["Overrides"]):
            if supply.is_over_quota(self.backend, kind, spot=True):
                why = "MaxSpotInstanceCountExceeded - Max spot instance count exceeded."
                continue
            for subnet in subnets:
                if (place := f"{kind} {subnet.availability_zone}") in offered and supply.take(place):
                    self._launch(kind, subnet, template_data(self.backend, launch["LaunchTemplateSpecification"]))
                    return
        self.failed = time.time()
        for _ in subnets:
            self._note("Failed", f"Could not launch Spot Instances. {why} Launching EC2 instance failed.")

    def _launch(self, kind, subnet, data):
        tags = {
            each["ResourceType"]: {tag["Key"]: tag["Value"] for tag in each["Tags"]}
            for each in data["TagSpecifications"]
        }
        tags["instance"]["aws:autoscaling:groupName"] = self.name
        (card,) = data["NetworkInterfaces"]
        on_demand = self.settings["MixedInstancesPolicy"]["InstancesDistribution"].get(
            "OnDemandPercentageAboveBaseCapacity", 100
        )
        (instance,) = self.backend.run_instances(
            data["ImageId"],
            1,
            data["UserData"],
            [],
            instance_type=kind,
            is_instance_type_default=False,
            region_name=self.backend.region_name,
            key_name=data["KeyName"],
            security_group_ids=card["Groups"],
            nics=[{**card, "SubnetId": subnet.id}],
            tags=tags,
            instance_market_options=None if on_demand else "spot",
            instance_initiated_shutdown_behavior="terminate",
            metadata_options=data["MetadataOptions"],
            block_device_mappings=data["BlockDeviceMappings"],
        ).instances
        instance.nics[0].interface_type = card.get("InterfaceType", "interface")
        instance.placement.group_name = data.get("Placement", {}).get("GroupName", "")
        instance.profile_name = data["IamInstanceProfile"]["Name"]
        instance.rented, instance.boots_in, instance.reclaimed = time.time(), WORLD.settings["boot_seconds"], False
        if instance.boots_in:
            instance._state = InstanceState("pending", 0)
        self.launched.append(instance)
        self.failed = None
        self._note("Successful", "")

    def _note(self, status, message):
        activity = {"ActivityId": str(uuid.uuid4()), "AutoScalingGroupName": self.name, "StartTime": datetime.now(UTC)}
        self.activities.insert(0, activity | {"StatusCode": status, "StatusMessage": message, "Progress": 100})

    def described(self):
        states = {"pending": "Pending", "running": "InService"}
        return self.settings | {
            "AvailabilityZones": [subnet.availability_zone for subnet in self.subnets],
            "Instances": [
                {"InstanceId": each.id, "LifecycleState": states.get(each.state, "Terminating")}
                for each in self.members
            ],
            "Tags": list(self.tags.values()),
            "Status": "Delete in progress" if self.deleting else None,
        }


def reset():
    _GROUPS.clear()


def catch_up():
    for key, group in list(_GROUPS.items()):
        group.catch_up()
        if group.deleting and not group.members:
            del _GROUPS[key]


def is_busy():
    """Whether some group is waiting for time to pass."""
    return any(
        sum(each.state == "running" for each in group.on) < group.settings["DesiredCapacity"] and group.failed is None
        for group in _GROUPS.values()
    )


def find(account, region, name):
    return _GROUPS.get((account, region, name))


def template_data(backend, specification):
    template = backend.get_launch_template(specification["LaunchTemplateId"])
    return copy.deepcopy(template.get_version(specification.get("Version", "$Default")).data)


def _invalid(message):
    return AutoscalingClientError("ValidationError", message)


def _named(response, name=None):
    name = name or response._get_param("AutoScalingGroupName")
    if group := find(response.current_account, response.region, name):
        return group
    raise _invalid(f"AutoScalingGroup name not found - AutoScalingGroup '{name}' not found")


def _put_tags(group, tags):
    for tag in tags:
        group.tags[tag["Key"]] = {"ResourceId": group.name, "ResourceType": "auto-scaling-group", **tag}


@wrap(AutoScalingResponse)
def create_auto_scaling_group(_, self):
    given = copy.deepcopy(dict(self._get_params()))
    key = (self.current_account, self.region, given["AutoScalingGroupName"])
    if key in _GROUPS:
        raise AutoscalingClientError("AlreadyExists", "AutoScalingGroup by this name already exists")
    arn = f"arn:aws:autoscaling:{self.region}:{key[0]}:autoScalingGroup:{uuid.uuid4()}:autoScalingGroupName/{key[2]}"
    defaults = {
        "AutoScalingGroupARN": arn,
        "CapacityReservationSpecification": {"CapacityReservationPreference": "default"},
        "DefaultCooldown": 300,
        "HealthCheckType": "EC2",
        "TerminationPolicies": ["Default"],
        "SuspendedProcesses": [],
        "CreatedTime": datetime.now(UTC),
    }
    group = Group(ec2_backends[self.current_account][self.region], defaults | given)
    _put_tags(group, given.get("Tags", []))
    group.resize(given.get("DesiredCapacity", given["MinSize"]))
    _GROUPS[key] = group
    return EmptyResult()


@wrap(AutoScalingResponse)
def update_auto_scaling_group(_, self):
    group = _named(self)
    group.settings |= copy.deepcopy(dict(self._get_params()))
    group.resize(group.settings["DesiredCapacity"])
    return EmptyResult()


@wrap(AutoScalingResponse)
def delete_auto_scaling_group(_, self):
    group = _named(self)
    if group.members and not self._get_param("ForceDelete"):
        raise AutoscalingClientError("ResourceInUse", "There are still instances in the group.")
    group.settings |= {"MinSize": 0, "MaxSize": 0, "DesiredCapacity": 0}
    group.deleting = True
    return EmptyResult()


@wrap(AutoScalingResponse)
def describe_auto_scaling_groups(_, self):
    groups = [group for key, group in _GROUPS.items() if key[:2] == (self.current_account, self.region)]
    if names := self._get_param("AutoScalingGroupNames"):
        groups = [group for group in groups if group.name in names]
    for wanted in self._get_param("Filters", []):
        if wanted["Name"] == "tag-key":
            groups = [group for group in groups if group.tags.keys() & wanted["Values"]]
        else:
            key = wanted["Name"].removeprefix("tag:")
            groups = [group for group in groups if group.tags.get(key, {}).get("Value") in wanted["Values"]]
    start = int(self._get_param("NextToken") or 0)
    end = start + (1 if WORLD.settings["paged"] else 50)
    page = [group.described() for group in groups[start:end]]
    return ActionResult({"AutoScalingGroups": page, "NextToken": str(end) if groups[end:] else None})


@wrap(AutoScalingResponse)
def set_desired_capacity(_, self):
    _named(self).resize(self._get_param("DesiredCapacity"))
    return EmptyResult()


@wrap(AutoScalingResponse)
def suspend_processes(_, self):
    _named(self).settings["SuspendedProcesses"] += [
        {"ProcessName": each} for each in self._get_param("ScalingProcesses")
    ]
    return EmptyResult()


@wrap(AutoScalingResponse)
def describe_scaling_activities(_, self):
    return ActionResult({"Activities": _named(self).activities[: self._get_param("MaxRecords") or 100]})


@wrap(AutoScalingResponse)
def create_or_update_tags(_, self):
    for tag in self._get_param("Tags"):
        _put_tags(_named(self, tag["ResourceId"]), [tag])
    return EmptyResult()


@wrap(AutoScalingResponse)
def delete_tags(_, self):
    for tag in self._get_param("Tags"):
        _named(self, tag["ResourceId"]).tags.pop(tag["Key"], None)
    return EmptyResult()


@wrap(AutoScalingResponse)
def put_scaling_policy(_, self):
    group, policy = _named(self), dict(self._get_params())
    if policy.get("PolicyType", "SimpleScaling") == "SimpleScaling" and "ScalingAdjustment" not in policy:
        raise _invalid("Scaling increment must be specified for a SimpleScaling policy")
    arn = f"{group.arn.replace(':autoScalingGroup:', ':scalingPolicy:')}:policyName/{policy['PolicyName']}"
    group.policies[policy["PolicyName"]] = {"Enabled": True, **policy, "PolicyARN": arn}
    return ActionResult({"PolicyARN": arn})


@wrap(AutoScalingResponse)
def describe_policies(_, self):
    policies, names = _named(self).policies, self._get_param("PolicyNames")
    return ActionResult({"ScalingPolicies": [policies[name] for name in policies if not names or name in names]})


@wrap(AutoScalingResponse)
def delete_policy(_, self):
    _named(self).policies.pop(self._get_param("PolicyName"), None)
    return EmptyResult()


@wrap(AutoScalingResponse)
def execute_policy(_, self):
    _named(self).execute(self._get_param("PolicyName"))
    return EmptyResult()
