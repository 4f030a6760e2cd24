"""The real Pulumi engine and the real program, against the pretend AWS."""

import base64
import json
import os

import pytest

from gpuherd.agent.protocol.budget import Ledger
from gpuherd.core.ssh.agent_bundle import bundle
from tests.rehearsal.fixtures import instances, lab_subnet, leftovers, tags
from tests.rehearsal.policy import uncovered
from tests.rig import REPO

BUCKET = "gpuherd-123456789012-us-east-1"


def rules(cloud, instance):
    group = instance["SecurityGroups"][0]["GroupId"]
    found = cloud.client("ec2").describe_security_group_rules(Filters=[{"Name": "group-id", "Values": [group]}])
    return {
        ("out" if rule["IsEgress"] else "in", rule["IpProtocol"], rule.get("CidrIpv4", "peers"))
        for rule in found["SecurityGroupRules"]
    }


def attribute(cloud, instance, name):
    reply = cloud.client("ec2").describe_instance_attribute(InstanceId=instance["InstanceId"], Attribute=name)
    return reply[name[0].upper() + name[1:]]["Value"]


def user_data(cloud, instance):
    return base64.b64decode(attribute(cloud, instance, "userData")).decode()


def node_policy(cloud, cluster):
    reply = cloud.client("iam").get_role_policy(RoleName=f"gpuherd-{cluster}-node", PolicyName="gpuherd")
    return reply["PolicyDocument"]["Statement"]


def boots(cloud):
    """Changes when a node is replaced or restarted."""
    return {name: (each["InstanceId"], each["LaunchTime"]) for name, each in instances(cloud).items()}


@pytest.mark.checkpoints
def test_a_cluster_comes_up_locked_down_and_leaves_only_the_bucket(aws_project, cloud):
    said = aws_project.up(nodes=2, instanceType="g5.xlarge", tags="course=nlp", keepResults="7d").text
    assert said.count("$2.05 an hour, $49.32 a day") == said.count("$20 budget buys 8.8 hours") == 1
    inventory, nodes, made = aws_project.inventory(), instances(cloud), leftovers(cloud)
    cluster = inventory["cluster"]
    assert inventory["store"] == f"s3://{BUCKET}/{cluster}"
    assert inventory["hourly_usd"] == pytest.approx(2 * (1.006 + 150 * 0.08 / 730 + 0.005))
    assert [(node["name"], node["host"], node["user"]) for node in inventory["nodes"]] == [
        (name, nodes[name]["PublicIpAddress"], "ubuntu") for name in ("node0", "node1")
    ]
    for node in nodes.values():
        assert (node["InstanceType"], node["MetadataOptions"]["HttpTokens"]) == ("g5.xlarge", "required")
        assert node["Placement"]["GroupName"] == made["placements"][0]["GroupName"]
        assert attribute(cloud, node, "instanceInitiatedShutdownBehavior") == "stop"
        assert rules(cloud, node) == {
            ("in", "tcp", "203.0.113.7/32"),
            ("in", "-1", "peers"),
            ("out", "-1", "peers"),
            ("out", "-1", "0.0.0.0/0"),
        }
    assert [(disk["Encrypted"], disk["VolumeType"], disk["Size"]) for disk in made["volumes"]] == [
        (True, "gp3", 150)
    ] * 2
    assert not cloud.client("ec2").describe_nat_gateways()["NatGateways"]
    ours = {
        "gpuherd:cluster": cluster,
        "gpuherd:stack": "gpuherd/test",
        "gpuherd:owner": "user/moto",
        "course": "nlp",
    }
    for kind in (
        "instances",
        "volumes",
        "vpcs",
        "subnets",
        "gateways",
        "groups",
        "keys",
        "placements",
        "roles",
    ):
        assert all(ours.items() <= tags(each).items() for each in made[kind]), kind

    secret = (aws_project.home / "keys" / "id_ed25519").read_text().splitlines()[3]
    state = aws_project.pulumi("stack", "export", "--show-secrets").stdout
    assert secret not in state + user_data(cloud, nodes["node0"]) and "PRIVATE KEY" not in state
    resources = json.loads(state)["deployment"]["resources"]
    needs = next(each["dependencies"] for each in resources if each["urn"].endswith("node0"))
    last_save = {"way-out", "link-us-east-1a", "to-internet", "node-policy", "scheduler-policy", "agent"}
    assert last_save <= {urn.rpartition("::gpuherd-")[2] for urn in needs}

    statements = node_policy(cloud, cluster)
    assert all(cluster in json.dumps(each) for each in statements)
    writable = next(each["Resource"] for each in statements if "s3:PutObject" in each["Action"])
    assert writable == [f"arn:aws:s3:::{BUCKET}/{cluster}/{part}/*" for part in ("nodes", "results")]
    s3 = cloud.client("s3")
    assert s3.get_object(Bucket=BUCKET, Key=f"{cluster}/config/agent.zip")["Body"].read()[:30] == bundle()[:30]

    aws_project.destroy()
    assert leftovers(cloud) == {}
    expiry = [rule for rule in s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"] if "Expiration" in rule]
    assert [(rule["Filter"]["Prefix"], rule["Expiration"]["Days"]) for rule in expiry] == [(f"{cluster}/results/", 7)]
    assert uncovered(cloud.calls()) == set()


@pytest.mark.heavy
def test_no_later_run_replaces_or_restarts_a_node(aws_project, cloud):
    aws_project.up()
    first, node0 = boots(cloud), instances(cloud)["node0"]

    cloud.arrange(image_release=2, quotas={"L-DB2E81BA": 4})
    aws_project.pulumi("preview", "--expect-no-changes")

    # Stopped from the console, then a laptop with another key, address and default region adds a node.
    cloud.client("ec2").stop_instances(InstanceIds=[node0["InstanceId"]])
    cloud.arrange(address="203.0.113.99", quotas={"L-DB2E81BA": 8})
    aws_project.configure(nodes=2, budget=50, tags="team=3")
    laptop = {"GPUHERD_HOME": str(aws_project.root / "second laptop"), "AWS_REGION": "eu-west-1"}
    aws_project.pulumi("up", "--yes", "--skip-preview", "--refresh", env=laptop)
    nodes = instances(cloud)
    assert boots(cloud)["node0"] == first["node0"] and nodes["node0"]["State"]["Name"] == "stopped"
    assert (nodes["node1"]["ImageId"], nodes["node1"]["SubnetId"]) == (node0["ImageId"], node0["SubnetId"])
    assert {source for way, protocol, source in rules(cloud, node0) if protocol == "tcp"} == {"203.0.113.99/32"}
    assert tags(nodes["node0"])["team"] == "3"

    before = boots(cloud)
    aws_project.configure(instanceType="p3.2xlarge")
    assert "p3.2xlarge is retired" in aws_project.refused("pulumi", "up", "--yes", "--skip-preview")
    assert boots(cloud) == before


@pytest.mark.heavy
def test_neither_destroy_nor_a_change_of_config_deletes_an_only_copy_but_down_force_does(aws_project, cloud):
    aws_project.up(nodes=2)
    inventory, s3 = aws_project.inventory(), cloud.client("s3")
    ledger = {"node": "node1", "first": 0, "boot": "b", "running": False, "cause": "lost"}
    key = f"{inventory['cluster']}/nodes/ledgers/{inventory['nodes'][1]['id']}.json"
    s3.put_object(Bucket=BUCKET, Key=key, Body=json.dumps(Ledger(**ledger)._asdict()))
    before = {name: each["InstanceId"] for name, each in instances(cloud).items()}
    said = aws_project.destroy(status=255).text
    assert "node1 is kept" in said and "fab down --force --stack test" in said
    assert {each["State"]["Name"] for each in instances(cloud).values()} <= {"stopping", "stopped"}
    aws_project.configure(ami="amazon-linux")
    assert "node1 is kept" in aws_project.pulumi("up", "--yes", "--skip-preview", status=255).text
    assert instances(cloud)["node1"]["InstanceId"] == before["node1"]
    aws_project.fab("down", "--force", "--yes")
    assert leftovers(cloud) == {}


def test_a_refusal_rents_nothing(aws_project, cloud):
    cloud.arrange(quotas={"L-DB2E81BA": 8})
    aws_project.configure(instanceType="g5.12xlarge", nodes=2)
    said = aws_project.refused("pulumi", "up", "--yes", "--skip-preview")
    assert "g5.12xlarge x 2 needs 96 vCPUs; your on-demand G quota in us-east-1 is 8 (0 in use)." in said
    assert "fab quota --request" in said
    assert leftovers(cloud) == {} and not cloud.client("s3").list_buckets()["Buckets"]


@pytest.mark.heavy
def test_spot_efa_and_ssm_fit_into_a_subnet_that_someone_else_runs(aws_project, cloud):
    subnet = lab_subnet(cloud, public=True)
    theirs = leftovers(cloud).keys()
    aws_project.up(
        instanceType="g5.8xlarge", spot="true", efa="true", access="ssm", ami="amazon-linux", subnetId=subnet
    )
    node, inventory = instances(cloud)["node0"], aws_project.inventory()
    assert (node["SubnetId"], node["InstanceLifecycle"]) == (subnet, "spot")
    assert node["NetworkInterfaces"][0]["InterfaceType"] == "efa" and node["PublicIpAddress"]
    assert attribute(cloud, node, "instanceInitiatedShutdownBehavior") == "terminate"
    assert {source for way, _, source in rules(cloud, node) if way == "in"} == {"peers"}
    assert "ssmmessages:OpenDataChannel" in node_policy(cloud, inventory["cluster"])[-1]["Action"]
    assert (inventory["nodes"][0]["user"], inventory["nodes"][0]["host"]) == ("ec2-user", node["InstanceId"])
    aws_project.destroy()
    assert leftovers(cloud).keys() == theirs
    assert uncovered(cloud.calls()) == set()


@pytest.mark.heavy
def test_another_image_family_or_zone_replaces_the_nodes_after_a_warning(aws_project, cloud):
    aws_project.up(nodes=2, instanceType="g5.8xlarge", efa="true", spot="true")
    aws_project.pulumi("preview", "--refresh", "--expect-no-changes")
    assert "Changing ami deletes node0, node1" in aws_project.up(ami="amazon-linux").text
    for node in instances(cloud).values():
        image = cloud.client("ec2").describe_images(ImageIds=[node["ImageId"]])["Images"][0]
        assert "Amazon Linux" in image["Name"] and "name: ec2-user" in user_data(cloud, node)
    assert "Changing zone deletes" in aws_project.up(zone="us-east-1d").text
    assert [node["Placement"]["AvailabilityZone"] for node in instances(cloud).values()] == ["us-east-1d"] * 2
    aws_project.destroy()
    assert leftovers(cloud) == {}


@pytest.mark.heavy
def test_a_live_cluster_survives_what_cannot_be_done_to_it(aws_project, cloud):
    aws_project.up(region="eu-west-1")
    before = instances(cloud, "eu-west-1")
    for config, denied, expected in [
        ({"region": "us-west-2"}, [], "cannot move to us-west-2"),
        ({"region": "", "diskGb": 100}, [], "cannot shrink from 150 GB"),
        ({"diskGb": ""}, ["s3:GetLifecycleConfiguration"], "Could not prepare the bucket"),
        ({"aws:accessKey": "other"}, [], "cannot use aws:accessKey"),
    ]:
        aws_project.configure(**config)
        cloud.arrange(denied=denied)
        assert expected in aws_project.refused("pulumi", "up", "--yes", "--skip-preview")
        assert instances(cloud, "eu-west-1") == before
    aws_project.destroy()
    assert leftovers(cloud, "eu-west-1") == {}


@pytest.mark.heavy
def test_a_rehearsal_uses_the_config_of_the_selected_stack_and_not_its_state(project, tmp_path):
    project.pulumi("login", project.env.pop("PULUMI_BACKEND_URL"))
    project.configure(instanceType="g6.xlarge")
    config = (project.folder / "Pulumi.test.yaml").read_bytes()
    script = "pulumi config set nodes 3 && pulumi preview && pulumi stack init other; exit 7"
    (tmp_path / ".bashrc").write_text("PATH=/usr/bin:/bin\n")
    shell = ["setsid", "--wait", REPO / "scripts" / "rehearse-aws", "bash", "-ic", script]
    said = project.run(*shell, env={"HOME": str(tmp_path)}, status=7).text
    assert "g6.xlarge x 3 costs" in said
    assert (project.folder / "Pulumi.test.yaml").read_bytes() == config
    assert [(each["name"], each["current"]) for each in json.loads(project.pulumi("stack", "ls", "--json").stdout)] == [
        ("test", True)
    ]


def test_the_stand_in_plugin_refuses_any_endpoint_but_loopback(aws_project):
    if os.environ.get("GPUHERD_REAL_PLUGIN"):
        pytest.skip("the real plugin is in use")
    assert "127.0.0.1" in aws_project.refused("pulumi-resource-aws", env={"AWS_ENDPOINT_URL": ""})
