"""The graph that the Pulumi program emits, checked by the real terraform-provider-aws on the pretend AWS.

The provider waits ten seconds after each change to an instance, so several clusters go through it at once.
"""

import json

import pytest

from tests.infra.aws import terraform
from tests.rehearsal.fixtures import instances, leftovers
from tests.rehearsal.policy import ADMINISTRATOR

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

BOUNDARY = "arn:aws:iam::123456789012:policy/boundary"
CLUSTERS = {
    "plain": {"preset": "course-nmt", "gpu": "L4", "notify": "https://example.org/hook"},
    "spot": {"spot": "true", "access": "ssm", "ami": "amazon-linux", "tags": "Cost Center=a/b"},
    "efa": {"efa": "true", "instanceType": "g6.8xlarge", "nodes": 2, "permissionsBoundary": BOUNDARY},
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
    second = graph(aws_project, {**CLUSTERS, "plain": changed})
    aws_project.destroy()

    tofu.load(first)
    assert "deprecated" not in tofu.run("apply", "-auto-approve").lower()
    before = boots(cloud)
    assert len(before) == 4
    cloud.client("ec2").create_tags(Resources=[node for node, _ in before], Tags=[{"Key": "it:scanned", "Value": "1"}])
    tofu.load(second)
    planned = tofu.planned()
    assert planned["aws_instance.plain_node0"] == (["update"], {"tags", "tags_all", "volume_tags", "root_block_device"})
    assert all("plain_" in name or "_ssh_" in name for name in planned), "the others show no drift"
    tofu.run("apply", "plan")
    assert boots(cloud) == before
    tofu.run("destroy", "-auto-approve")
    assert leftovers(cloud) == {}


def test_the_real_provider_refuses_a_wrong_property_a_sold_out_zone_and_another_account(aws_project, cloud, tofu):
    resources = graph(aws_project, {"spot": CLUSTERS["spot"]})
    aws_project.destroy()
    tofu.load(json.loads(json.dumps(resources).replace("one-time", "once")))
    assert "spot_instance_type" in tofu.run("validate", status=1)

    tofu.load(resources)
    cloud.arrange(capacity={"*": 0})
    earlier = len(cloud.calls())
    said = tofu.run("apply", "-auto-approve", status=1)
    assert "InsufficientInstanceCapacity" in said, said
    assert cloud.calls()[earlier:].count("ec2:RunInstances") <= 5 and not instances(cloud)

    cloud.arrange(users={"elsewhere": {"account": "999999999999", "policies": [ADMINISTRATOR]}})
    tofu.env["AWS_ACCESS_KEY_ID"] = "elsewhere"
    assert "not allowed: 999999999999" in tofu.run("destroy", "-auto-approve", status=1)
