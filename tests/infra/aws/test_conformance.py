"""The graph that the Pulumi program emits, checked by the real terraform-provider-aws on the pretend AWS.

The provider waits ten seconds after each change to an instance, so several clusters go through it at once.
"""

import json

import pytest

from gpuherd.agent.guard.stop_schedule import emptying
from tests.infra.aws import terraform
from tests.rehearsal.fixtures import group_sizes, instances, leftovers
from tests.rehearsal.policy import ADMINISTRATOR

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

BOUNDARY = "arn:aws:iam::123456789012:policy/boundary"
CLUSTERS = {
    "plain": {"preset": "course-nmt", "gpu": "L4", "notify": "https://example.org/hook"},
    "spot": {
        "spot": "true",
        "fallbackTypes": "g5.xlarge",
        "access": "ssm",
        "ami": "amazon-linux",
        "tags": "Cost Center=a/b",
    },
    "efa": {"efa": "true", "instanceType": "g6.8xlarge", "nodes": 2, "permissionsBoundary": BOUNDARY},
    "ranks": {"spot": "true", "efa": "true", "instanceType": "g6.8xlarge", "nodes": 2},
}
PROGRAM = """
from gpuherd.infra import GpuCluster
for name, config in {!r}.items():
    GpuCluster(name, config)
"""


@pytest.fixture
def tofu(aws_project):
    terraform.install()
    return terraform.Tofu(aws_project.root / "tofu", aws_project.env)


def graph(project, clusters, **config):
    (project.folder / "__main__.py").write_text(PROGRAM.format(clusters))
    project.up(**config)
    return json.loads(project.pulumi("stack", "export", "--show-secrets").stdout)["deployment"]["resources"]


def boots(cloud):
    found = [each for group in cloud.client("ec2").describe_instances()["Reservations"] for each in group["Instances"]]
    return {(each["InstanceId"], each["LaunchTime"]) for each in found if each["State"]["Name"] == "running"}


def test_the_real_provider_applies_the_graph_takes_later_changes_in_place_and_destroys_it(aws_project, cloud, tofu):
    first = graph(aws_project, CLUSTERS, **{"aws:ignoreTags": '{"keyPrefixes": ["it:"]}'})
    cloud.arrange(address="203.0.113.99", image_release=2)
    changed = {**CLUSTERS["plain"], "budget": 50, "tags": "team=3", "diskGb": 200, "permissionsBoundary": BOUNDARY}
    on_spot = {**CLUSTERS["spot"], "tags": "team=3", "fallbackTypes": "g6.xlarge"}
    second = graph(aws_project, {**CLUSTERS, "plain": changed, "spot": on_spot})
    aws_project.destroy()

    tofu.load(first)
    assert "deprecated" not in tofu.run("apply", "-auto-approve").lower()
    assert len(boots(cloud)) == 3 and set(group_sizes(cloud).values()) == {0}, "a new group rents nothing"
    scaling = cloud.client("autoscaling")
    for group in scaling.describe_auto_scaling_groups()["AutoScalingGroups"]:
        running = len(boots(cloud))
        assert group["InstanceMaintenancePolicy"] == {"MinHealthyPercentage": 0, "MaxHealthyPercentage": 100}
        scaling.set_desired_capacity(AutoScalingGroupName=group["AutoScalingGroupName"], DesiredCapacity=1)
        scaling.execute_policy(**emptying(group["AutoScalingGroupName"]))
        assert len(boots(cloud)) == running, "the provider has not dropped the policy's 0"
        scaling.set_desired_capacity(AutoScalingGroupName=group["AutoScalingGroupName"], DesiredCapacity=1)
    before = boots(cloud)
    assert len(before) == 6
    cloud.client("ec2").create_tags(Resources=[node for node, _ in before], Tags=[{"Key": "it:scanned", "Value": "1"}])
    tofu.load(second)
    planned = tofu.planned()
    assert planned["aws_instance.plain_node0"] == (["update"], {"tags", "tags_all", "volume_tags", "root_block_device"})
    assert planned["aws_autoscaling_group.spot_node0_spot"] == (["update"], {"tag", "mixed_instances_policy"})
    drifted = [name for name in planned if not any(part in name for part in (".plain_", ".spot_", "_ssh_"))]
    assert drifted == []
    tofu.run("apply", "plan")
    assert boots(cloud) == before
    tofu.run("destroy", "-auto-approve")
    assert leftovers(cloud) == {}


def test_the_real_provider_refuses_a_wrong_property_a_sold_out_zone_and_another_account(aws_project, cloud, tofu):
    resources = graph(aws_project, {"plain": {}, "spot": CLUSTERS["spot"]})
    aws_project.destroy()
    tofu.load(json.loads(json.dumps(resources).replace("SimpleScaling", "Simple")))
    assert "policy_type" in tofu.run("validate", status=1)

    tofu.load(resources)
    cloud.arrange(capacity={"*": 0})
    earlier = len(cloud.calls())
    said = tofu.run("apply", "-auto-approve", status=1)
    assert "InsufficientInstanceCapacity" in said, said
    assert cloud.calls()[earlier:].count("ec2:RunInstances") <= 5 and not instances(cloud)

    cloud.arrange(users={"elsewhere": {"account": "999999999999", "policies": [ADMINISTRATOR]}})
    tofu.env["AWS_ACCESS_KEY_ID"] = "elsewhere"
    assert "not allowed: 999999999999" in tofu.run("destroy", "-auto-approve", status=1)
