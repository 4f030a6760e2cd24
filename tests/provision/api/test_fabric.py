"""Real Fabric objects for the nodes, and Fabric's own flags."""

import shutil

import fabric
import paramiko
import pytest

import gpuherd
from gpuherd.core.ssh.keys import ensure_key
from gpuherd.provision.project import init
from tests.hosts import use_hosts

QUIET = {"hide": True, "in_stream": False}
SFTP = "Subsystem sftp internal-sftp"


def test_run_put_and_get_on_local_nodes_start_in_each_nodes_home(cluster, monkeypatch, tmp_path):
    cluster.enter(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note").write_text("sent ")
    with gpuherd.connect(cluster.folder) as herd:
        group = herd.group()
        assert isinstance(group, fabric.Group) and all(isinstance(each, fabric.Connection) for each in group)
        group.put("note")
        group.run('basename "$(dirname "$PWD")" >> note', **QUIET)
        group.get("note")
    assert [(tmp_path / name / "note").read_text() for name in ("node0", "node1")] == ["sent node0\n", "sent node1\n"]


@pytest.mark.skipif(not shutil.which("sudo"), reason="needs sudo")
def test_sudo(cluster, monkeypatch):
    cluster.enter(monkeypatch)
    with gpuherd.connect(cluster.folder) as herd:
        node = herd.connection("1")
        if node.run("sudo -n true", warn=True, **QUIET).failed:
            pytest.skip("sudo asks for a password here")
        assert node.sudo("id -un", user="nobody", **QUIET).stdout == "nobody\n"


@pytest.mark.heavy
def test_hosts_behind_a_jump_host_or_a_proxy_and_their_keys(project, hosts, monkeypatch, tmp_path):
    gate, lab = hosts.sshd("gate"), hosts.sshd("lab", SFTP)
    relay = hosts.relay(gate)
    proxy = f"ssh -F {project.root}/ssh_config -W %h:%p gate"
    config = lab.entry("jumped", ProxyJump="gate") + lab.entry("proxied", ProxyCommand=proxy)
    use_hosts(project, config + gate.entry("gate", port=relay.port), "jumped,proxied")
    project.enter(monkeypatch)
    (tmp_path / "there").write_bytes(payload := bytes(range(256)) * 400)
    with gpuherd.connect(project.folder) as herd:
        for node in herd.group():
            before = relay.moved["up"]
            assert node.run("echo $TEST_HOST", **QUIET).stdout == f"{lab.folder}\n"
            node.put(tmp_path / "there", f"{lab.home}/{node.host}")
            node.get(f"{lab.home}/{node.host}", f"{tmp_path}/back")
            assert (tmp_path / "back").read_bytes() == payload and relay.moved["up"] > before + len(payload)

        known = lab.folder / "known_hosts"
        known.write_text(
            f"@cert-authority * {gate.host_key}\n[127.0.0.1]:{lab.port} {ensure_key(tmp_path / 'other')}\n"
        )
        with pytest.raises(paramiko.BadHostKeyException):
            herd.connection().run("true", **QUIET)
        known.write_text("")
        with pytest.raises(gpuherd.HerdError, match="host key of node0 is not known"):
            herd.connection()


def test_the_generated_fabfile_has_a_task_that_reaches_the_nodes(cluster, tmp_path):
    init(tmp_path / "new")
    said = cluster.fab("--search-root", tmp_path / "new", "disks").stdout
    assert sorted(line.split()[0] for line in said.splitlines()) == ["node0", "node1"] and said.count("%") == 2
    assert cluster.fab("--search-root", tmp_path / "new", "-H", "node1", "disks").stdout.count("node") == 1


FAILING = """
import fabric
from gpuherd.provision.tasks import connect

@fabric.task
def second(c):
    with connect(c) as cluster:
        cluster.group().run("case $PWD in */node1/*) echo no room >&2; exit 3; esac", hide=True, in_stream=False)

@fabric.task
def ninth(c):
    with connect(c) as cluster:
        cluster.connection("node9")
"""


def test_a_users_task_that_fails_on_the_cluster_says_where_and_why(cluster, tmp_path):
    (tmp_path / "fabfile.py").write_text(FAILING)
    (line,) = cluster.fab("--search-root", tmp_path, "second", status=1).stderr.splitlines()
    assert line.startswith("node1: `case") and line.endswith("exited with status 3. no room")
    said = cluster.fab("--search-root", tmp_path, "ninth", status=1).stderr
    assert said.startswith("Error: ") and "node9" in said and "Traceback" not in said


def test_hosts_picks_nodes_and_a_task_runs_once(cluster):
    assert cluster.fab("-H", "node1", "run", "echo $NODE_RANK").stdout == "1\n"
    both = cluster.fab("--hosts", "node0,node1", "run", "echo $NODE_RANK").stdout
    assert sorted(both.splitlines()) == ["node0 | 0", "node1 | 1"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("-H node0 status", "-H cannot pick nodes"),
        ("deploy gpu-check -H node0,node1", "-H cannot pick nodes"),
        ("-H node0,node1 ssh", "one node at a time"),
        ("-H node0 run true --node node1", "Keep one of the two"),
        ("--dry down", "no dry run"),
        ("-T 5 run true", "cannot heed --command-timeout"),
        ("run true -- false", "nothing after --"),
    ],
)
def test_flags_that_a_task_cannot_heed_are_refused_before_it_starts(project, words, reason):
    assert reason in project.refused("fab", *words.split())


def test_no_flag_of_fabrics_passes_in_silence(project):
    from fabric.main import make_program

    from gpuherd.provision.tasks import fabric_flags

    # What Fabric itself acts on before any task runs.
    its_own = "complete config debug help list list-depth list-format print-completion-script version write-pyc"
    its_own += " collection no-dedupe search-root list-agent-keys"
    program = make_program()
    flags = {max(each.names, key=len) for each in (*program.core_args(), *program.task_args())} - set(its_own.split())
    warned = {flag for group in fabric_flags._UNHEEDED.values() for flag in group}
    assert flags == {"hosts", "ssh-config", *fabric_flags._REFUSED, *warned}
    said = project.fab("--echo", "-t", "3", "workloads").stderr
    assert "--echo has no effect" in said and "--connect-timeout has no effect" in said


def test_a_task_leaves_its_bytecode_for_the_next_command(project, tmp_path):
    project.fab("workloads", env={"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path / "cache")})
    assert list((tmp_path / "cache").glob("**/provision/workload/definition.*.pyc"))
