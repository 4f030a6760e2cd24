"""The on-demand instances. A changed argument here replaces or reboots the nodes of every stack that is up."""

from functools import partial
from typing import Any

import pulumi
import pulumi_aws as aws

from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.planning.plan import replacing_keys
from gpuherd.core.ssh.keys import client_public_key

from .network import Network
from .roles import Roles
from .scope import Scope
from .store import StoreResources
from .user_data import user_data

METADATA_OPTIONS = {"http_endpoint": "enabled", "http_tokens": "required", "http_put_response_hop_limit": 1}


def declare_nodes(scope: Scope, network: Network, roles: Roles, store: StoreResources) -> dict[str, aws.ec2.Instance]:
    plan, spec = scope.plan, scope.plan.spec
    shared: dict[str, Any] = {
        "ami": plan.image.id,
        "instance_type": plan.machine.name,
        "key_name": key_pair(scope),
        "iam_instance_profile": roles.instance_profile,
        "metadata_options": METADATA_OPTIONS,
        "root_block_device": {
            "volume_type": "gp3",
            "volume_size": plan.disk_gb,
            "encrypted": True,
            "delete_on_termination": True,
        },
        "instance_initiated_shutdown_behavior": "stop",
        "placement_group": placement_group(scope) if plan.grouped else None,
        **_interface(scope, network),
    }
    lifelines = [*network.lifelines, *roles.lifelines, *store.lifelines]
    renewed = {node.name for node in plan.rented if replacing_keys(spec, node)}
    nodes = {}
    for node in plan.node_names:
        # A stopped instance reads back as having no public address, and AWS publishes a new image every week.
        # New tags make a template's version unknown in a preview.
        kept = {"ignore_changes": ["associatePublicIpAddress", "ami", "userData", "launchTemplate"]}
        # Left to itself, the provider would keep a spot instance when spot is turned off.
        changes = {"replace_on_changes": ["*"]} if node in renewed else kept
        nodes[node] = aws.ec2.Instance(
            f"{scope.name}-{node}",
            **shared,
            user_data=store.address.apply(partial(user_data, region=plan.region, login=plan.login, node=node)),
            tags=node_tags(scope, node),
            volume_tags=scope.tags(f"-{node}"),
            # Deleting first keeps a replacement within the vCPU quota.
            opts=scope.options(depends_on=lifelines, delete_before_replace=True, **changes),
        )
    return nodes


def node_tags(scope: Scope, node: str) -> dict[str, pulumi.Input[str]]:
    spec = scope.plan.spec
    origin = {tags.ASKED_TYPE: spec.asked, tags.IMAGE: spec.ami, tags.LOGIN: scope.plan.login}
    origin |= {tags.SUBNET: spec.subnet_id} if spec.subnet_id else {}
    return {**scope.tags(f"-{node}"), **origin, tags.NODE: node}


def key_pair(scope: Scope) -> pulumi.Output[str]:
    """The first caller's key works even if the agent does not. Later callers' keys come through the store."""
    return aws.ec2.KeyPair(
        f"{scope.name}-key",
        key_name=scope.aws_name(),
        public_key=client_public_key(),
        tags=scope.tags(),
        opts=scope.options(ignore_changes=["publicKey"]),
    ).key_name


def placement_group(scope: Scope) -> pulumi.Output[str]:
    zone = scope.plan.zone  # A group is bound to the zone of its first instance.
    return aws.ec2.PlacementGroup(
        f"{scope.name}-placement-{zone}",
        name=scope.aws_name(f"-{zone}"),
        strategy="cluster",
        tags=scope.tags(),
        opts=scope.options(),
    ).name


def _interface(scope: Scope, network: Network) -> dict[str, Any]:
    given = scope.plan.subnet
    ask_for_address = given is not None and given.public and not given.assigns_addresses
    if not scope.plan.spec.efa:
        return {
            "subnet_id": network.subnet_ids[0],
            "vpc_security_group_ids": [network.group_id],
            "associate_public_ip_address": ask_for_address or None,
        }
    # Only a template can make the first interface an EFA. With a second, EC2 gives no public address.
    template = aws.ec2.LaunchTemplate(
        f"{scope.name}-efa",
        name=scope.aws_name(),
        network_interfaces=[
            {
                "device_index": 0,
                "interface_type": "efa",
                "subnet_id": network.subnet_ids[0],
                "security_groups": [network.group_id],
                "associate_public_ip_address": "true" if given is None or given.public else "false",
                "delete_on_termination": "true",
            }
        ],
        tags=scope.tags(),
        opts=scope.options(),
    )
    return {
        "launch_template": {
            "id": template.id,
            "version": template.latest_version.apply(lambda n: str(int(n))),
        }
    }
