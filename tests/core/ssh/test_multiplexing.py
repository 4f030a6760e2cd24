"""Logins that are kept between commands, and second factors, against real OpenSSH servers."""

import os
import shutil
import sys

import pytest

import gpuherd
from gpuherd.core.backends.hosts import HostsBackend
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh import multiplexing
from gpuherd.core.ssh.agent_bundle import bundle
from gpuherd.core.ssh.keys import ensure_key
from gpuherd.core.ssh.link import settings
from tests.hosts import use_hosts
from tests.rig import mentioning, until


def logins(host):
    return (host.folder / "sshd.log").read_text().count("Accepted publickey")


def masters(cluster):
    """They rename themselves, which overwrites their environment, so they are found by their sockets."""
    prefix = multiplexing.digest(cluster.encode())[:12]
    return mentioning(f"/tmp/gpuherd-{os.getuid()}/{prefix}-")


def test_commands_share_a_login_until_it_breaks_and_destroy_ends_it(project, hosts, monkeypatch):
    host = hosts.sshd("lab")
    relay = hosts.relay(host)
    use_hosts(project, host.entry("lab", port=relay.port), "lab")
    cluster = project.inventory()["cluster"]
    with monkeypatch.context() as inside:
        project.enter(inside)
        with gpuherd.connect(project.folder) as herd:
            assert herd.jobs() == []
    assert (logins(host), masters(cluster)) == (1, {}), "the API closes what it opened"

    project.fab("deploy", project.workload("w", "run: 'true'"))
    sent = relay.moved["up"]
    project.fab("jobs")
    assert relay.moved["up"] - sent < len(bundle()) / 10, "the agent has come with the login"
    (agents,) = host.home.glob("**/node0/agent")
    shutil.rmtree(agents)
    project.fab("deploy", project.workload("w", "run: 'true'"))
    assert logins(host) == 2
    relay.cut()
    assert (project.fab("run", "echo again").stdout, logins(host)) == ("again\n", 3)
    assert masters(cluster)
    project.destroy()
    until(lambda: not masters(cluster))
    assert logins(host) == 3


@pytest.mark.heavy
def test_a_kept_connection_that_has_gone_silent_is_replaced(project, hosts):
    host = hosts.sshd("lab")
    relay = hosts.relay(host)
    use_hosts(project, host.entry("lab", port=relay.port), "lab")
    project.fab("run", "true")
    relay.lose_connections()
    assert (project.fab("run", "echo in").stdout, logins(host)) == ("in\n", 2)


def test_a_first_try_that_is_always_refused_is_not_repeated(project, hosts, tmp_path):
    host = hosts.sshd("lab", "LogLevel VERBOSE")
    ensure_key(tmp_path / "other")
    # With a ControlPath of the user's own no login is kept, so each command logs in.
    own = {"ControlMaster": "auto", "ControlPath": f"{hosts.folder}/own"}
    use_hosts(project, host.entry("lab", IdentityFile=tmp_path / "other", **own), "lab")
    project.env["SSH_AUTH_SOCK"] = str(hosts.folder / "agent")
    with project.spawn("ssh-agent", "-D", "-a", hosts.folder / "agent") as agent:
        try:
            until((hosts.folder / "agent").exists)
            project.run("ssh-add", host.key)
            for _ in range(2):
                assert project.fab("run", f"ls {hosts.folder}/own", status=None).returncode == 2, "we are no master"
        finally:
            agent.terminate()
    assert (logins(host), (host.folder / "sshd.log").read_text().count("Connection from")) == (2, 3)


def test_someone_who_can_be_asked_gets_time_for_a_second_factor(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("Host far\n  ProxyJump gate\n")
    monkeypatch.setenv("GPUHERD_SSH_CONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("SSH_ASKPASS", "/bin/false")
    node = {"name": "node0", "host": "far", "port": 22, "user": "me", "private_address": "", "id": "far"}
    inventory = Inventory.from_output(
        {"version": 1, "backend": "ssh", "hourly_usd": 0, "cluster": "c", "nodes": [node]}
    )
    used = dict(settings(HostsBackend(inventory).route(inventory.nodes[0], print)))
    assert int(used["connecttimeout"]) >= 120
    assert int(used["serveraliveinterval"]) * int(used["serveralivecountmax"]) >= 120


def test_a_notice_from_openssh_is_shown_and_takes_no_answer(project):
    from tests.core.backends.test_hosts import converse

    notify = (
        "import subprocess; from gpuherd.core.ssh import login; env = login.environment();"
        "subprocess.run([env['SSH_ASKPASS'], 'Confirm user presence'], "
        "env={**env, 'SSH_ASKPASS_PROMPT': 'none'}, timeout=60);"
        "print('got', input('Go on?'))"
    )
    screen = converse(project, [sys.executable, "-c", notify], "Go on?", ["yes"])
    assert "Confirm user presence" in screen and "got yes" in screen


@pytest.mark.heavy
def test_remote_state_is_asked_once_a_minute_but_a_destroy_here_shows_at_once(project, tmp_path):
    """A backend in Pulumi.yaml is not watched, so it stands in for remote state."""
    with (project.folder / "Pulumi.yaml").open("a") as file:
        file.write(f"backend:\n  url: {project.env['PULUMI_BACKEND_URL']}\n")
    project.up(backend="local")
    real = shutil.which("pulumi", path=project.env["PATH"])
    (tmp_path / "pulumi-calls").mkdir()
    spy = tmp_path / "pulumi-calls" / "pulumi"
    spy.write_text(f'#!/bin/sh\necho >> "$0.log"\nexec {real} "$@"\n')
    spy.chmod(0o755)

    def calls_after(*words, **options):
        project.fab(*words, env={"PATH": f"{spy.parent}:{project.env['PATH']}"}, **options)
        return len(spy.with_suffix(".log").read_text())

    assert [calls_after("run", "true"), calls_after("run", "true")] == [1, 1]
    for kept in (project.home / "cache/outputs").iterdir():
        os.utime(kept, (0, 0))
    assert calls_after("run", "true") == 2
    project.destroy()
    assert "no nodes" in project.refused("fab", "run", "true")
