import json

import pytest

from gpuherd.agent import boot
from gpuherd.agent.guard import takeover
from gpuherd.agent.store import aws_client


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


def test_the_boot_waits_for_a_driver_that_is_still_loading(programs, tmp_path, monkeypatch):
    monkeypatch.setattr(boot.time, "sleep", lambda _: None)
    programs("cloud-init", "exit 2")
    programs("nvidia-smi", f"[ -e '{tmp_path}/tried' ] || {{ : >'{tmp_path}/tried'; exit 9; }}")
    assert list(boot.stages(gpus=1)) == [
        {"stage": "cloud-init"},
        {"stage": "GPU driver"},
        {"stage": "ready", "driver_problem": ""},
    ]


@pytest.mark.heavy
def test_a_spot_node_is_ready_only_once_it_has_taken_over_the_jobs(programs, tmp_path, monkeypatch):
    monkeypatch.setattr(boot.time, "sleep", lambda _: takeover.note_done(tmp_path))
    assert [each["stage"] for each in boot.stages(0, spot_root=tmp_path)] == ["cloud-init", "saved jobs", "ready"]
    assert takeover.is_done(tmp_path)


def test_a_broken_driver_is_reported_in_its_own_words(programs):
    programs("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in list(boot.stages(1, driver_seconds=0))[-1]["driver_problem"]
    assert list(boot.stages(gpus=0))[-1]["driver_problem"] == ""


def test_keys_are_added_once_after_those_that_are_there(tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh" / "authorized_keys").write_text("ssh-ed25519 FIRST from-ec2")
    for _ in range(2):
        assert boot.admit(["ssh-ed25519 SECOND"], tmp_path) == ["ssh-ed25519 FIRST", "ssh-ed25519 SECOND"]
    assert (tmp_path / ".ssh" / "authorized_keys").read_text() == "ssh-ed25519 FIRST from-ec2\nssh-ed25519 SECOND\n"


def test_a_report_that_fails_is_made_again_and_one_that_is_unchanged_is_not(cloud, tmp_path):
    (tmp_path / "host.pub").write_text("ssh-ed25519 HOST root@node\n")
    store = aws_client.S3Store(aws_client.Client("us-east-1"), "s3://bucket/own-1")
    doorman = boot.BootReporter(store, "i-1", tmp_path, tmp_path / "host.pub")
    doorman.report({"stage": "ready"})
    cloud.client("s3").create_bucket(Bucket="bucket")
    for _ in range(2):
        doorman.report({"stage": "ready"})
    assert json.loads(store.get("nodes/i-1/boot.json"))["host_key"] == "ssh-ed25519 HOST"
    assert cloud.calls("node").count("s3:PutObject") == 1
