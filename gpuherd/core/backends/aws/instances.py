"""What EC2 says about instance types, and about the instances that a cluster has."""

import time
from dataclasses import dataclass, replace
from typing import Any

from gpuherd.agent.protocol.errors import NodeError
from gpuherd.core.aws_catalog import InstanceType
from gpuherd.core.backends.aws import groups, tags
from gpuherd.core.backends.aws.account import Account, AwsError, filters
from gpuherd.core.backends.interface import Progress
from gpuherd.core.units import format_duration

_SHUTDOWN_SECONDS = 1200
_POLL_SECONDS = 3


@dataclass(frozen=True)
class Rented:
    """A node that exists, running or stopped. For a spot node with no instance, what its group would rent."""

    name: str
    instance_type: str
    asked_type: str
    zone: str
    subnet_choice: str | None
    image_id: str
    image_choice: str
    login: str
    disk_gb: int
    spot: bool
    efa: bool
    grouped: bool
    """It is in a placement group."""
    running: bool = True
    """It is charged for, or its Auto Scaling group is looking for an instance."""
    auto_scaling: bool = False
    stand_in: str = ""
    """The fallback type that its Auto Scaling group has rented in the place of `instance_type`."""


def describe_types(account: Account, *patterns: str) -> dict[str, InstanceType]:
    """The region's types whose names match. A pattern may hold `*`."""
    wanted = filters({"instance-type": list(patterns)})
    described = account.pages("ec2", "describe_instance_types", "InstanceTypes", Filters=wanted)
    return {entry["InstanceType"]: _instance_type(entry) for entry in described}


def _instance_type(entry: dict[str, Any]) -> InstanceType:
    cards = entry.get("GpuInfo", {}).get("Gpus", [])
    card: dict[str, Any] = next((card for card in cards if card["Manufacturer"].upper() == "NVIDIA"), {})
    return InstanceType(
        name=entry["InstanceType"],
        vcpus=entry["VCpuInfo"]["DefaultVCpus"],
        memory_gib=entry["MemoryInfo"]["SizeInMiB"] / 1024,
        gpus=max(card.get("Count", 0), 1) if card else 0,  # A slice of a GPU is described with a count of 0.
        gpu_name=card.get("Name", ""),
        gpu_memory_mib=card.get("MemoryInfo", {}).get("SizeInMiB", 0),
        efa=entry["NetworkInfo"].get("EfaSupported", False),
        architecture="arm64" if "arm64" in entry["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
        clusterable="cluster" in entry.get("PlacementGroupInfo", {}).get("SupportedStrategies", []),
    )


def zones_offering(account: Account, instance_type: str) -> list[str]:
    offers = account.pages(
        "ec2",
        "describe_instance_type_offerings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=filters({"instance-type": instance_type}),
    )
    # Local Zones, named like us-east-1-bos-1a, have prices and networks of their own.
    return sorted(offer["Location"] for offer in offers if offer["Location"][:-1] == account.region)


def describe_instances(account: Account, wanted: dict[str, str | list[str]]) -> list[dict[str, Any]]:
    reservations = account.pages("ec2", "describe_instances", "Reservations", Filters=filters(wanted))
    return [instance for reservation in reservations for instance in reservation["Instances"]]


def ended_nodes(account: Account, cluster: str, *states: str) -> dict[str, str]:
    """The names, by id, of the cluster's instances that are `shutting-down` or in one of the other `states`."""
    wanted = {f"tag:{tags.CLUSTER}": [cluster], "instance-state-name": ["shutting-down", *states]}
    found = describe_instances(account, {**wanted})
    return {each["InstanceId"]: tags.tags_of(each).get(tags.NODE, each["InstanceId"]) for each in found}


def await_shutdowns(account: Account, cluster: str, progress: Progress) -> None:
    """Wait for nodes to finish shutting down.

    A node that is `shutting-down` still holds its disk, its subnet, its quota and its place in Pulumi's state.
    """
    began, reminder = time.monotonic(), 0.0
    while leaving := ", ".join(sorted(ended_nodes(account, cluster).values())):
        waited = time.monotonic() - began
        if waited > _SHUTDOWN_SECONDS:
            raise NodeError(
                f"After {format_duration(waited)} EC2 is still shutting down {leaving}.", "Try again later."
            )
        if waited >= reminder:
            reminder = waited + 60
            progress(f"Waiting for EC2 to finish shutting down {leaving}, which can take five minutes or more")
        time.sleep(_POLL_SECONDS)


def is_spot(instance: dict[str, Any]) -> bool:
    return instance.get("InstanceLifecycle") == "spot"


def rented_nodes(account: Account, cluster: str, spot: bool = False) -> list[Rented]:
    """Unless `spot` nodes are wanted, the caller needs no right to see Auto Scaling groups."""
    nodes = {node.name: node for node in _on_instances(account, cluster)}
    try:
        found = groups.describe_groups(account, cluster)
    except AwsError as error:
        if spot or not error.denied:
            raise
        found = {}
    for name, group in found.items():
        if name not in nodes:
            nodes[name] = _on_template(account, name, group)
        elif nodes[name].spot:
            nodes[name] = _in_group(nodes[name], group)
    return list(nodes.values())


def _in_group(node: Rented, group: groups.Group) -> Rented:
    node = replace(node, auto_scaling=True, running=group.size > 0)
    if node.instance_type in group.instance_types[1:]:
        return replace(node, instance_type=group.instance_types[0], stand_in=node.instance_type)
    return node


def _on_template(account: Account, name: str, group: groups.Group) -> Rented:
    data = groups.launch_data(account, group)
    return Rented(
        name=name,
        instance_type=data["InstanceType"],
        asked_type=group.labels.get(tags.ASKED_TYPE, ""),
        zone=group.zones[0],
        subnet_choice=group.labels.get(tags.SUBNET),
        image_id=data["ImageId"],
        image_choice=group.labels.get(tags.IMAGE, ""),
        login=group.labels.get(tags.LOGIN, ""),
        disk_gb=data["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"],
        spot=True,
        efa=data["NetworkInterfaces"][0].get("InterfaceType") == "efa",
        grouped=bool(data.get("Placement", {}).get("GroupName")),
        running=group.size > 0,
        auto_scaling=True,
    )


def _on_instances(account: Account, cluster: str) -> list[Rented]:
    ours: dict[str, str | list[str]] = {f"tag:{tags.CLUSTER}": cluster}
    alive = describe_instances(account, ours | {"instance-state-name": ["pending", "running", "stopping", "stopped"]})
    volumes = account.pages("ec2", "describe_volumes", "Volumes", Filters=filters(ours)) if alive else []
    sizes = {attached["InstanceId"]: volume["Size"] for volume in volumes for attached in volume["Attachments"]}
    return [
        Rented(
            name=labels[tags.NODE],
            instance_type=instance["InstanceType"],
            asked_type=labels.get(tags.ASKED_TYPE, ""),
            zone=instance["Placement"]["AvailabilityZone"],
            subnet_choice=labels.get(tags.SUBNET),
            image_id=instance["ImageId"],
            image_choice=labels.get(tags.IMAGE, ""),
            login=labels.get(tags.LOGIN, ""),
            disk_gb=sizes.get(instance["InstanceId"], 0),
            spot=is_spot(instance),
            efa=any(card.get("InterfaceType") == "efa" for card in instance["NetworkInterfaces"]),
            grouped=bool(instance["Placement"].get("GroupName")),
            running=instance["State"]["Name"] in ("pending", "running"),
        )
        for instance in alive
        if tags.NODE in (labels := tags.tags_of(instance))
    ]
