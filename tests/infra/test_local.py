"""The local backend and config checking, under the real Pulumi engine."""

import shutil
import socket
from pathlib import Path

import pytest

from tests.rig import alive, mentioning, until


def test_a_cluster_comes_up_grows_and_leaves_nothing_behind(project):
    said = project.up(backend="local").stdout
    assert 'next: "fab deploy gpu-check --stack test"' in said and "inventory" not in said
    assert len([line for line in said.splitlines() if not line.startswith("@ ")]) <= 25  # Those only mark time.
    (first,) = project.inventory()["nodes"]
    project.pulumi("preview", "--expect-no-changes")
    project.up(nodes=2)
    inventory = project.inventory()
    assert (inventory["version"], inventory["backend"], inventory["hourly_usd"]) == (1, "local", 0)
    assert inventory["nodes"][0] == first
    assert [node["name"] for node in inventory["nodes"]] == ["node0", "node1"]
    assert "PRIVATE KEY" not in project.pulumi("stack", "export", "--show-secrets").stdout

    note = project.root / "pid"
    project.detach(project.workload("w", f"nodes: 1\nrun: env -i setsid sleep 600 & echo $! > '{note}'; wait"))
    pid = until(lambda: note.exists() and note.read_text().strip())
    project.destroy()

    assert not alive(pid)
    assert mentioning(str(project.home)) == {}
    for node in inventory["nodes"]:
        assert not Path(node["id"]).exists()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((node["host"], node["port"]))
    assert "pulumi up" in project.refused("fab", "deploy", "gpu-check")


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("nodez", "2", "Did you mean nodes?"),
        pytest.param("nodes", "two", "pulumi config set nodes", marks=pytest.mark.heavy),
        pytest.param("backend", "locl", "Did you mean local?", marks=pytest.mark.heavy),
        pytest.param("instanceType", "g5.xlarg", "Did you mean g5.xlarge?", marks=pytest.mark.heavy),
        pytest.param("idleTimeout", "30", "a number with a unit", marks=pytest.mark.heavy),
    ],
)
def test_bad_config_on_a_live_stack_deletes_nothing(cluster, key, value, expected):
    config = cluster.folder / "Pulumi.test.yaml"
    before = config.read_text()
    config.write_text(
        f"{before}  gpuherd:{key}: '{value}'\n".replace(f"  gpuherd:{key}: ", "  # ", before.count(f":{key}: "))
    )
    try:
        assert expected in cluster.refused("pulumi", "up", "--yes", "--skip-preview", "--non-interactive")
    finally:
        config.write_text(before)
    assert [node["state"] for node in cluster.json("status")["nodes"]] == ["running", "running"]


@pytest.mark.heavy
def test_a_node_that_was_deleted_by_hand_is_named_and_comes_back_with_refresh(project):
    project.up(backend="local")
    project.fab("stop")
    shutil.rmtree(project.inventory()["nodes"][0]["id"])
    assert "Run: fab up" in project.refused("fab", "run", "true")
    project.pulumi("up", "--refresh", "--yes", "--skip-preview")
    assert project.fab("run", "echo back").stdout == "back\n"


def test_a_changed_host_key_is_refused(project):
    project.up(backend="local")
    project.fab("stop")
    folder = Path(project.inventory()["nodes"][0]["id"])
    (folder / "host_key").unlink()
    shutil.copy(project.home / "keys" / "id_ed25519", folder / "host_key")
    pinned = (folder / "host_key.pub").read_text()
    (folder / "host_key.pub").unlink()  # sshd insists that the two halves match.
    project.fab("start")
    (folder / "host_key.pub").write_text(pinned)
    assert "host key of node0 has changed" in project.refused("fab", "run", "true")
