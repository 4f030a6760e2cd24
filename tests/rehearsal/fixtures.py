"""Fixtures for tests on the pretend AWS, and ways to look at it."""

import os
from contextlib import closing

import pytest

from tests.rehearsal.cloud import Cloud
from tests.rig import Project


@pytest.fixture(scope="session")
def cloud_server():
    with closing(Cloud(enforcing=True)) as server:
        yield server


@pytest.fixture
def cloud(cloud_server, monkeypatch):
    """An empty pretend AWS, which is also the only one that this process can reach.

    The test fails if a policy refused a call, unless the test has taken that from `refusals`.
    """
    cloud_server.reset()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in cloud_server.environment(os.environ).items():
        monkeypatch.setenv(name, value)
    yield cloud_server
    refused = cloud_server.refusals()
    assert not refused, "\n".join(dict.fromkeys(refused))


@pytest.fixture
def account(cloud):
    from gpuherd.core.backends.aws.account import Account

    return Account()


@pytest.fixture
def aws_project(cloud, tmp_path, request):
    """It needs no destroy: the next test starts from an empty cloud.

    Writing the state after every step takes most of Pulumi's time, so it is written once a run, unless the test is
    marked `checkpoints`.
    """
    project = Project(tmp_path)
    project.env = cloud.environment(project.env)
    if not request.node.get_closest_marker("checkpoints"):
        project.env |= {"PULUMI_EXPERIMENTAL": "true", "PULUMI_SKIP_CHECKPOINTS": "true"}
    if os.environ.get("GPUHERD_REAL_PLUGIN"):
        (tmp_path / "pulumi").mkdir()
        (tmp_path / "pulumi" / "plugins").symlink_to(os.path.expanduser("~/.pulumi/plugins"))
    return project


def tags(resource):
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def instances(cloud, region="us-east-1"):
    """Those not terminated, by node name."""
    reservations = cloud.client("ec2", region).describe_instances()["Reservations"]
    alive = [each for group in reservations for each in group["Instances"] if each["State"]["Name"] != "terminated"]
    alive.sort(key=lambda each: each["State"]["Name"] != "shutting-down")  # A replacement takes the name.
    return {tags(each).get("gpuherd:node", each["InstanceId"]): each for each in alive}


def groups(cloud, region="us-east-1"):
    """The Auto Scaling groups, by node name."""
    pages = cloud.client("autoscaling", region).get_paginator("describe_auto_scaling_groups").paginate()
    return {tags(each)["gpuherd:node"]: each for each in pages.search("AutoScalingGroups")}


def group_sizes(cloud, region="us-east-1"):
    return {node: group["DesiredCapacity"] for node, group in groups(cloud, region).items()}


def leftovers(cloud, region="us-east-1"):
    """Everything that a new account would not have, by kind. The bucket and its ledgers are meant to stay."""
    ec2, iam, s3 = (cloud.client(service, region) for service in ("ec2", "iam", "s3"))
    found = {
        "instances": list(instances(cloud, region).values()),
        "spot groups": list(groups(cloud, region).values()),
        "volumes": ec2.describe_volumes()["Volumes"],
        "interfaces": ec2.describe_network_interfaces()["NetworkInterfaces"],
        "vpcs": [vpc for vpc in ec2.describe_vpcs()["Vpcs"] if not vpc["IsDefault"]],
        "subnets": [subnet for subnet in ec2.describe_subnets()["Subnets"] if not subnet["DefaultForAz"]],
        "gateways": ec2.describe_internet_gateways()["InternetGateways"],
        "groups": [each for each in ec2.describe_security_groups()["SecurityGroups"] if each["GroupName"] != "default"],
        "keys": ec2.describe_key_pairs(IncludePublicKey=True)["KeyPairs"],
        "placements": ec2.describe_placement_groups()["PlacementGroups"],
        "templates": ec2.describe_launch_templates()["LaunchTemplates"],
        "roles": [iam.get_role(RoleName=role["RoleName"])["Role"] for role in iam.list_roles()["Roles"]],
        "profiles": iam.list_instance_profiles()["InstanceProfiles"],
        "schedules": [
            group
            for group in cloud.client("scheduler", region).list_schedule_groups()["ScheduleGroups"]
            if group["Name"] != "default"
        ],
        "objects": [
            item
            for bucket in s3.list_buckets()["Buckets"]
            for item in s3.list_objects_v2(Bucket=bucket["Name"]).get("Contents", [])
            if "/nodes/ledgers/" not in item["Key"]
        ],
    }
    return {kind: items for kind, items in found.items() if items}


def launch(cloud, instance_type="g4dn.xlarge", labels=None, disk_gb=150, **more):
    """An instance made by hand. With `labels`, it and its disk carry those tags."""
    image = cloud.client("ec2").describe_images(Owners=["amazon"])["Images"][0]
    listed = [{"Key": key, "Value": value} for key, value in (labels or {"Name": "other"}).items()]
    return cloud.client("ec2").run_instances(
        ImageId=image["ImageId"],
        InstanceType=instance_type,
        MinCount=1,
        MaxCount=1,
        BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": disk_gb, "DeleteOnTermination": True}}],
        TagSpecifications=[{"ResourceType": kind, "Tags": listed} for kind in ("instance", "volume")],
        **more,
    )["Instances"][0]


def node_labels(name="node0", cluster="own-1", asked="g4dn.xlarge"):
    return {
        "gpuherd:cluster": cluster,
        "gpuherd:node": name,
        "gpuherd:asked-type": asked,
        "gpuherd:image": "base",
        "gpuherd:login": "ubuntu",
    }


def lab_subnet(cloud, public, zone="us-east-1b"):
    """A subnet such as an administrator would hand out. It assigns no public addresses by itself."""
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.1.0.0/24", AvailabilityZone=zone)["Subnet"]["SubnetId"]
    if public:
        gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
        ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=vpc)
        main = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"][0]
        ec2.create_route(RouteTableId=main["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway)
    return subnet
