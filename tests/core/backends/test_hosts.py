"""The ssh backend, against real OpenSSH servers."""

import contextlib
import os
import pty
import shutil
import subprocess

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.hosts import route_to
from gpuherd.core.ssh import multiplexing
from gpuherd.core.ssh.keys import ensure_key
from tests.hosts import STUDENT, private_mounts, use_hosts
from tests.rig import alive, mentioning, until

TORCHRUN = {
    "train.py": "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    "print('of', d.get_world_size())"
}


def test_hosts_are_read_as_ssh_users_write_them():
    assert (route_to("me@lab.example:2222").destination, route_to("me@lab:2222").options) == (
        "lab.example",
        {"User": "me", "Port": "2222"},
    )
    assert route_to("[::1]:22").destination == "::1"
    for wrong in ("-oProxyCommand=x", "lab:0", "lab:port", "a;b", "@lab"):
        with pytest.raises(HerdError, match="hosts cannot hold"):
            route_to(wrong)


@pytest.mark.heavy
def test_a_job_spans_a_host_behind_a_jump_host_and_destroy_leaves_only_results(project, hosts):
    gate, inner, plain = (hosts.sshd(name) for name in ("gate", "inner", "plain"))
    (project.root / "extra").write_text(gate.entry("gate") + plain.entry("plain", ProxyJump="none"))
    config = f'Include "{project.root}/extra"\n{inner.entry("inner", ProxyJump="gate")}Match all\n  RequestTTY force\n'
    use_hosts(project, config, "inner,plain", workDir="~/my work")
    folder = project.workload("w", 'run: torchrun train.py; touch "$OUTPUT_DIR/result" "$CACHE_DIR/cached"', TORCHRUN)
    project.fab("deploy", folder)
    assert "of 2" in project.log("node1")
    assert "Accepted publickey" in (gate.folder / "sshd.log").read_text()

    (project.root / "by-name").write_text(f"{config}\n{project.fab('ssh-config').stdout}")
    assert (
        project.run("ssh", "-T", "-F", project.root / "by-name", "node0", "printenv HOME").stdout == f"{inner.home}\n"
    )

    note = project.root / "pid"
    project.detach(project.workload("v", f"nodes: 1\nrun: touch unsaved; echo $$ > '{note}'; exec sleep 600"))
    pid = until(lambda: note.exists() and note.read_text())
    assert "Results stay on inner" in project.destroy().text
    assert not alive(pid)
    until(lambda: not any("gpuherd" in line for line in mentioning(str(inner.home)).values()))
    left = [path.relative_to(inner.home).parts for path in inner.home.rglob("*") if path.is_file()]
    assert {parts[0] for parts in left} == {"my work"}
    assert {parts[3] for parts in left if len(parts) > 3} == {"jobs", "blobs"}
    assert {"result", "unsaved"} <= {parts[-1] for parts in left}

    assert list(project.states().values()) == ["succeeded", "interrupted"]
    project.fab("fetch", "--code")
    assert (project.last_run() / "node0/files/unsaved").exists() and (
        project.last_run() / "code/workload.yaml"
    ).exists()
    assert project.fab("logs", "--job", min(project.states())).stdout.count("of 2") == 2
    project.fab("cost")
    multiplexing.end_all(project.last_job()["cluster"])

    project.up()
    (project.root / "workloads/v/workload.yaml").write_text("nodes: 1\nrun: ls unsaved")
    assert "from " in project.fab("resume", "--code", project.root / "workloads/v").text
    assert project.log().endswith("unsaved\n")


def test_a_host_that_ran_no_job_is_left_exactly_as_it_was(project, hosts):
    host = hosts.sshd("lab")
    use_hosts(project, host.entry("lab"), "lab")
    project.fab("doctor")
    project.fab("stop")
    assert project.fab("run", "echo still on").stdout == "still on\n"
    project.destroy()
    assert list(host.home.iterdir()) == []


@pytest.mark.heavy
def test_hosts_can_be_respelled_and_added_under_a_running_job_but_not_reordered(project, hosts):
    first, second = hosts.sshd("first"), hosts.sshd("second")
    use_hosts(project, first.entry("first alias") + second.entry("second"), "first")
    job = project.detach(project.workload("w", "run: sleep 600"))
    project.up(hosts="alias,second")
    up = ("pulumi", "up", "--yes", "--skip-preview", "--non-interactive")
    project.configure(hosts="second")
    assert "only at the end" in project.refused(*up)
    project.configure(hosts="alias,second", backend="local")
    assert "use another stack" in project.refused(*up)
    assert "use another stack" in project.refused("pulumi", "preview", "--non-interactive")
    assert project.states() == {job: "running"}


def test_each_reason_for_not_getting_in_is_told_apart(lab, hosts):
    host = hosts.sshd("lab", "MaxAuthTries 3")
    project = lab(host.entry("lab"))
    locked = project.root / "locked"

    def complaint(**options):
        (project.root / "ssh_config").write_text(host.entry("lab", **options))
        return project.refused("fab", "run", "true", start_new_session=True)

    assert "refused the login" in complaint(user="nobody-here")
    assert "is unreachable" in complaint(port=9)
    assert "is not known yet" in complaint(UserKnownHostsFile="/dev/null")
    assert "line 7" in complaint(NoSuchOption="yes")
    (project.root / "other").write_text(f"[127.0.0.1]:{host.port} {ensure_key(host.key)}\n")
    assert "has changed" in complaint(UserKnownHostsFile=project.root / "other")
    shutil.copy(host.key, locked)
    locked.chmod(0o644)
    assert "cannot be read" in complaint(IdentityFile=locked)
    locked.chmod(0o600)
    project.run("ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", locked)
    assert f"is locked.\nUnlock it with: ssh-add {locked}" in complaint(IdentityFile=locked)
    assert "exit 0" in converse(project, ["fab", "run", "true"], "passphrase", ["open sesame"])


def test_the_configured_key_goes_before_eight_in_the_agent_which_still_count(lab, hosts):
    host, socket = hosts.sshd("lab"), hosts.folder / "agent"
    project = lab(host.entry("lab"))
    project.env["SSH_AUTH_SOCK"] = str(socket)
    others = [project.root / f"key{number}" for number in range(8)]
    for key in others:
        ensure_key(key)
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            until(socket.exists)
            project.run("ssh-add", *others)
            assert project.fab("run", "echo in").stdout == "in\n"
            project.run("ssh-add", "-D")
            project.run("ssh-add", host.key)
            (project.root / "ssh_config").write_text(host.entry("lab", IdentityFile=others[0]))
            assert project.fab("run", "echo in").stdout == "in\n"
        finally:
            agent.terminate()


def converse(project, command, prompt, answers):
    """Run on a terminal, typing one answer at each prompt. Returns the screen, with the exit status."""
    screen, terminal = pty.openpty()
    client = project.spawn("setsid", "--ctty", "--wait", *command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown, typed = "", 0
    with contextlib.suppress(OSError):
        while True:
            shown += os.read(screen, 4096).decode(errors="replace")
            if shown.count(prompt) > typed:
                assert typed < len(answers), f"asked once too often:\n{shown}"
                os.write(screen, f"{answers[typed]}\n".encode())
                typed += 1
    os.close(screen)
    assert typed == len(answers), shown
    return f"{shown}\nexit {client.wait()}"


@pytest.mark.heavy
def test_a_password_is_asked_once_and_never_stored_and_root_is_not_needed(project, hosts):
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("needs a system Python that every user can run")
    password, folder = "it's $ecret", hosts.folder
    hashed = project.run("openssl", "passwd", "-6", "-stdin", input=password).stdout.strip()
    student = hosts.add_student(folder / "lab/home", "/bin/sh")
    (folder / "shadow").write_text(f"student:{hashed}:20000:0:99999:7:::\n")
    wrapper = private_mounts(f"{student}; mount --bind {folder}/shadow /etc/shadow")
    only = ("PasswordAuthentication yes", "PubkeyAuthentication no")
    host = hosts.sshd("lab", *only, variables={"PATH": "/usr/bin:/bin"}, wrapper=wrapper)
    os.chown(host.home, STUDENT, STUDENT)
    use_hosts(project, host.entry("lab", user="student", key=False), "lab,lab")
    assert "no terminal" in project.refused("fab", "jobs", start_new_session=True)

    workload = project.workload("w", "run: python -c 'import getpass; print(getpass.getuser())'")
    screen = converse(project, ["fab", "deploy", workload], "password:", [password])
    assert (project.log("node0"), project.log("node1"), screen[-6:]) == ("student\n", "student\n", "exit 0")
    assert "exit 0" in converse(project, ["fab", "jobs"], "password:", [])
    multiplexing.end_all(cluster := project.inventory()["cluster"])
    assert "exit 0" in converse(project, ["fab", "jobs"], "password:", ["wrong", password])
    stored = [path for top in (project.root, host.home) for path in top.rglob("*") if path.is_file()]
    assert password not in screen
    assert [path for path in stored if password.encode() in path.read_bytes()] == []
    multiplexing.end_all(cluster)
    assert "exit 0" in converse(project, ["fab", "down", "--yes"], "password:", [password])
    assert {path.name for path in host.home.glob(".gpuherd/*/node0/*")} == {"jobs", "blobs"}
    project.up()
    refusal = converse(project, ["pulumi", "destroy", "--yes", "-f"], "password:", [])
    assert "is kept" in refusal and "Traceback" not in refusal
    assert "nothing was cleared up" in project.fab("down", "--yes", "--force").text


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("tcsh", "fish", "zsh"))]
)
def test_a_chatty_login_shell_of_any_kind_changes_nothing(lab, hosts, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    host = hosts.sshd("lab", f'ForceCommand printf welcome; echo hello >&2; exec {shell} -c "$SSH_ORIGINAL_COMMAND"')
    project = lab(host.entry("lab"))
    folder = project.workload("w", 'run: |\n  words=(a "$X"); echo "${words[1]}"')
    assert project.fab("deploy", folder, "--set", "X=it's !here").stdout == "it's !here\n"


def test_a_log_is_followed_across_cuts_with_no_line_lost_or_repeated(lab, hosts):
    host = hosts.sshd("lab")
    relay = hosts.relay(host)
    project = lab(host.entry("lab", port=relay.port))
    script = f"for n in 0 1 2; do seq ${{n}}0000 ${{n}}9999; until [ -e {hosts.folder}/$n ]; do sleep 0.05; done; done"
    client = project.spawn("fab", "deploy", project.workload("w", f"run: {script}"), stderr=subprocess.PIPE)
    lines = []
    for line in client.stdout:
        lines.append(int(line))
        if lines[-1] % 10000 == 5:
            relay.cut()
            (hosts.folder / str(lines[-1] // 10000)).touch()
    assert lines == list(range(30000))
    assert (client.wait(), "is back" in client.stderr.read()) == (0, True)


@pytest.mark.heavy
def test_a_link_that_stalls_is_unreachable_and_not_a_failed_job(lab, hosts):
    host = hosts.sshd("lab")
    relay = hosts.relay(host)
    project = lab(host.entry("lab", port=relay.port))
    client = project.spawn("fab", "run", "echo began; sleep 600")
    assert client.stdout.readline() == "began\n"
    relay.flowing.clear()
    assert "node0 is unreachable" in client.communicate()[0]
    relay.flowing.set()


@pytest.mark.heavy
def test_transfers_go_on_where_they_were_cut_and_an_input_leaves_once(project, hosts):
    first, second, size = hosts.sshd("first"), hosts.sshd("second"), 24 << 20
    near, far = hosts.relay(first), hosts.relay(second)
    use_hosts(project, first.entry("first", port=near.port) + second.entry("second", port=far.port), "first,second")
    data = project.root / "data.bin"
    data.write_bytes(os.urandom(size))
    script = '[ $NODE_RANK = 0 ] || cp "$DATA" "$OUTPUT_DIR/copy"'
    deploy = ("deploy", project.workload("w", f"run: |\n  {script}"), "--input", f"DATA={data}")
    near.cut_after["up"] = far.cut_after["down"] = size * 0.6

    assert "unreachable" in project.refused("fab", *deploy)
    assert "fab fetch" in project.refused("fab", *deploy)
    assert not (project.last_run() / "node1/outputs/copy").exists()
    project.fab("fetch")
    project.fab("fetch")
    assert (project.last_run() / "node1/outputs/copy").read_bytes() == data.read_bytes()
    data.touch()
    project.fab(*deploy, "--command", "true")
    assert size < near.moved["up"] < size * 1.25
    assert size < far.moved["down"] < size * 1.25
    assert far.moved["up"] < size * 0.1


def test_a_full_disk_is_named_and_fab_clean_frees_it(lab, hosts):
    host = hosts.sshd("lab", wrapper=private_mounts(f"mount -t tmpfs -o size=80m none {hosts.folder}/lab/home"))
    project = lab(host.entry("lab"))
    folder = project.workload("w", 'run: echo saved > "$OUTPUT_DIR/a"; echo too > b; cat /dev/zero > "$CACHE_DIR/z"')
    (project.root / "big").write_bytes(bytes(60 << 20))
    assert "too full for this upload" in project.refused("fab", "deploy", folder, "--input", f"X={project.root}/big")
    assert "The disk is full.\nFree space with: fab clean" in project.refused("fab", "deploy", folder)
    assert [(project.last_run() / "node0" / path).read_text() for path in ("outputs/a", "files/b")] == [
        "saved\n",
        "too\n",
    ]
    project.fab("clean", "--cache")
    project.fab("deploy", folder, "--command", "true")
    assert list(project.states().values()) == ["failed", "succeeded"]
