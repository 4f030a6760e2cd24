"""The user data under real cloud-init and systemd. Only the QEMU guest is ever powered off.

GPUHERD_VM_RELEASE chooses the guest's Debian: bookworm (systemd 252, the default), trixie (257) or a later one.
"""

import os
from contextlib import ExitStack, closing

import pytest

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.store import objects
from tests.infra.aws.virtual_image import image
from tests.infra.aws.virtual_node import VirtualNode

RELEASE = os.environ.get("GPUHERD_VM_RELEASE", "bookworm")
NEEDS = "set GPUHERD_VM=1, as root on Debian with qemu-system-x86, mmdebstrap, e2fsprogs and netcat-openbsd"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(os.environ.get("GPUHERD_VM") != "1", reason=f"boots a virtual machine: {NEEDS}"),
    pytest.mark.timeout(2400),
]

# Saving takes longer than the five seconds that the unit leaves to what was started by hand, and than Docker's ten.
TRAIN = """
trap 'sleep 15; echo weights >"$OUTPUT_DIR/model.pt"; exit' TERM
echo training
sleep infinity &
wait
"""
IMPORT_BASH = (
    "tar -ch /bin/bash /bin/sleep $(ldd /bin/bash | grep -o '/[^ ]*') | sudo docker import - bash && "
    "sudo usermod -aG docker $USER"
)


@pytest.fixture
def make_node(aws_project, cloud):
    def make(*packages):
        disk = image(RELEASE, *packages)
        aws_project.up()
        node = made.enter_context(closing(VirtualNode(aws_project, cloud, disk)))
        node.boot()
        return node

    with ExitStack() as made:
        yield make


def train(node, more=""):
    """A job that is under way, in a session that has logged out."""
    job = node.detach(node.project.workload("train", f"run: exec bash train.sh\n{more}", {"train.sh": TRAIN}))
    assert node.wait_for(lambda: node.mirrored(job).get("log.txt")) == b"training\n"
    node.wait_for(lambda: node.ssh("systemctl list-units --no-legend --state=abandoned 'session-*.scope'"))
    return job


def assert_saved(node, job, cause, reason):
    record, ledger = node.record(job), node.ledger()
    assert node.mirrored(job).get("outputs/model.pt") == b"weights\n", record["state"]
    assert (record["state"]["state"], record["state"]["reason"], record["complete"]) == ("interrupted", reason, True)
    assert (ledger["running"], ledger["cause"]) == (False, cause)


def test_a_job_outlives_a_restart_of_the_guard_and_saves_at_the_power_button_and_at_the_cap(make_node):
    node = make_node()
    record = objects.read(node.store, store_keys.boot_record(node.id))
    assert record["host_key"].split() == node.ssh("cat /etc/ssh/ssh_host_ed25519_key.pub").split()[:2]
    job = train(node)

    node.ssh("sudo systemctl restart gpuherd-guard")
    before = node.ledger()
    node.wait_for(lambda: node.ledger()["clock"] > before["clock"])
    assert node.record(job)["state"]["state"] == "running"
    assert "stop.json" not in node.ssh(f"ls .gpuherd/jobs/{job}").split()

    node.press_power_button()
    node.wait_until_off()
    assert_saved(node, job, "shutdown", "The node was shut down.")
    first = node.ledger()

    node.boot()
    second = node.ledger()
    assert second["running"] and second["first"] == first["first"]
    assert second["seconds"] == pytest.approx(first["seconds"] + second["clock"])

    job = train(node)
    node.project.up(budget=0.02)
    node.wait_until_off()
    assert_saved(node, job, "budget", "The $0.02 budget is used up.")


def test_the_ledger_is_closed_at_the_power_button_with_nobody_logged_in(make_node):
    node = make_node()
    node.press_power_button()
    node.wait_until_off()
    assert (node.ledger()["running"], node.ledger()["cause"]) == (False, "shutdown")


def test_a_job_in_a_container_saves_at_the_power_button(make_node):
    node = make_node("docker.io", *(["docker-cli"] if RELEASE != "bookworm" else []))
    node.ssh(IMPORT_BASH)
    job = train(node, "environment: {docker: bash}")
    node.press_power_button()
    node.wait_until_off()
    assert_saved(node, job, "shutdown", "The node was shut down.")
