"""No test here opens a connection to a node: a route is only a description."""

import json
import time

import pytest

from gpuherd.agent import boot
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import aws_client
from gpuherd.core.backends.aws import host_keys
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.bucket import prepare_store
from gpuherd.core.backends.aws.planning.images import find_image
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.keys import client_public_key, ensure_key
from tests.rehearsal.fixtures import instances, launch, node_labels

STORE = "s3://gpuherd-123456789012-us-east-1/own-1"
READY = {"stage": "ready", "driver_problem": ""}


@pytest.fixture
def make_backend(cloud, account, monkeypatch):
    for pause in ("_POLL_SECONDS", "_SECOND_LOOK_SECONDS"):
        monkeypatch.setattr(f"gpuherd.core.backends.aws.backend.{pause}", 0.01)

    def make(launched_with=None, **facts):
        find_image(account, "base", "x86_64")
        prepare_store(account, "own-1", None, {})
        made = launch(cloud, labels=node_labels(), **(launched_with or {}))
        node = Node(name="node0", host="old", port=22, user="ubuntu", private_address="10.0.0.4", id=made["InstanceId"])
        defaults = {
            "account_id": "123456789012",
            "profile": None,
            "instance_type": "g4dn.xlarge",
            "zone": "us-east-1a",
            "disk_gb": 150,
            "disk_hourly_usd": 0.01,
            "spot": False,
            "efa": False,
            "access": "ssh",
            "public": True,
            "allow_from": ["203.0.113.7/32"],
            "follows_caller": True,
        }
        common = {"backend": "aws", "hourly_usd": 1, "cluster": "own-1", "store": STORE, "region": "us-east-1"}
        backend = backend_for(Inventory(**common, nodes=[node], aws=defaults | facts))
        backend.account = account
        return backend

    return make


@pytest.fixture
def doorman_of(tmp_path, monkeypatch):
    """The agent's real code as the node's side, with the pretend AWS taken for the real one."""
    monkeypatch.setattr(Account, "stand_in", None)
    monkeypatch.setattr(host_keys, "_POLL_SECONDS", 0)

    def make(backend, key="host"):
        (tmp_path / f"{key}.pub").write_text(ensure_key(tmp_path / key) + " root@node\n")
        store = aws_client.S3Store(aws_client.Client("us-east-1"), STORE)
        return boot.BootReporter(store, backend.inventory.nodes[0].id, tmp_path, tmp_path / f"{key}.pub")

    return make


def route(backend, *steps):
    """Each line of progress lets the node take its next step."""
    lines, remaining = [], list(steps)

    def progress(line):
        lines.append(line)
        if remaining:
            remaining.pop(0)()

    return backend.route(backend.live_nodes()[0].node, progress), lines


def test_nothing_is_ever_routed_to_a_stand_ins_address(make_backend, monkeypatch):
    with pytest.raises(HerdError, match="not a real machine"):
        route(make_backend())
    monkeypatch.setenv("AWS_ENDPOINT_URL_EC2", "http://127.0.0.1:9")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert Account().stand_in == "http://127.0.0.1:9"
    monkeypatch.delenv("AWS_ENDPOINT_URL_EC2")
    assert Account().stand_in is None


def test_the_first_route_waits_for_each_stage_and_pins_the_published_key(make_backend, doorman_of, tmp_path):
    backend = make_backend()
    doorman = doorman_of(backend)
    stages = [{"stage": "cloud-init"}, {"stage": "GPU driver"}, READY | {"driver_problem": "mismatch"}]
    way, lines = route(backend, *(lambda stage=stage: doorman.report(stage) for stage in stages))
    assert [line.partition(" (")[0] for line in lines] == [
        "node0: waiting for the system to start",
        "node0: waiting for cloud-init to start",
        "node0: waiting for GPU driver to start",
        "node0: the GPU driver did not come up: mismatch",
    ]
    instance = backend.inventory.nodes[0].id
    assert (way.options["HostKeyAlias"], way.options["StrictHostKeyChecking"]) == (instance, "yes")
    with open(json.loads(way.options["UserKnownHostsFile"])) as pinned:
        assert pinned.read() == f"{instance} {ensure_key(tmp_path / 'host')}\n"

    doorman_of(backend, key="another").report(READY)
    with pytest.raises(HerdError, match="not the one it had before"):
        route(backend)


def test_a_second_laptop_is_admitted_beside_the_first(make_backend, doorman_of, tmp_path, monkeypatch):
    backend, keys = make_backend(), []
    doorman = doorman_of(backend)
    for laptop in ("first", "second"):
        monkeypatch.setenv("GPUHERD_HOME", str(tmp_path / laptop))
        _, lines = route(backend, lambda: doorman.report(READY))
        keys.append(client_public_key())
    assert "admit this machine's key" in lines[0]
    assert (tmp_path / ".ssh" / "authorized_keys").read_text().splitlines() == keys


def test_after_a_restart_the_address_is_new_and_the_last_boots_record_does_not_count(
    make_backend, doorman_of, monkeypatch
):
    backend = make_backend()
    first, _ = route(backend, lambda: doorman_of(backend).report(READY))
    backend.stop(print)
    assert [(live.state, live.reason) for live in backend.live_nodes()] == [
        ("stopped", "by request, through the AWS API or console")
    ]
    time.sleep(1)  # S3 keeps whole seconds.
    backend.start(print)
    second, lines = route(backend, lambda: doorman_of(backend).report(READY))
    assert len(lines) == 1 and second.destination != first.destination


def test_a_node_that_never_reports_names_its_console(make_backend, doorman_of, monkeypatch):
    monkeypatch.setattr(host_keys, "BOOT_SECONDS", 0)
    with pytest.raises(HerdError, match="get-console-output"):
        route(make_backend())


def test_ssm_goes_through_session_manager(make_backend, doorman_of, tmp_path, monkeypatch):
    backend = make_backend(access="ssm")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(HerdError, match="needs aws and session-manager-plugin"):
        route(backend)
    for name in ("aws", "session-manager-plugin"):
        (tmp_path / name).touch(mode=0o755)
    way, _ = route(backend, lambda: doorman_of(backend).report(READY))
    assert way.options["ProxyCommand"] == (
        f"aws ssm start-session --region us-east-1 --target {way.destination} "
        "--document-name AWS-StartSSHSession --parameters portNumber=22"
    )


def test_a_release_s_spot_node_is_never_stopped_and_a_terminated_node_is_gone(make_backend, cloud):
    backend = make_backend({"InstanceMarketOptions": {"MarketType": "spot"}}, spot=True)
    with pytest.raises(HerdError, match="an earlier gpuherd rented cannot be stopped"):
        backend.stop(print)
    assert backend.live_nodes()[0].state == "running"
    cloud.client("ec2").terminate_instances(InstanceIds=[backend.inventory.nodes[0].id])
    assert backend.live_nodes()[0].state == "gone"
    with pytest.raises(HerdError, match="fab up"):
        backend.start(print)


def test_another_accounts_credentials_are_not_taken_for_a_lost_cluster(make_backend, cloud):
    backend = make_backend(account_id="999999999999")
    cloud.reset()
    with pytest.raises(HerdError, match="in account 999999999999"):
        backend.live_nodes()


@pytest.mark.parametrize(
    ("address", "facts", "expected"),
    [
        (
            "203.0.113.9",
            {},
            "Your address has changed to 203.0.113.9, and SSH is open to 203.0.113.7/32 only. Run: pulumi up",
        ),
        ("203.0.113.9", {"follows_caller": False}, "allowFrom 203.0.113.7/32,203.0.113.9 && pulumi up"),
        ("203.0.113.9", {"allow_from": ["203.0.113.0/24"]}, "If port 22 is blocked"),
        ("", {}, "offline"),
    ],
)
def test_a_time_out_says_when_the_callers_address_has_changed(make_backend, cloud, address, facts, expected):
    backend = make_backend(**facts)
    cloud.arrange(address=address)
    assert expected in backend.unreachable_remedy(backend.inventory.nodes[0])


def test_efa_is_asked_for_only_where_there_is_one(make_backend):
    assert make_backend().job_variables() == {"NCCL_SOCKET_IFNAME": "^docker,lo,veth"}
    assert make_backend(efa=True).job_variables()["FI_PROVIDER"] == "efa"


def test_a_stale_reading_is_not_taken_for_a_node_that_is_off_or_has_stopped_again(make_backend, cloud):
    backend, ec2 = make_backend(), cloud.client("ec2")
    ids = {"InstanceIds": [backend.inventory.nodes[0].id]}
    backend.stop(print)
    ec2.start_instances(**ids)
    cloud.arrange(stale=1)
    backend.stop(print)
    assert instances(cloud)["node0"]["State"]["Name"] == "stopped"
    backend.start(print)
    assert instances(cloud)["node0"]["State"]["Name"] == "running"


def test_a_start_that_fails_between_two_readings_is_reported_at_once(make_backend, cloud):
    backend = make_backend()
    backend.stop(print)
    cloud.arrange(launch_failure="Client.InternalError: Client error on launch")
    with pytest.raises(HerdError, match=r"(?s)node0 stopped again: Client\.InternalError.*KMS key"):
        backend.start(print)
