"""`fab down --force` always ends the bill, and the audit offers no live cluster. Most of it with the real Pulumi."""

import getpass
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import pytest

from gpuherd.core.backends.local.backend import LocalBackend
from gpuherd.provision.cluster import locks
from gpuherd.provision.results import download
from tests.faults.lab import spoil
from tests.rig import REPO, Project, until

FIRST, ROUNDS = int(os.environ.get("FAULT_FIRST", 0)), int(os.environ.get("FAULT_ROUNDS", 1))


def nodes(project):
    return sorted(project.home.glob("local/*/node*"))


def lock_files(project):
    return list(project.root.glob("state/.pulumi/locks/**/*.json"))


def plant_lock(project, pid):
    (folder := project.root / "state/.pulumi/locks/organization/gpuherd/test").mkdir(parents=True, exist_ok=True)
    holder = {"pid": pid, "username": getpass.getuser(), "hostname": socket.gethostname()}
    (folder / "planted.json").write_text(json.dumps({**holder, "timestamp": "2026-01-01T00:00:00Z"}))


def test_a_fault_of_our_own_in_the_fetch_stops_only_a_down_that_is_not_forced(lab, monkeypatch):
    lab.ok("deploy", "true")
    monkeypatch.setattr(download, "fetch", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in lab.do("down").error and lab.exists()
    assert "is destroyed" in lab.do("down", True).said and not lab.exists()


def test_destroyed_is_said_only_on_the_word_of_the_backend(lab, monkeypatch):
    job = lab.ok("deploy", "echo weights > model")
    (lab.folder / "state.json").unlink()
    done = lab.do("status")
    assert not done.value["destroyed"] and done.value["nodes"][0]["state"] == "running" and "--force" in done.said
    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "live_nodes", cannot_be_asked)
        assert lab.do("status").code == "unknown"
    monkeypatch.setattr(lab, "_destroy", lambda stack, checked: None)  # Pulumi has nothing to destroy.
    assert "is still there" in lab.do("down").error
    lab.ok("down", True)
    assert lab.ok("status")["destroyed"] and not lab.exists() and (lab.runs / job / "node0/files/model").exists()


def cannot_be_asked(_):
    raise download.HerdError("There are no credentials.")


@pytest.mark.heavy
def test_down_gets_past_a_move_a_dead_lock_and_a_closed_pipe_but_breaks_no_live_lock(project):
    project.env["PULUMI_BACKEND_URL"], state = "", project.env["PULUMI_BACKEND_URL"]
    with (project.folder / "Pulumi.yaml").open("a") as file:
        file.write(f"backend: {{url: '{state}'}}\n")
    project.up(backend="local")
    elsewhere = {"env": {"PULUMI_BACKEND_URL": project.root.as_uri()}, "cwd": project.root}
    (found,) = project.json("-r", project.folder, "audit", status=None, **elsewhere)["found"]
    assert found["verdict"] == "live"
    reads = project.workload("reads", 'run: cat "$DATA"\ninputs: {DATA: ../data.txt}')
    (reads.parent / "data.txt").write_text("kept")
    project.fab("deploy", reads)
    until(lambda: "of inputs from" in project.fab("cost").stdout)

    project.folder = project.folder.rename(project.root / "moved")
    assert project.json("status")["nodes"][0]["state"] == "running"
    with subprocess.Popen(["pulumi-like", "-c", "read"], executable="bash", stdin=subprocess.PIPE) as holder:
        plant_lock(project, holder.pid)
        assert f"pid {holder.pid}" in project.refused("fab", "down", "--yes", "--force")
        assert lock_files(project) and nodes(project)
    project.run("bash", "-c", "fab down 2>&1 | head -1")
    assert not nodes(project) and not lock_files(project)


@pytest.mark.heavy
def test_with_its_state_elsewhere_or_damaged_a_cluster_is_no_orphan_and_can_still_be_forced_down(project, tmp_path):
    project.up(backend="local", hourlyUsd=1)
    job = project.detach(project.workload("w", "run: echo weights > model"))
    (record,) = project.home.glob("clusters/*.json")
    record.rename(tmp_path / "record")
    other = Project(tmp_path / "other laptop")
    other.env["GPUHERD_HOME"] = str(project.home)
    assert "UNVERIFIED" in other.fab("audit", "--delete", "--running", "--results", "--yes", status=1).stdout
    assert nodes(project)
    assert "orphan" in [each["verdict"] for each in other.json("audit", "--cluster", record.stem, status=1)["found"]]
    (tmp_path / "record").rename(record)

    for path in [*project.root.glob("state/.pulumi/stacks/*/test.json"), *project.home.glob("cache/outputs/*")]:
        spoil(path, "torn")
    spoil(project.home / "version", "emptied")
    assert "fab down --force" in project.refused("fab", "down", "--yes")
    assert "is destroyed" in project.fab("down", "--yes", "--force").stderr
    assert not nodes(project) and (project.folder / "runs" / job / "node0/files/model").exists()
    shutil.rmtree(project.root / "state")


@pytest.mark.heavy
def test_a_dead_lock_that_only_pulumis_complaint_shows_is_cancelled(project, monkeypatch):
    """As with state in a bucket."""
    project.configure()
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(locks, "state_folder", lambda *_: None)
    plant_lock(project, 2**22 + 1)

    def attempt():
        done = project.destroy(status=None)
        return done.text if done.returncode else ""

    assert locks.update(project.folder, "test", attempt) == "" and not lock_files(project)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
def test_after_up_and_down_are_interrupted_at_any_moment_the_bill_can_be_ended(project, seed):
    dice = random.Random(seed)
    project.configure(backend="local", nodes=2, hourlyUsd=1)
    for command in (["up"], ["down", "--yes"]):
        fab = project.spawn("fab", *command, start_new_session=True)
        stage = dice.choice([lock_files, lambda _: len(nodes(project)) == 1])
        while not stage(project) and fab.poll() is None:
            time.sleep(0.005)
        time.sleep(dice.choice([0, dice.uniform(0, 2)]))
        number = signal.SIGKILL if seed % 3 == 2 else signal.SIGINT
        if fab.poll() is None:
            os.killpg(fab.pid, number)
        assert "Traceback" not in fab.communicate()[0]
        assert number == signal.SIGKILL or not lock_files(project)
    project.fab("down", "--yes", "--force")
    assert not nodes(project) and not lock_files(project)


@pytest.mark.heavy
def test_a_rehearsal_touches_no_inherited_state_and_takes_only_a_folder_of_its_own(project):
    project.configure()
    project.home.mkdir()
    rehearse, named = REPO / "scripts/rehearse-aws", project.root / "named"
    script = 'pulumi stack rm --yes --force && mkdir -p "$GPUHERD_HOME" && touch "$GPUHERD_HOME/used"'
    project.run(rehearse, "--state", named, "bash", "-c", script)
    assert (named / "home/used").exists() and not (project.home / "used").exists()
    assert list(project.root.glob("state/.pulumi/stacks/*/test.json"))
    assert "not made by a rehearsal" in project.refused(rehearse, "--state", project.root / "state", "true")
