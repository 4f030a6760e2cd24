"""A job on hosts as they are: their logins, limits and names, and nodes that do or do not talk."""

import socket
import sys
from pathlib import Path

import pytest

from gpuherd.agent import cleanup
from gpuherd.agent.jobs.job_folder import MARKER, JobFolder
from gpuherd.agent.protocol.errors import SetupError
from gpuherd.agent.runner import launch, spanning
from tests.lone_job import request_for, supervised

MEET = """
import os, socket, time
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    socket.create_server(place).accept()
else:
    while (peer := socket.socket()).connect_ex(place):
        time.sleep(0.05)
    peer.recv(1)
"""


def test_a_job_whose_nodes_never_talk_says_so(cluster):
    folder = cluster.workload("talk", "run: echo $PL_TRAINER_NUM_NODES", {"meet.py": MEET})
    done = cluster.fab("deploy", folder)
    assert ("never talked" in done.stderr, cluster.last_job()["cause"], cluster.log()) == (True, "alone", "2\n")
    assert "Environment: the node's own software" in done.stderr
    assert "never talked" not in cluster.fab("deploy", folder, "--command", "python meet.py").stderr


def test_a_login_is_hinted_at_and_then_gives_its_path_and_module_and_the_job_may_open_many_files(lab, hosts):
    host = hosts.sshd("lab", wrapper=["prlimit", "--nofile=1024:4096"], variables={"SHELL": "/bin/bash"})
    (host.home / "tools").mkdir()
    (host.home / "tools/labtool").write_text("#!/bin/sh\necho $SITE $LOADED\n")
    (host.home / "tools/labtool").chmod(0o755)
    (host.home / ".profile").write_text("echo Welcome; export SITE=lab; . ~/.bashrc\n")
    (host.home / ".bashrc").write_text(
        "case $- in *i*) ;; *) return ;; esac\nPATH=~/tools:$PATH\nmodule() { export LOADED=$2; }\n"
    )
    project, script = lab(host.entry("lab")), "run: module load cuda; labtool; ulimit -n"
    assert "Add `login: true`" in project.fab("deploy", project.workload("w", script), status=127).stderr
    assert project.fab("deploy", project.workload("w", f"login: true\n{script}")).stdout == "lab cuda\n4096\n"


def test_a_host_whose_python3_is_too_old_is_served_by_the_newer_one_beside_it(lab, hosts):
    if not (old := list(Path.home().glob(".pyenv/versions/3.[67].*/bin/python"))):
        pytest.skip("there is no Python before 3.8 here")
    (hosts.folder / "python3").symlink_to(min(old))
    (hosts.folder / "python3.20").symlink_to(Path(sys.executable).resolve())
    project = lab(hosts.sshd("lab", variables={"PATH": f"{hosts.folder}:/usr/bin:/bin"}).entry("lab"))
    assert project.fab("deploy", project.workload("w", "run: wc -c <a", {"a": "1" * 500_000})).stdout == "500000\n"


def test_a_job_whose_scheduler_never_comes_back_is_interrupted_and_not_failed(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        head = {"addresses": ["127.0.0.1"], "port": deaf.getsockname()[1], "token": "0" * 32}
        ended = supervised(tmp_path, {"nodes": ["node1"], "retries": 2}, {"cards": [], "lane": 0}, {"head": head})
    assert (ended["state"], ended["cause"], len(ended["attempts"])) == ("interrupted", "network", 1)
    assert ended["remedy"] == "Run: fab resume --all"


def test_a_host_whose_name_is_loopback_tells_gloo_and_torchrun_its_real_address(monkeypatch):
    monkeypatch.setattr(spanning, "_interfaces_of", {"::ffff:10.0.0.2": ["eth1"]}.get)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    found = spanning.launcher_variables(2, 1, "::ffff:10.0.0.2")
    assert (found["GLOO_SOCKET_IFNAME"], found["PET_LOCAL_ADDR"]) == ("eth1", "10.0.0.2")
    monkeypatch.setattr(socket, "gethostname", lambda: "10.0.0.2")
    assert "GLOO_SOCKET_IFNAME" not in spanning.launcher_variables(2, 1, "::ffff:10.0.0.2")


def test_an_address_is_traced_to_its_interface():
    assert spanning._interfaces_of("127.0.0.1") == ["lo"]


def test_a_clean_leaves_what_a_set_up_is_writing(tmp_path, monkeypatch):
    drafts = [tmp_path / "inputs/.draft", tmp_path / "blobs/arriving.part"]

    def make_ready(*_):
        for draft in drafts:
            draft.parent.mkdir()
            draft.touch()
        cleanup.clean(tmp_path, {}, {"jobs": [], "checkouts": []}, cache=False, unfetched=False)
        raise SetupError("That is enough.")

    monkeypatch.setattr(launch, "make_ready", make_ready)
    monkeypatch.setenv(MARKER, "")
    job = JobFolder(tmp_path, "j")
    with job.claim(request_for({})):
        assert launch.prepare(job, {"secrets": {}}, 1) == 1
    assert job.launch_plan()["cause"] == "That is enough." and all(draft.exists() for draft in drafts)
