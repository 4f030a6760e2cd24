"""The Auto Scaling groups that rent spot nodes. Each holds at most one, and replaces it while its size is 1."""

from dataclasses import dataclass
from typing import Any

from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import Account, filters


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    labels: dict[str, str]
    zones: list[str]
    instance_types: list[str]
    """In order of preference."""
    template: dict[str, str]
    """The `LaunchTemplateId` and the `Version`."""
    members: list[str]
    leaving: list[str]
    """The members that it has decided to terminate."""


def describe_groups(account: Account, cluster: str) -> dict[str, Group]:
    """A cluster's groups, by the name of their node."""
    found = all_groups(account, {f"tag:{tags.CLUSTER}": cluster})
    return {group.labels[tags.NODE]: group for group in found if tags.NODE in group.labels}


def all_groups(account: Account, wanted: dict[str, str | list[str]]) -> list[Group]:
    return _listed(account, Filters=filters(wanted))


def named_groups(account: Account, names: list[str]) -> dict[str, Group]:
    """Those that exist, by name. Unlike a search by tag, this does not depend on AWS having indexed a new group."""
    return {group.name: group for group in _listed(account, AutoScalingGroupNames=names)}


def _listed(account: Account, **wanted: Any) -> list[Group]:
    """Those that are being deleted, which alone have a `Status`, are left out."""
    found = account.pages("autoscaling", "describe_auto_scaling_groups", "AutoScalingGroups", **wanted)
    return [_group(entry) for entry in found if not entry.get("Status")]


def _group(entry: dict[str, Any]) -> Group:
    launch = entry.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {})
    members = entry.get("Instances", [])
    return Group(
        name=entry["AutoScalingGroupName"],
        size=entry["DesiredCapacity"],
        labels=tags.tags_of(entry),
        zones=sorted(entry["AvailabilityZones"]),
        instance_types=[each["InstanceType"] for each in launch.get("Overrides", []) if "InstanceType" in each],
        template=launch.get("LaunchTemplateSpecification", {}),
        members=[each["InstanceId"] for each in members],
        leaving=[each["InstanceId"] for each in members if each["LifecycleState"].startswith("Terminat")],
    )


def launch_data(account: Account, group: Group) -> dict[str, Any]:
    """What the group's launch template says of its next instance."""
    wanted = {"LaunchTemplateId": group.template["LaunchTemplateId"], "Versions": [group.template["Version"]]}
    (version,) = account.call("ec2", "describe_launch_template_versions", **wanted)["LaunchTemplateVersions"]
    return dict(version["LaunchTemplateData"])


def set_size(account: Account, group: str, size: int) -> None:
    account.call("autoscaling", "set_desired_capacity", AutoScalingGroupName=group, DesiredCapacity=size)


def failed_launches(account: Account, group: str) -> dict[str, str]:
    """AWS's reason for each of the group's latest failures in a row, by the activity's id. The newest comes first."""
    reply = account.call("autoscaling", "describe_scaling_activities", AutoScalingGroupName=group, MaxRecords=20)
    failures = {}
    for activity in reply["Activities"]:
        if activity["StatusCode"] == "Successful":
            break
        if activity["StatusCode"] in ("Failed", "Cancelled"):
            failures[activity["ActivityId"]] = activity.get("StatusMessage", "")
    return failures
