"""One stack's command leaves another's alone, and so does one thread another's."""

import getpass
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuherd.core import history
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh import saved_config
from gpuherd.infra.dynamic import Provider
from gpuherd.provision.cluster import locks
from gpuherd.provision.cluster.stack import Stack
from gpuherd.provision.cluster.up import PulumiUpdates


def test_a_destroy_forgets_only_its_own_inventory():
    cache = home_folder("cache", "outputs")
    for name, cluster in (("own", "dev-1"), ("other", "dev-12"), (".being-written", "dev-1")):
        (cache / name).write_text("stamp\n" + json.dumps({"inventory": {"cluster": cluster}}))
    Provider().delete("dev-1", {"version": 1, "kind": "identity", "given": {"stack": "dev"}})
    assert sorted(os.listdir(cache)) == [".being-written", "other"]


def test_stacks_of_one_name_in_two_projects_keep_their_own_ssh_config():
    (released := home_folder("ssh") / "dev").write_text("Host old\n")
    first, second = saved_config.save("thesis", "dev", "Host a\n"), saved_config.save("course", "dev", "Host b\n")
    assert first == released == saved_config.save("thesis", "dev", "Host c\n")
    assert first.read_text().endswith("Host c\n") and second.read_text().endswith("Host b\n")


def test_clearing_a_dead_lock_leaves_the_state_of_another_project_s_stack_of_that_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", tmp_path.as_uri())
    (ended := subprocess.Popen(["true"])).wait()
    (lock := tmp_path / ".pulumi/locks/organization/thesis/dev/1.json").parent.mkdir(parents=True)
    lock.write_text(json.dumps({"username": getpass.getuser(), "hostname": socket.gethostname(), "pid": ended.pid}))
    own, other = (tmp_path / ".pulumi/stacks" / project / "dev.json.attrs" for project in ("thesis", "course"))
    for sidecar in (own, other):
        sidecar.parent.mkdir(parents=True)
        sidecar.touch()
    locks.clear_dead(tmp_path, "dev")
    assert (lock.exists(), own.exists(), other.exists()) == (False, False, True)


def test_threads_note_a_cluster_at_once(tmp_path):
    inventory = Inventory(backend="local", hourly_usd=0, nodes=[], cluster="dev-1")

    def remember(_):
        history.remember(inventory, tmp_path, "thesis", "dev")
        return history.recall("dev-1").inventory

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(remember, range(64))) == [inventory] * 64


@pytest.mark.heavy
def test_an_update_of_a_named_stack_never_selects_it(project, monkeypatch):
    project.pulumi("stack", "init", "other", "--no-select")
    project.enter(monkeypatch)
    before = dict(os.environ)
    assert PulumiUpdates(Stack("other", project.folder)).destroy([]) == ""
    assert "*" not in project.pulumi("stack", "ls").stdout and os.environ == before
