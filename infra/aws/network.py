"""The cluster's network: public subnets with no NAT gateway, and a security group."""

from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from .scope import Scope


@dataclass(frozen=True)
class Network:
    subnet_ids: list[pulumi.Input[str]]
    """One, except for a lone spot node, which may come back in any zone."""
    group_id: pulumi.Output[str]
    lifelines: list[pulumi.Resource]
    """What a node needs in order to reach the store, from its first boot to its last save."""


def declare_network(scope: Scope) -> Network:
    given = scope.plan.subnet
    vpc_id: pulumi.Input[str]
    subnet_ids: list[pulumi.Input[str]]
    vpc_id, subnet_ids, routing = (given.vpc_id, [given.id], []) if given else _own_vpc(scope)
    group = aws.ec2.SecurityGroup(
        f"{scope.name}-group",
        name=scope.aws_name(),
        description="gpuherd nodes",
        vpc_id=vpc_id,
        tags=scope.tags(),
        opts=scope.options(),
    )
    for source in scope.plan.allow_from:
        aws.vpc.SecurityGroupIngressRule(
            f"{scope.name}-ssh-{source}",
            security_group_id=group.id,
            ip_protocol="tcp",
            from_port=22,
            to_port=22,
            cidr_ipv4=source,
            tags=scope.tags(),
            opts=scope.options(),
        )
    # NCCL and Gloo pick ports at random. EFA traffic is not IP, so it needs its own outward rule.
    rules: list[pulumi.Resource] = [
        kind(
            f"{scope.name}-{label}",
            security_group_id=group.id,
            ip_protocol="-1",
            cidr_ipv4=cidr,
            referenced_security_group_id=None if cidr else group.id,
            tags=scope.tags(),
            opts=scope.options(),
        )
        for kind, label, cidr in (
            (aws.vpc.SecurityGroupIngressRule, "from-peers", None),
            (aws.vpc.SecurityGroupEgressRule, "to-peers", None),
            (aws.vpc.SecurityGroupEgressRule, "to-internet", "0.0.0.0/0"),
        )
    ]
    return Network(subnet_ids, group.id, [*routing, *rules])


def _own_vpc(scope: Scope) -> tuple[pulumi.Input[str], list[pulumi.Input[str]], list[pulumi.Resource]]:
    name, tags, opts = scope.name, scope.tags(), scope.options()
    vpc = aws.ec2.Vpc(f"{name}-vpc", cidr_block="10.77.0.0/16", enable_dns_hostnames=True, tags=tags, opts=opts)
    gateway = aws.ec2.InternetGateway(f"{name}-gateway", vpc_id=vpc.id, tags=tags, opts=opts)
    table = aws.ec2.RouteTable(f"{name}-routes", vpc_id=vpc.id, tags=tags, opts=opts)
    route = aws.ec2.Route(
        f"{name}-way-out",
        route_table_id=table.id,
        destination_cidr_block="0.0.0.0/0",
        gateway_id=gateway.id,
        opts=opts,
    )
    subnet_ids: list[pulumi.Input[str]] = []
    routing: list[pulumi.Resource] = [route]
    for zone in scope.plan.subnet_zones:
        # Each zone has its own range, so that in a move the new subnet can be made before the old one is empty.
        subnet = aws.ec2.Subnet(
            f"{name}-subnet-{zone}",
            vpc_id=vpc.id,
            availability_zone=zone,
            cidr_block=f"10.77.{8 * (ord(zone[-1]) - ord('a'))}.0/21",
            map_public_ip_on_launch=True,
            tags=tags,
            opts=opts,
        )
        subnet_ids.append(subnet.id)
        routing.append(
            aws.ec2.RouteTableAssociation(
                f"{name}-link-{zone}", subnet_id=subnet.id, route_table_id=table.id, opts=opts
            )
        )
    return vpc.id, subnet_ids, routing
