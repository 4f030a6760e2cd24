"""Where the caller is, and what a subnet that someone else made can reach."""

import http.client
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from botocore.httpsession import get_cert_path

from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws.account import Account, AwsError, filters

SSM_PROGRAMS = ("aws", "session-manager-plugin")
SSM_REMEDY = "Install the AWS CLI and its Session Manager plugin."
ADDRESS_URL = "https://checkip.amazonaws.com"


def caller_address() -> str:
    """This machine's IPv4 address as the internet sees it."""
    url = os.environ.get("GPUHERD_ADDRESS_URL") or ADDRESS_URL
    # SSH does not go through an HTTP proxy, so the proxy's address would be the wrong one.
    trust = ssl.create_default_context()
    trust.load_verify_locations(get_cert_path(True))  # python.org's Python for macOS comes with no roots.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust))
    try:
        with direct.open(url, timeout=10) as reply:
            return str(ipaddress.IPv4Address(reply.read(64).decode().strip()))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HerdError(
            f"Could not learn this machine's public address from {url}: {error}",
            f"Run: {set_config('allowFrom', 'ADDRESS')}. Or open no port: {set_config('access', 'ssm')}",
        ) from None


def admits(sources: Iterable[str], address: str) -> bool:
    return any(ipaddress.ip_address(address) in ipaddress.ip_network(source) for source in sources)


def shut_out(sources: Iterable[str]) -> str | None:
    """This machine's address, if it can be learned and is in none of these ranges."""
    try:
        address = caller_address()
    except HerdError:
        return None
    return None if admits(sources, address) else address


@dataclass(frozen=True)
class Subnet:
    id: str
    vpc_id: str
    zone: str
    free_addresses: int
    assigns_addresses: bool
    way_out: str | None
    """The id of the default route's target."""
    has_endpoint: bool = False
    """It has a route to a gateway endpoint, through which S3 costs nothing."""

    @property
    def public(self) -> bool:
        return (self.way_out or "").startswith("igw-")


def describe_subnet(account: Account, subnet_id: str) -> Subnet:
    try:
        subnet = account.call("ec2", "describe_subnets", SubnetIds=[subnet_id])["Subnets"][0]
    except AwsError as error:
        if error.code.startswith("InvalidSubnet"):
            raise HerdError(
                f"{account.region} has no subnet {subnet_id} that you can see.",
                f"Check region and subnetId. For a network of the cluster's own: {remove_config('subnetId')}",
            ) from None
        raise
    in_vpc = filters({"vpc-id": subnet["VpcId"]})
    tables = account.pages("ec2", "describe_route_tables", "RouteTables", Filters=in_vpc)
    routes = {
        link.get("SubnetId") or ("main" if link.get("Main") else None): table["Routes"]
        for table in tables
        for link in table["Associations"]
    }
    own = routes.get(subnet_id, routes.get("main", []))
    targets = [
        target
        for route in own
        if route.get("DestinationCidrBlock") == "0.0.0.0/0" and route.get("State") != "blackhole"
        for key, target in route.items()
        if key.endswith(("Id", "Arn"))
    ]
    return Subnet(
        id=subnet_id,
        vpc_id=subnet["VpcId"],
        zone=subnet["AvailabilityZone"],
        free_addresses=subnet["AvailableIpAddressCount"],
        assigns_addresses=subnet["MapPublicIpOnLaunch"],
        way_out=targets[0] if targets else None,
        has_endpoint=any(route.get("GatewayId", "").startswith("vpce-") for route in own),
    )


def public_access_blocked(account: Account) -> bool:
    """Whether VPC Block Public Access is on in the region. Either of its modes cuts off a public subnet."""
    with suppress(AwsError):
        options = account.call("ec2", "describe_vpc_block_public_access_options")["VpcBlockPublicAccessOptions"]
        return bool(options["InternetGatewayBlockMode"] != "off")
    return False
