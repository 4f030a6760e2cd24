import json

import pytest

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Ledger
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.planning.images import find_image
from gpuherd.core.backends.aws.planning.preflight import Preflight, checklist
from gpuherd.core.spec import PRESETS, ClusterSpec
from tests.rehearsal.fixtures import lab_subnet, launch, node_labels

G_QUOTA, G_SPOT_QUOTA, VPC_QUOTA = "L-DB2E81BA", "L-3819A6DF", "L-F678F1CE"
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}


@pytest.fixture(scope="module")
def accounts():
    return {}


@pytest.fixture
def preflight(cloud, accounts):
    """Clients are slow to make, so each region's are kept."""

    def run(own=None, **config):
        spec = ClusterSpec.from_config(config)
        if spec.region not in accounts:
            accounts[spec.region] = Account(spec.region)
        return Preflight(accounts[spec.region], spec, own)

    return run


def said(result, status):
    return "\n".join(f"{each.name}: {each.detail} {each.remedy}" for each in result.checks if each.status == status)


def test_no_node_is_rented_anew_once_the_budget_is_used_up(preflight, cloud):
    s3, bucket = cloud.client("s3"), "gpuherd-123456789012-us-east-1"
    s3.create_bucket(Bucket=bucket)
    ledger = Ledger("node0", 0, usd=19.9, running=False)._asdict()
    s3.put_object(Bucket=bucket, Key=f"own-1/{store_keys.ledger('i-1')}", Body=json.dumps(ledger))
    assert "$19.90 of the $20 budget is spent" in said(preflight("own-1"), "fail")
    assert preflight("own-1", budget=30).plan and preflight().plan


def test_a_ready_account_passes_every_check(cloud):
    checks = checklist(ClusterSpec(), None)
    assert {check.status for check in checks} == {"ok"}
    wanted = {
        "credentials",
        "region",
        "account plan",
        "instance type",
        "quota",
        "zone",
        "network",
        "image",
        "disk",
        "price",
    }
    assert wanted <= {check.name for check in checks}


@pytest.mark.parametrize(
    ("config", "arranged", "expected"),
    [
        ({}, {"plan": "FREE"}, "free plan"),
        ({}, {"quotas": {G_QUOTA: 0}}, "needs 4 vCPUs; your on-demand G quota in us-east-1 is 0"),
        ({"spot": "true"}, {"quotas": {G_SPOT_QUOTA: 0}}, "your spot G quota"),
        ({"instanceType": "p5.4xlarge"}, {"quotas": {"L-417A185B": 8}}, "needs 16 vCPUs; your on-demand P quota"),
        ({}, {"quotas": {VPC_QUOTA: 1}}, "has 1 of the 1 allowed"),
        ({}, {"address": "<html>Sign in to the Wi-Fi"}, "pulumi config set allowFrom"),
        ({}, {"public_access": "block-ingress"}, "VPC Block Public Access is on"),
        ({"instanceType": "p3.2xlarge"}, {}, "retired"),
        ({"instanceType": "g5.3xlarge"}, {}, "Did you mean g5.xlarge?"),
        ({"instanceType": "gr6.4xlarge"}, {}, "no budget can be kept"),
        ({"efa": "true"}, {}, "no Elastic Fabric Adapter"),
        ({"zone": "us-east-1e"}, {}, "us-east-1e does not offer g4dn.xlarge; us-east-1a, "),
        ({"zone": "us-west-2a"}, {}, "us-west-2a is no zone of us-east-1"),
        ({"instanceType": "p5.48xlarge", "budget": "2"}, {}, "budget buys 1m58s, too little to start and stop"),
        ({"hourlyUsd": "0"}, {}, "g4dn.xlarge is not free"),
        ({"diskGb": "50"}, {}, "the image alone needs 75 GB"),
        ({"ami": "ami-0123456789abcdef0"}, {}, "us-east-1 has no x86_64 image"),
        ({"subnetId": "subnet-0123"}, {}, "has no subnet subnet-0123"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(cloud, preflight, config, arranged, expected):
    cloud.arrange(**arranged)
    result = preflight(**config)
    assert result.plan is None and expected in said(result, "fail")
    assert all(check.remedy for check in result.checks if check.status == "fail")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"instanceType": "g5.12xlarge", "hourlyUsd": "0.526"}, "would let the bill reach up to $216"),
        ({"allowFrom": "192.168.1.20"}, "does not cover this machine's public address, 203.0.113.7"),
        ({"keepResults": "1d", "deleteAfter": "7d"}, "a node that has any is kept"),
    ],
)
def test_what_is_probably_a_slip_warns(preflight, config, expected):
    result = preflight(**config)
    assert result.plan and expected in said(result, "warn")


def test_giving_up_a_subnet_warns_that_its_nodes_go(cloud, preflight):
    subnet = lab_subnet(cloud, public=True)
    launch(cloud, labels={**node_labels(), "gpuherd:subnet": subnet}, SubnetId=subnet)
    assert said(preflight("own-1", subnetId=subnet, allowFrom="203.0.113.0/24"), "warn") == ""
    assert "Changing subnetId deletes node0" in said(preflight("own-1"), "warn")


def test_all_faults_are_reported_at_once(cloud, preflight):
    cloud.arrange(plan="FREE", quotas={G_QUOTA: 0})
    assert [check.name for check in preflight(diskGb=20).checks if check.status == "fail"] == [
        "account plan",
        "quota",
        "disk",
    ]


def test_missing_credentials_and_profiles_and_misspelt_regions_are_told_apart(cloud, monkeypatch):
    assert "Did you mean us-east-1?" in checklist(ClusterSpec(region="us-east1"), None)[0].remedy
    assert "(lab) could not be found" in checklist(ClusterSpec(), None, "lab")[0].detail
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    [check] = checklist(ClusterSpec(), None)
    assert (check.status, check.detail) == ("fail", "No AWS credentials were found.")


def test_a_check_without_permission_warns_and_goes_on(cloud, preflight):
    cloud.arrange(denied=["servicequotas:*", "freetier:*", "pricing:*", "ec2:Describe*", "s3:*"])
    result = preflight()
    warned = {check.name for check in result.checks if check.status == "warn"}
    assert warned == {"account plan", "instance type", "quota", "network", "zone", "store", "image"}
    assert (result.plan.zone, result.plan.disk_gb) == ("us-east-1a", 200)


def test_quota_counts_other_running_instances_of_the_same_market_and_own_nodes_once(cloud, preflight):
    preflight()
    launch(cloud, "g5.2xlarge")
    launch(cloud, "g6.4xlarge", **SPOT)
    launch(cloud, "m5.large")
    launch(cloud, labels=node_labels())
    cloud.client("ec2").stop_instances(InstanceIds=[launch(cloud, "g5.12xlarge")["InstanceId"]])
    cloud.arrange(quotas={G_QUOTA: 16})
    assert "needs 8 vCPUs; your on-demand G quota in us-east-1 is 16 (8 in use)" in said(
        preflight("own-1", nodes=2), "ok"
    )
    assert "(12 in use)" in said(preflight(nodes=2), "fail")
    assert "spot G quota in us-east-1 is 384 (16 in use)" in said(preflight(spot="true"), "ok")
    cloud.arrange(quotas={G_QUOTA: 0})
    assert preflight("own-1").plan, "a cluster that is up can still be reconfigured"


@pytest.mark.parametrize(
    ("family", "login"),
    [("base", "ubuntu"), ("pytorch", "ubuntu"), ("single-cuda", "ubuntu"), ("amazon-linux", "ec2-user")],
)
def test_each_image_family_is_found_with_or_without_ssm_and_by_id(cloud, account, family, login):
    old = find_image(account, family, "x86_64")
    cloud.arrange(image_release=2)
    image = find_image(account, family, "x86_64")
    assert image.login == login and image.id != old.id
    cloud.arrange(denied=["ssm:*"])
    assert find_image(account, family, "x86_64") == find_image(account, image.id, "x86_64") == image


@pytest.mark.parametrize("preset", ["", *PRESETS])
def test_every_preset_passes_and_leaves_50_gb_beside_the_largest_known_image(cloud, preflight, preset):
    cloud.arrange(image_release=2)
    result = preflight(preset=preset)
    assert said(result, "warn") == "" and result.plan.disk_gb >= 105 + 50


def test_a_type_outside_the_table_works_from_the_api(preflight):
    plan = preflight(instanceType="gr6.4xlarge", hourlyUsd="1.5").plan
    assert (plan.machine.gpu_name, plan.machine.vcpus, plan.price.instance) == ("L4", 16, 1.5)


@pytest.mark.parametrize(
    ("config", "types", "zones", "price"),
    [
        ({}, ["g4dn.xlarge"], "abcdf", 0.526),
        ({"fallbackTypes": "g5.12xlarge,g5.xlarge,g5g.xlarge"}, ["g4dn.xlarge", "g5.xlarge"], "abcdf", 1.006),
        ({"zone": "us-east-1b"}, ["g4dn.xlarge"], "b", 0.526),
        ({"nodes": 2, "fallbackTypes": "g5.xlarge"}, ["g4dn.xlarge"], "c", 0.526),
    ],
)
def test_a_lone_spot_node_may_come_back_in_any_zone_and_of_any_like_type(preflight, config, types, zones, price):
    plan = preflight(spot="true", **config).plan
    assert (plan.instance_types, plan.price.instance) == (types, price)
    assert "".join(zone[-1] for zone in plan.subnet_zones) == zones


def test_spot_nodes_take_the_cheapest_zone_and_are_budgeted_at_their_ceiling(preflight):
    result = preflight(spot="true", nodes=2)
    assert (result.plan.zone, result.plan.price.instance) == ("us-east-1c", 0.526)
    assert "the spot price, which is now $0.210" in said(result, "ok")


def test_opening_ssh_to_everyone_warns(preflight):
    result = preflight(allowFrom="0.0.0.0/0")
    assert result.plan.allow_from == ("0.0.0.0/0",) and "internet at large" in said(result, "warn")


def test_a_given_subnet_sets_the_zone_and_a_private_one_needs_another_way_in(cloud, preflight):
    public, private = lab_subnet(cloud, public=True), lab_subnet(cloud, public=False)
    assert preflight(subnetId=public).plan.zone == "us-east-1b"
    assert "is in us-east-1b, not us-east-1a" in said(preflight(subnetId=public, zone="us-east-1a"), "fail")
    assert "access ssm" in said(preflight(subnetId=private), "fail")
    over_vpn = preflight(subnetId=private, allowFrom="10.0.0.0/8")
    assert over_vpn.plan.price.address == 0 and "no route to the internet" in said(over_vpn, "warn")


def test_nodes_that_exist_keep_their_zone_image_disk_and_fallback_type(cloud, preflight):
    preflight()
    node = launch(cloud, "g5.xlarge", node_labels(), disk_gb=222, Placement={"AvailabilityZone": "us-east-1d"})
    cloud.arrange(image_release=3)
    plan = preflight("own-1", nodes=2, fallbackTypes="g6.xlarge,g5.xlarge").plan
    assert (plan.zone, plan.image.id, plan.disk_gb) == ("us-east-1d", node["ImageId"], 222)
    assert (plan.machine.name, plan.grouped) == ("g5.xlarge", False)
    resized = preflight("own-1", instanceType="g5.2xlarge", fallbackTypes="g5.xlarge")
    assert resized.plan.machine.name == "g5.2xlarge" and "restarts the nodes" in said(resized, "warn")
    assert "fab stop && fab up" in said(preflight("own-1", spot="true"), "fail")
    cloud.client("ec2").stop_instances(InstanceIds=[node["InstanceId"]])
    assert "Changing spot deletes node0" in said(preflight("own-1", spot="true"), "warn")
    cloud.client("ec2").deregister_image(ImageId=node["ImageId"])
    assert preflight("own-1").plan.image.id == node["ImageId"]
    assert preflight("own-1", nodes=2).plan.image.id != node["ImageId"]


def test_a_nat_gateway_warns_of_its_charges_until_s3_has_an_endpoint(cloud, preflight):
    ec2, subnet = cloud.client("ec2"), lab_subnet(cloud, public=False)
    vpc = ec2.describe_subnets(SubnetIds=[subnet])["Subnets"][0]["VpcId"]
    table = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"][0]["RouteTableId"]
    gateway = ec2.create_nat_gateway(SubnetId=subnet)["NatGateway"]["NatGatewayId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", NatGatewayId=gateway)
    warned = said(preflight(subnetId=subnet, access="ssm"), "warn")
    assert "bills each GB" in warned and "under 1 MB/s" in warned
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName="com.amazonaws.us-east-1.s3", RouteTableIds=[table])
    assert "bills each GB" not in said(preflight(subnetId=subnet, access="ssm"), "warn")


def test_a_node_that_is_shutting_down_is_named(cloud, preflight):
    cloud.arrange(shutdown_seconds=300)
    cloud.client("ec2").terminate_instances(InstanceIds=[launch(cloud, labels=node_labels())["InstanceId"]])
    assert "EC2 is shutting down node0" in said(preflight("own-1"), "warn")
