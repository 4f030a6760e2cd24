"""Clusters whose nodes end behind Pulumi's back, on a pretend AWS that lingers and forgets as the real one does."""

import os
import random

import pytest
import yaml

from tests.rehearsal.fixtures import instances, leftovers
from tests.rehearsal.policy import ADMINISTRATOR

pytestmark = pytest.mark.heavy
HOUR = 3600
ELSEWHERE = {"AWS_ACCESS_KEY_ID": "elsewhere"}


@pytest.fixture(autouse=True)
def second_account(cloud):
    cloud.arrange(users={"elsewhere": {"account": "999999999999", "policies": [ADMINISTRATOR]}})


def test_destroy_works_once_a_spot_request_is_forgotten_but_not_from_another_account(aws_project, cloud):
    aws_project.up(spot="true", nodes=2)
    cloud.reclaim(instances(cloud)["node1"]["InstanceId"])
    refused = aws_project.destroy(env=ELSEWHERE, status=None)
    cloud.advance(5 * HOUR)
    assert not instances(cloud), "the schedule has ended the other node, which had no guard"
    aws_project.destroy()
    assert leftovers(cloud) == {}
    assert refused.returncode and "not allowed: 999999999999" in refused.text


def test_down_works_once_a_node_is_forgotten_in_a_project_that_does_not_refresh(aws_project, cloud):
    project_file = aws_project.folder / "Pulumi.yaml"
    project_file.write_text(yaml.safe_dump({**yaml.safe_load(project_file.read_text()), "options": {}}))
    aws_project.up()
    cloud.client("ec2").terminate_instances(InstanceIds=[instances(cloud)["node0"]["InstanceId"]])
    cloud.advance(2 * HOUR)
    assert "these credentials are for 999999999999" in aws_project.refused("fab", "down", "--force", env=ELSEWHERE)
    aws_project.fab("down")
    assert leftovers(cloud) == {}


def test_up_waits_for_a_node_that_is_shutting_down_and_then_rents_within_a_quota_of_one(aws_project, cloud):
    cloud.arrange(quotas={"L-3819A6DF": 4}, shutdown_seconds=900)
    aws_project.up(spot="true")
    cloud.reclaim(lost := instances(cloud)["node0"]["InstanceId"])
    with aws_project.spawn("fab", "up") as up:
        waited = any("finish shutting down node0" in line for line in up.stdout)
        cloud.advance(900)
        said = up.stdout.read()
    assert waited and up.returncode == 0, said
    assert aws_project.inventory()["nodes"][0]["id"] == instances(cloud)["node0"]["InstanceId"] != lost


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUHERD_AWS_HISTORIES", 2))))
def test_any_history_ends_with_an_empty_account(aws_project, cloud, seed):
    chance, spot, ec2 = random.Random(seed), seed % 2 == 1, cloud.client("ec2")
    nodes = chance.choice([1, 2])
    cloud.be_strict(seed)
    cloud.arrange(quotas=dict.fromkeys(["L-3819A6DF", "L-DB2E81BA"], 4 * nodes))
    aws_project.up(nodes=nodes, spot=str(spot).lower())

    def states():
        return {name: each["State"]["Name"] for name, each in instances(cloud).items()}

    def lose():
        if alive := sorted(each["InstanceId"] for each in instances(cloud).values()):
            victim = chance.choice(alive)
            cloud.reclaim(victim) if spot and chance.random() < 0.7 else ec2.terminate_instances(InstanceIds=[victim])

    def wait():
        cloud.advance(seconds := chance.choice([0.1, 2, 6]) * HOUR)
        assert seconds < HOUR or "running" not in states().values(), "no node here has a guard to put off its stop"

    def up():
        aws_project.fab("up")
        held = {node["id"] for node in aws_project.inventory()["nodes"]}
        assert held == {each["InstanceId"] for each in instances(cloud).values()} and len(held) == nodes
        assert "shutting-down" not in states().values()

    def stop():
        aws_project.fab("stop", "--force")
        assert "running" not in states().values()

    def start():
        whole = len(states()) == nodes and "shutting-down" not in states().values()
        aws_project.fab("start", status=0 if whole else 1)
        assert not whole or set(states().values()) == {"running"}

    steps = [lose, wait, *chance.choices([lose, wait, up, *([] if spot else [stop, start])], k=4)]
    chance.shuffle(steps)
    for step in steps:
        print(step.__name__, states())
        step()
        cloud.advance(10)
    aws_project.destroy() if chance.random() < 0.5 else aws_project.fab("down", "--force")
    assert leftovers(cloud) == {}
