"""An EC2 node's guard on the pretend AWS. It runs without its systemd unit, so all it can do is exit."""

import json
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from gpuherd.agent.guard import takeover
from gpuherd.agent.guard.ledger_copies import COPIES_FILE
from gpuherd.agent.guard_ec2 import POWER_OFF
from gpuherd.agent.jobs import heartbeat
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.system import disk
from tests.rehearsal.fixtures import group_sizes, instances
from tests.rehearsal.policy import uncovered
from tests.rig import until

# The node's wall clock is a day off, which must not matter.
GUARD = """
import os, sys, time
from pathlib import Path
from gpuherd.agent.guard_ec2 import serve

real, began = time.time, time.monotonic() - float(sys.argv[2])
time.time = lambda: real() - 86400
os._exit(serve(Path(sys.argv[1]), "node0", str(began), lambda: time.monotonic() - began, lambda: sys.argv[3] == "True"))
"""
pytestmark = pytest.mark.heavy
JOB = "20300101-000000-aaaa"
SET_ASIDE = 12 / 730 * 72
"""Three days of the default disk."""


class Node:
    def __init__(self, project, cloud, **config):
        project.up(**config)
        self.project, self.cloud, self.inventory = project, cloud, project.inventory()
        self.id, self.root, self.guards = instances(cloud)["node0"]["InstanceId"], project.root / "ubuntu/.gpuherd", []
        self.root.mkdir(parents=True)

    def boot(self, uptime=40, going_down=True):
        env = {
            **self.project.env,
            "HOME": str(self.root.parent),
            "GPUHERD_REGION": "us-east-1",
            "GPUHERD_STORE": self.inventory["store"],
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.cloud.metadata_url(self.id),
        }
        before = self.cloud.calls("node").count("scheduler:DeleteSchedule")
        guard = subprocess.Popen([sys.executable, "-c", GUARD, self.root, str(uptime), str(going_down)], env=env)
        self.guards.append(guard)
        until(lambda: self.cloud.calls("node").count("scheduler:DeleteSchedule") > before or guard.poll() is not None)
        return guard

    def schedules(self):
        """By purpose: what each would call, and in how many minutes."""
        api, group, found = self.cloud.client("scheduler"), f"gpuherd-{self.inventory['cluster']}", {}
        for listed in api.list_schedules(GroupName=group)["Schedules"]:
            each = api.get_schedule(GroupName=group, Name=listed["Name"])
            assert json.loads(each["Target"]["Input"]) == {"InstanceIds": [self.id]}
            when = each.get("StartDate") or datetime.fromisoformat(each["ScheduleExpression"][3:-1]).replace(tzinfo=UTC)
            action = each["Target"]["Arn"].removeprefix("arn:aws:scheduler:::aws-sdk:ec2:")
            found[listed["Name"].partition("-")[0]] = (
                action,
                pytest.approx((when.timestamp() - time.time()) / 60, abs=1.5),
            )
        return found

    def replace(self):
        """Be the machine that the group has rented next, with an empty disk."""
        self.id = instances(self.cloud)["node0"]["InstanceId"]
        disk.remove(self.root)

    def ledger(self, machine=None):
        copies = disk.read_json(self.root / COPIES_FILE).get("ledgers", {})
        return copies.get(store_keys.ledger(machine or self.id), {}).get("ledger", {})

    def finished_job(self, files):
        """As a supervisor leaves one."""
        folder, now = self.root / "jobs" / JOB, time.time()
        about = {"id": JOB, "workload": "w", "nodes": ["node0"], "submitted": now, "hourly_usd": 1, "vars": {}}
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        request = {"about": about | {"cluster": self.inventory["cluster"]}, "rank": 0, "code": "none", "checkout": "w"}
        disk.write_json(folder / "request.json", request)
        attempts = [{"began": now, "started": now, "ended": now + 1, "exit_code": 0, "hourly_usd": 1}]
        disk.write_json(
            folder / "state.json", {"state": "succeeded", "exit_code": 0, "ended": now + 1, "attempts": attempts}
        )


@pytest.fixture
def make_node(aws_project, cloud):
    made = []
    yield lambda **config: made.append(Node(aws_project, cloud, **config)) or made[0]
    for guard in (guard for node in made for guard in node.guards):
        guard.kill()
        guard.wait()


def test_the_schedules_follow_a_nodes_life_and_its_results_outlive_it(make_node, aws_project, cloud):
    node = make_node(deleteAfter="2h", keepResults="7d")
    assert node.schedules() == {"stop": ("stopInstances", 29)}, "armed before any guard has run"
    files = {"log.txt": b"hello\n", "outputs/a b/model ü.pt": bytes(range(256)) * 70_000}
    node.finished_job(files)

    # Stopped from the console.
    guard = node.boot()
    guard.send_signal(signal.SIGTERM)
    assert guard.wait() == 0
    cloud.client("ec2").stop_instances(InstanceIds=[node.id])
    assert node.schedules() == {"stop": ("stopInstances", 29), "delete": ("terminateInstances", 120)}

    # Started from the console, with ten minutes of the budget left.
    cloud.client("ec2").start_instances(InstanceIds=[node.id])
    hourly = node.inventory["hourly_usd"]
    guard = node.boot(
        uptime=(20 - SET_ASIDE - aws_project.json("cost")["spent_usd"]) / hourly * 3600 - 1200, going_down=False
    )
    assert node.schedules() == {"stop": ("stopInstances", 19)}
    guard.send_signal(signal.SIGTERM)  # Only the service is restarted.
    assert guard.wait() == 0 and "delete" not in node.schedules()

    assert node.boot(uptime=900).wait() == POWER_OFF
    cloud.client("ec2").stop_instances(InstanceIds=[node.id])
    status = aws_project.json("status")
    assert status["nodes"][0]["reason"] == "The $20 budget is used up." and 19.8 < status["spent_usd"] + SET_ASIDE < 20
    assert status["unfetched"][0]["expires"] == pytest.approx(time.time() + 7 * 86400, abs=600)
    assert "budget is used up" in aws_project.refused("fab", "start")

    aws_project.destroy()
    assert aws_project.fab("logs").stdout == "hello\n"
    aws_project.fab("fetch", env={"GPUHERD_HOME": str(aws_project.root / "another laptop")})
    assert {path: (aws_project.last_run() / "node0" / path).read_bytes() for path in files} == files
    assert uncovered(cloud.calls()) == set()


def test_a_raised_budget_touches_no_node_and_fab_start_calls_off_the_deletion(make_node, aws_project, cloud):
    node = make_node(deleteAfter="1h", budget=1)
    assert node.boot(uptime=5850).wait() == POWER_OFF
    cloud.client("ec2").stop_instances(InstanceIds=[node.id])
    assert "go on costing $12.00 a month, which the total counts" in aws_project.fab("cost").stdout
    aws_project.up(budget=10)
    assert instances(cloud)["node0"]["InstanceId"] == node.id and "delete" in node.schedules()
    aws_project.fab("start")
    assert node.schedules() == {"stop": ("stopInstances", 29)}
    aws_project.up(budget="none", idleTimeout="none")
    assert node.schedules() == {}
    assert uncovered(cloud.calls()) == set()


def test_by_default_a_stopped_node_goes_before_the_cap_unless_it_holds_an_only_copy(make_node, aws_project, cloud):
    node, ec2 = make_node(), cloud.client("ec2")
    node.finished_job({"outputs/model": b"weights"})

    def run_and_stop():
        ec2.start_instances(InstanceIds=[node.id])
        guard = node.boot()
        guard.send_signal(signal.SIGTERM)
        assert guard.wait() == 0
        ec2.stop_instances(InstanceIds=[node.id])

    (thesis := node.root.parent / "thesis.tex").write_text("the only copy")
    run_and_stop()
    assert "delete" not in node.schedules()
    said = aws_project.fab("jobs", "--stack", "test").stderr
    assert "The disk of node0 is kept" in said and "'thesis.tex'" in said and "fab down --stack test" in said
    question = aws_project.refused("fab", "down")
    assert "node0: its home folder" in question and "The nodes of the stack test may hold the only copy" in question

    thesis.unlink()
    run_and_stop()

    def days_left():
        status = aws_project.fab("status", "--json")
        seconds = json.loads(status.stdout)["nodes"][0]["seconds_until_deletion"]
        assert node.schedules()["delete"] == ("terminateInstances", seconds / 60) and not status.stderr
        return seconds / 86400

    assert 50 < days_left() < 20 / 12 * 730 / 24
    aws_project.up(budget=60)
    assert 151 < days_left() < 60 / 12 * 730 / 24
    aws_project.up(deleteAfter="none")
    assert "delete" not in node.schedules() and instances(cloud)["node0"]["InstanceId"] == node.id
    assert uncovered(cloud.calls()) == set()


def test_a_node_with_a_file_still_being_written_is_never_deleted(make_node):
    node = make_node(deleteAfter="1h")
    (node.root / "workspace").mkdir()
    with open(node.root / "workspace" / "model.pt", "wb"):
        guard = node.boot()
        guard.send_signal(signal.SIGTERM)
        assert guard.wait() == 0
    assert "delete" not in node.schedules()


def test_a_spot_node_pays_the_spot_price_is_replaced_after_a_notice_and_not_after_the_cap(
    make_node, aws_project, cloud
):
    cloud.arrange(spot_prices={"*": 0.3})  # A rise.
    node = make_node(spot="true", instanceType="g4dn.xlarge", fallbackTypes="g5.xlarge")
    first, hourly = node.id, node.inventory["hourly_usd"]
    guard = node.boot(uptime=3900)
    until(lambda: heartbeat.price_shares(node.root).spot < 1)
    spot, on_demand = (share * hourly for share in heartbeat.price_shares(node.root))
    assert 0.3 < spot < 0.33, "the disk and the address are not cheaper"
    assert on_demand - spot == pytest.approx(0.526 - 0.3) and hourly > 1, "it is not of the dearest type"

    # It has wound down once it has closed its ledger, and then leaves the end to EC2.
    cloud.notice(first)
    until(lambda: node.ledger().get("cause") == "spot")
    with pytest.raises(subprocess.TimeoutExpired):
        guard.wait(1)
    guard.send_signal(signal.SIGTERM)
    assert guard.wait() == 0 and group_sizes(cloud) == {"node0": 1} and node.ledger()["awaits_successor"]
    cloud.reclaim(first)

    node.replace()
    guard = node.boot()
    until(lambda: takeover.is_done(node.root) and node.ledger())
    assert node.ledger()["follows"] == "spot" and not node.ledger(first)["awaits_successor"]
    guard.kill()

    assert node.boot(uptime=20 / hourly * 3600).wait() == POWER_OFF
    assert group_sizes(cloud) == {"node0": 0} and not instances(cloud)
    status = aws_project.json("status")
    assert status["nodes"][0]["reason"] == "The $20 budget is used up."
    assert node.ledger(first)["spot_saved_usd"] == pytest.approx(on_demand - spot, rel=0.05)
    assert status["spot_saved_usd"] == pytest.approx(
        sum(node.ledger(each)["spot_saved_usd"] for each in (first, node.id))
    )
    assert "Spot has saved $" in aws_project.fab("status").stdout
    assert uncovered(cloud.calls()) == set()
