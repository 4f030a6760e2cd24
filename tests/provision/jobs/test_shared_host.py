"""Neighbours: on a host's cards, in another stack, and in the same stack."""

import os

import pytest

import gpuherd
from tests.hosts import use_hosts
from tests.rig import Project, until

HOLD = """
cpus: 0
vars: {GATE: /}
run: |
  echo "cards $CUDA_VISIBLE_DEVICES"
  until [ -e "$GATE" ]; do sleep 0.05; done
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A node with two cards, on which the processes in the file `users` compute."""
    made = Project(tmp_path_factory.mktemp("shared-host"))
    made.pretend_gpus(2)
    made.users = made.root / "users"
    made.users.touch()
    with open(made.root / "driver/nvidia-smi", "a") as driver:
        driver.write(f'case "$1" in --query-compute-apps=gpu_uuid,pid,used*) cat "{made.users}";; esac\n')
    try:
        made.up(backend="local")
        yield made
    finally:
        made.close()


@pytest.fixture
def api(host, monkeypatch):
    host.enter(monkeypatch)
    with gpuherd.connect(host.folder) as cluster:
        yield cluster
        cluster.cancel(cluster.jobs())
    host.users.write_text("")


def occupy(host, **programs):
    listed = host.run("nvidia-smi", "--query-gpu=index,uuid,driver").stdout.splitlines()
    uuids = {f"card{number}": line.split(", ")[1] for number, line in enumerate(listed)}
    host.users.write_text("".join(f"{uuids[card]}, 4000000, 9000, {name}\n" for card, name in programs.items()))


def cards(job):
    return until(job.logs).split()[1]


def test_a_job_leaves_a_busy_card_alone_and_says_for_whom_it_waits(host, api):
    occupy(host, card0="theirs", card1="/usr/bin/gnome-shell")
    folder = host.workload("hold", HOLD)
    assert cards(api.deploy(folder)) == "1"
    assert cards(api.deploy(host.workload("named", HOLD + "gpus: [0]"))) == "0"
    both = api.deploy(folder, gpus=2)
    assert "GPU 0 is in use by someone (theirs" in until(lambda: both.refresh()["reason"])
    assert "(theirs" in host.fab("jobs").text
    occupy(host)
    assert (both.wait(), cards(both)) == (0, "0,1")


@pytest.mark.heavy
def test_two_stacks_do_not_book_one_card(host, api, project, tmp_path):
    project.env["PATH"] = host.env["PATH"]
    project.env.pop("CUDA_VISIBLE_DEVICES", None)
    project.up(backend="local")
    folder = host.workload("hold", HOLD)
    assert cards(api.deploy(folder, gpus=1, set={"GATE": tmp_path / "gate"})) == "0"
    assert "cards 1\n" in project.fab("deploy", folder).stdout
    project.detach(folder, "--gpus=2")
    assert "booked by a job of the cluster" in until(lambda: project.json("jobs")[-1]["reason"])
    (tmp_path / "gate").touch()
    project.fab("wait")
    assert project.log() == "cards 0,1\n"


@pytest.mark.heavy
def test_commands_pick_one_s_own_jobs_and_ask_before_they_end_another_s(host, api, tmp_path):
    folder, gate = host.workload("hold", HOLD), f"--set=GATE={tmp_path}/gate"
    first, second = {"env": {"LOGNAME": "first-user"}}, {"env": {"LOGNAME": "second-user"}}
    theirs = host.detach(folder, gate, "--gpus=0", "--name=run", **first)
    assert "second-user has no jobs here" in host.refused("fab", "cancel", **second)
    for words in ([], ["--all"], ["--name=run"]):
        own = host.detach(folder, gate, "--gpus=0", "--name=run", **second)
        host.fab("cancel", *words, **second)
        assert (api.job(own).state, api.job(theirs).state) == ("cancelled", "running")
    assert "first-user" in host.fab("jobs", **second).stdout

    for words in ([f"--job={theirs}"], ["--all"], ["--name=run"]):
        assert "first-user" in host.fab("cancel", *words, status=None, **second).text
    assert "first-user" in host.refused("fab", "stop", "--force", **second)
    assert api.job(theirs).state == "running"
    host.fab("cancel", f"--job={theirs}", input="y\n", **second)
    assert api.job(theirs).state == "cancelled"


@pytest.mark.heavy
def test_a_host_that_is_added_takes_waiting_jobs_and_none_starts_once_the_budget_is_spent(project, hosts, tmp_path):
    first, second = hosts.sshd("first"), hosts.sshd("second")
    use_hosts(project, first.entry("first") + second.entry("second"), "first", hourlyUsd=3600, budget=10_000)
    folder = project.workload("hold", HOLD.replace("cpus: 0", f"cpus: {len(os.sched_getaffinity(0))}"))
    project.detach(
        folder, f"--set=GATE={tmp_path}/gate", "--sweep=RUN=1,2", "--command=until [ -e $GATE$RUN ]; do sleep 0.1; done"
    )
    project.configure(hosts="first,second")
    project.fab("up", "--yes")
    until(lambda: [job["nodes"] for job in project.json("jobs")] == [["node0"], ["node1"]])
    project.fab("cancel", "--all")
    project.up(budget=0.01)
    assert "budget is used up" in project.refused("fab", "deploy", folder)
    assert len(project.json("jobs")) == 2
