"""Smoke tests that rent real machines. They run only with GPUHERD_SPEND_REAL_MONEY=1.

Their two budgets come to $0.90. They need credentials and a G quota of 4 vCPUs, on demand and spot, and leave the
results bucket behind, with contents that expire in a day. Run them with the published policy alone, and with -s.
"""

import os
import time

import pytest

from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.instances import describe_instances

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        os.environ.get("GPUHERD_SPEND_REAL_MONEY") != "1",
        reason="rents real GPUs for under a dollar; set GPUHERD_SPEND_REAL_MONEY=1 to run it",
    ),
]
DISKS = """\
run: |
  nvidia-smi --list-gpus
  echo "cache in $CACHE_DIR"
  for folder in "$CACHE_DIR" "$OUTPUT_DIR"; do
    dd if=/dev/zero of="$folder/probe" bs=1M count=1024 oflag=direct 2>&1 | tail -1; rm "$folder/probe"
  done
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


@pytest.mark.timeout(3600)
def test_a_job_runs_on_a_real_gpu_with_its_cache_on_nvme_before_and_after_a_stop(real):
    hook = {"notify": url} if (url := os.environ.get("GPUHERD_REAL_HOOK")) else {}
    real.configure(gpu="T4", budget=0.5, idleTimeout="15m", keepResults="1d", **hook)
    job = real.workload("smoke", DISKS)

    def deploy():
        print(said := real.fab("deploy", job).text)
        assert "Tesla T4" in said and "cache in /opt/dlami/nvme/" in said

    assert any(room["can_launch"] for room in real.json("quota", "--regions"))
    said = real.fab("up").text
    assert "AWS's price list" in said and "no schedule would stop it" not in said
    deploy()
    real.pulumi("preview", "--expect-no-changes")
    instance = real.inventory()["nodes"][0]["id"]
    real.fab("stop")
    real.pulumi("up", "--yes")
    assert real.inventory()["nodes"][0]["id"] == instance
    real.fab("start")
    deploy()


@pytest.mark.timeout(6 * 3600)
def test_a_spot_node_is_replaced_while_it_shuts_down_and_destroy_works_once_ec2_has_forgotten_it(real):
    """Nearly all of its five hours are a wait in which nothing is rented."""
    real.configure(spot="true", budget=0.4, keepResults="1d")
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
    time.sleep(4.5 * 3600)
    assert describe_instances(account, {"instance-id": second}) == []
