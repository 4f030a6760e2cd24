"""Smoke tests that rent real machines. They run only with GPUHERD_SPEND_REAL_MONEY=1.

Their three budgets come to $1.30. They need credentials and a G quota of 4 vCPUs, on demand and spot, and leave the
results bucket behind, with contents that expire in a day. Run them with the published policy alone, and with -s.
"""

import os
import re
import time

import pytest

from gpuherd.core.backends.aws import stop_schedule
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.instances import describe_instances
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory
from tests.rig import until

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        os.environ.get("GPUHERD_SPEND_REAL_MONEY") != "1",
        reason="rents real GPUs for about a dollar; set GPUHERD_SPEND_REAL_MONEY=1 to run it",
    ),
]
DISKS = """\
run: |
  echo "first line at $(date +%s.%N)"
  nvidia-smi --list-gpus
  echo "cache in $CACHE_DIR"
  for folder in "$CACHE_DIR" "$OUTPUT_DIR"; do
    dd if=/dev/zero of="$folder/probe" bs=1M count=1024 oflag=direct 2>&1 | tail -1; rm "$folder/probe"
  done
"""
COUNTER = """\
run: |
  echo "cache in $CACHE_DIR"
  step=$(cat "$OUTPUT_DIR/step" 2>/dev/null || echo 0); echo "from step $step"
  while [ "$step" -lt 240 ]; do sleep 1; step=$((step + 1)); echo "$step" > "$OUTPUT_DIR/step"; done
"""


@pytest.fixture
def real(project):
    fences = ("AWS_", "GPUHERD_ADDRESS_URL", "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION")
    project.env = {name: value for name, value in project.env.items() if not name.startswith(fences)}
    project.env |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    print(f"If this is cut short, the stack's state is at {project.env['PULUMI_BACKEND_URL']}")
    yield project
    project.destroy()
    assert [each for each in project.json("audit", status=None)["found"] if each["verdict"] == "orphan"] == []


def print_phases(real, began, up):
    """Of the last job, for a `fab up` that ran between those two times. This machine's clock has to be right."""
    inventory, job = real.inventory(), real.last_job()
    (instance,) = describe_instances(Account(inventory["region"]), {"instance-id": inventory["nodes"][0]["id"]})
    ends = {
        "preflight, network and roles": instance["LaunchTime"].timestamp(),
        "the rest of up": up,
        "boot, driver and upload": job["attempts"][0]["began"],
        "set-up": job["attempts"][0]["started"],
        "start of the script": float(re.search(r"first line at ([\d.]+)", real.log())[1]),
    }
    for (phase, end), start in zip(ends.items(), [began, *ends.values()], strict=False):
        print(f"{end - start:6.1f} s  {phase}")


@pytest.mark.timeout(3600)
def test_a_job_runs_on_a_real_gpu_with_its_cache_on_nvme_before_and_after_a_stop(real):
    hook = {"notify": url} if (url := os.environ.get("GPUHERD_REAL_HOOK")) else {}
    real.configure(gpu="T4", budget=0.5, idleTimeout="15m", keepResults="1d", **hook)
    job = real.workload("smoke", DISKS)

    def deploy():
        print(said := real.fab("deploy", job).text)
        assert "Tesla T4" in said and "cache in /opt/dlami/nvme/" in said

    assert any(room["can_launch"] for room in real.json("quota", "--regions"))
    began, said, up = time.time(), real.fab("up").text, time.time()
    assert "AWS's price list" in said and "no schedule would stop it" not in said
    deploy()
    print_phases(real, began, up)
    real.pulumi("preview", "--expect-no-changes")
    instance = real.inventory()["nodes"][0]["id"]
    real.fab("stop")
    real.pulumi("up", "--yes")
    assert real.inventory()["nodes"][0]["id"] == instance
    real.fab("start")
    deploy()


@pytest.mark.timeout(2 * 3600)
def test_a_spot_job_goes_on_with_no_client_and_its_group_is_emptied_by_the_guard_and_by_the_lease(real):
    real.configure(spot="true", budget=0.5, idleTimeout="5m", keepResults="1d")
    real.fab("up")
    backend = backend_for(Inventory.from_output(real.inventory()))

    def timed(what, condition):
        def look():
            found = describe_instances(backend.account, {"tag:gpuherd:cluster": backend.inventory.cluster})
            assert sum(each["State"]["Name"] in ("pending", "running") for each in found) <= 1, "two are charged for"
            return condition(backend.live_nodes()[0])

        began = time.monotonic()
        until(look, 1500)
        print(f"{time.monotonic() - began:6.0f} s  {what}")

    job = real.detach(real.workload("counter", COUNTER))
    until(lambda: "from step 0" in real.fab("logs", "--job", job).text, 600)
    time.sleep(90)
    first = backend.live_nodes()[0].node.id
    backend.account.call("ec2", "terminate_instances", InstanceIds=[first])
    timed("from a loss to a running replacement", lambda now: now.state == "running" and now.node.id != first)
    print(said := real.fab("wait", "--job", job).text)
    assert re.search("from step [1-9]", said) and "cache in /opt/dlami/nvme/" in said
    real.pulumi("preview", "--expect-no-changes")

    timed("until the idle guard has emptied the group", lambda now: now.state != "running")
    timed("from size 0 to the end of the charges", lambda now: now.state == "stopped")
    status = real.json("status")
    assert "idle" in status["nodes"][0]["reason"]
    print(f"The ledger has ${status['spent_usd']:.4f}. Compare it with tomorrow's bill.")

    real.fab("start")
    until(lambda: not real.json("status")["nodes"][0]["guard_silent"], 600)
    time.sleep(15)  # The guard has set its lease, and leaves that alone for some minutes.
    stop_schedule.lease(backend.store(), backend.inventory.guarded._replace(budget=0.0001), ["node0"])
    timed("from the end of a lease to size 0", lambda now: now.state != "running")
    timed("from size 0 to the end of the charges", lambda now: now.state == "stopped")
    assert "idle" not in real.json("status")["nodes"][0]["reason"], "it was the guard, and not the lease"


@pytest.mark.timeout(4 * 3600)
def test_a_node_is_replaced_while_it_shuts_down_and_destroy_works_once_ec2_has_forgotten_it(real):
    """Nearly all of its three hours are a wait in which nothing is rented."""
    real.configure(budget=0.3, keepResults="1d")
    real.fab("up")
    account = Account(real.inventory()["region"])

    def end_the_node():
        node = real.inventory()["nodes"][0]["id"]
        account.call("ec2", "terminate_instances", InstanceIds=[node])
        return node

    first = end_the_node()
    real.fab("up")
    second = end_the_node()
    assert second != first
    time.sleep(2.5 * 3600)
    assert describe_instances(account, {"instance-id": second}) == []
