"""Clusters whose nodes end behind Pulumi's back, on a pretend AWS that lingers and forgets as the real one does."""

import os
import random

import pytest
import yaml

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws import instances as aws_instances
from gpuherd.core.backends.aws import spot_nodes
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory
from tests.rehearsal.fixtures import group_sizes, instances, leftovers
from tests.rehearsal.policy import ADMINISTRATOR

pytestmark = pytest.mark.heavy
HOUR = 3600
ELSEWHERE = {"AWS_ACCESS_KEY_ID": "elsewhere"}


@pytest.fixture(autouse=True)
def second_account(cloud):
    cloud.arrange(users={"elsewhere": {"account": "999999999999", "policies": [ADMINISTRATOR]}})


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
    cloud.arrange(quotas={"L-DB2E81BA": 4}, shutdown_seconds=900)
    aws_project.up()
    cloud.client("ec2").terminate_instances(InstanceIds=[lost := instances(cloud)["node0"]["InstanceId"]])
    with aws_project.spawn("fab", "up") as up:
        waited = any("finish shutting down node0" in line for line in up.stdout)
        cloud.advance(900)
        said = up.stdout.read()
    assert waited and up.returncode == 0, said
    assert aws_project.inventory()["nodes"][0]["id"] == instances(cloud)["node0"]["InstanceId"] != lost


HISTORIES = range(int(os.environ.get("GPUHERD_AWS_HISTORIES", 1)))


def states(cloud):
    return {name: each["State"]["Name"] for name, each in instances(cloud).items()}


@pytest.mark.parametrize("seed", HISTORIES)
def test_any_history_ends_with_an_empty_account(aws_project, cloud, seed):
    chance, ec2 = random.Random(seed), cloud.client("ec2")
    nodes = chance.choice([1, 2])
    cloud.be_strict(seed)
    cloud.arrange(quotas={"L-DB2E81BA": 4 * nodes})
    aws_project.up(nodes=nodes)

    def lose():
        if alive := sorted(each["InstanceId"] for each in instances(cloud).values()):
            ec2.terminate_instances(InstanceIds=[chance.choice(alive)])

    def wait():
        cloud.advance(seconds := chance.choice([0.1, 2, 6]) * HOUR)
        assert seconds < HOUR or "running" not in states(cloud).values(), "no node here has a guard to put off its stop"

    def up():
        aws_project.fab("up")
        held = {node["id"] for node in aws_project.inventory()["nodes"]}
        assert held == {each["InstanceId"] for each in instances(cloud).values()} and len(held) == nodes
        assert "shutting-down" not in states(cloud).values()

    def stop():
        aws_project.fab("stop", "--force")
        assert "running" not in states(cloud).values()

    def start():
        whole = len(states(cloud)) == nodes and "shutting-down" not in states(cloud).values()
        aws_project.fab("start", status=0 if whole else 1)
        assert not whole or set(states(cloud).values()) == {"running"}

    steps = [lose, wait, *chance.choices([lose, wait, up, stop, start], k=4)]
    chance.shuffle(steps)
    for step in steps:
        print(step.__name__, states(cloud))
        step()
        cloud.advance(10)
    aws_project.destroy() if chance.random() < 0.5 else aws_project.fab("down", "--force")
    assert leftovers(cloud) == {}


@pytest.mark.parametrize("seed", HISTORIES)
def test_any_history_on_spot_keeps_to_its_nodes_and_ends_with_an_empty_account(aws_project, cloud, monkeypatch, seed):
    """No node has a guard, so every replacement is one that never boots."""
    chance, ec2 = random.Random(seed), cloud.client("ec2")
    nodes = 2 - seed % 2
    cloud.be_strict(seed)
    cloud.arrange(quotas={"L-3819A6DF": chance.choice([4, 40]) * nodes})
    aws_project.up(nodes=nodes, spot="true", fallbackTypes="g5.xlarge")
    backend, stopped = backend_for(Inventory.from_output(aws_project.inventory())), False
    monkeypatch.setattr(spot_nodes, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(aws_instances, "_POLL_SECONDS", 0.05)

    def charged():
        found = ec2.describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["pending", "running"]}])
        return [each["InstanceId"] for reservation in found["Reservations"] for each in reservation["Instances"]]

    def lose():
        if victims := charged():
            chance.choice([cloud.reclaim, cloud.power_off])(chance.choice(victims))

    def market():
        cloud.arrange(capacity=chance.choice([{}, {}, {"*": 0}, {"*": 1}, {"g4dn.* *": 0}, {"* us-east-1a": 0}]))

    def wait():
        nonlocal stopped
        cloud.advance(seconds := chance.choice([60, 300, HOUR]))
        stopped = stopped or seconds == HOUR

    def stop():
        nonlocal stopped
        backend.stop(print)
        stopped = True

    def start():
        nonlocal stopped
        if set(group_sizes(cloud).values()) == {0}:  # Otherwise it would wait for the lease, in real time.
            try:
                backend.start(print)
                stopped = False
                assert list(states(cloud).values()) == ["running"] * nodes
            except HerdError as error:
                assert "no spot instance" in error.cause
                stopped = True

    for step in chance.choices([lose, lose, market, wait, stop, start, start], k=25):
        print(step.__name__, states(cloud))
        step()
        cloud.advance(10)
        assert len(charged()) <= (0 if stopped else nodes)
    assert "not allowed: 999999999999" in aws_project.destroy(env=ELSEWHERE, status=None).text
    aws_project.destroy() if chance.random() < 0.5 else aws_project.fab("down", "--force")
    cloud.advance(HOUR)
    assert leftovers(cloud) == {}
