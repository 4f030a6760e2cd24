"""The preflight's checks of the network: that the nodes can reach the store, and the caller the nodes."""

import shutil
from collections.abc import Sequence

from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.aws import network
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.instances import Rented
from gpuherd.core.backends.aws.network import SSM_PROGRAMS, SSM_REMEDY, Subnet
from gpuherd.core.backends.aws.planning import quota
from gpuherd.core.backends.aws.planning.checklist import Checklist
from gpuherd.core.spec import ClusterSpec

_VPC_QUOTA = "L-F678F1CE"


def check_network(
    checks: Checklist, account: Account, spec: ClusterSpec, own_cluster: str | None, kept: Sequence[Rented]
) -> Subnet | None:
    """Returns the subnet that `subnetId` names."""
    with checks.topic("network", needed=spec.subnet_id is not None):
        if spec.subnet_id:
            return _given_subnet(checks, network.describe_subnet(account, spec.subnet_id), spec.nodes - len(kept))
        if not kept and network.public_access_blocked(account):
            raise ConfigError(
                f"VPC Block Public Access is on in {account.region}, so a new VPC would reach nothing.",
                f"Ask the account's administrator for a subnet, and run: {set_config('subnetId', 'SUBNET')}",
            )
        vpcs = account.pages("ec2", "describe_vpcs", "Vpcs")
        others = sum(
            vpc["OwnerId"] == account.identity.account_id
            and not any(tag["Value"] == own_cluster for tag in vpc.get("Tags", []))
            for vpc in vpcs
        )
        allowed = quota.limit(account, "vpc", _VPC_QUOTA)
        if others >= allowed:
            raise ConfigError(
                f"No VPC is left: {account.region} has {others} of the {allowed} allowed.",
                f"Delete an unused one, or run: {set_config('subnetId', 'SUBNET')}",
            )
        checks.note("ok", f"a VPC of its own; {others} of {allowed} are taken")
    return None


def _given_subnet(checks: Checklist, subnet: Subnet, new_nodes: int) -> Subnet:
    if subnet.free_addresses < new_nodes:
        checks.note(
            "fail",
            f"{subnet.id} has only {subnet.free_addresses} free addresses.",
            "Choose another subnetId.",
        )
    elif subnet.way_out is None:
        checks.note(
            "warn",
            f"{subnet.id} has no route to the internet. A node that cannot reach S3 powers itself off.",
            "Choose a subnet with an internet or NAT gateway.",
        )
    elif subnet.way_out.startswith("nat-") and not subnet.has_endpoint:
        checks.note(
            "warn",
            f"{subnet.id} reaches S3 through a NAT gateway, which bills each GB of mirrored results outside the cap.",
            "Ask the account's administrator for an S3 gateway endpoint in its route table. That is free.",
        )
    else:
        checks.note("ok", f"{subnet.id} in {subnet.vpc_id}, out through {subnet.way_out}")
    return subnet


def check_access(checks: Checklist, spec: ClusterSpec, subnet: Subnet | None, new: bool) -> tuple[str, ...]:
    """Returns the ranges that may use SSH."""
    with checks.topic("access"):
        if spec.access == "ssm":
            if missing := [name for name in SSM_PROGRAMS if not shutil.which(name)]:
                checks.note("warn", f"Connecting through SSM needs {' and '.join(missing)}.", SSM_REMEDY)
            else:
                checks.note("ok", "through SSM; no port is open")
            if new:
                slow = "Uploads and fetches through SSM are reported to go at under 1 MB/s."
                checks.note("warn", slow, "Give large inputs as s3:// or https:// addresses.")
            return ()
        if subnet and not subnet.public and not spec.allow_from:
            raise ConfigError(
                f"{subnet.id} is private, so SSH cannot reach it from your public address.",
                f"Run: {set_config('access', 'ssm')}. Over a VPN, name its range in allowFrom.",
            )
        sources = spec.allow_from or (f"{network.caller_address()}/32",)
        if wide := [source for source in sources if int(source.partition("/")[2]) < 8]:
            checks.note(
                "warn",
                f"allowFrom {wide[0]} opens SSH to the internet at large.",
                f"To admit only this machine: {remove_config('allowFrom')}",
            )
        elif spec.allow_from and (subnet is None or subnet.public) and (own := network.shut_out(sources)):
            checks.note(
                "warn",
                f"allowFrom does not cover this machine's public address, {own}.",
                f"To admit only this machine: {remove_config('allowFrom')}",
            )
        else:
            checks.note("ok", f"SSH from {', '.join(sources)}")
        return sources
    return ()
