"""The agent that stays beside a kept login."""

import os
import signal
import socket
from pathlib import Path

import pytest

from gpuherd.core.ssh import multiplexing
from tests import neighbour
from tests.hosts import use_hosts
from tests.rig import holding, until


def residents(cluster):
    """By address, the processes that listen there."""
    login = multiplexing.digest(cluster.encode())[:12]
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    listening = [row for row in rows if row[-1].startswith(f"@gpuherd-{login}") and row[3] == "00010000"]
    return {row[-1].replace("@", "\0"): holding("", f"socket:[[]{row[6]}]") for row in listening}


@pytest.mark.heavy
def test_later_commands_are_answered_by_it_as_by_a_new_agent_until_the_login_ends(project, hosts):
    host = hosts.sshd("lab")
    use_hosts(project, host.entry("lab"), "lab")
    cluster = project.inventory()["cluster"]
    grandparent = "cut -d' ' -f4 /proc/$PPID/stat"
    project.fab("run", "true")
    ((address, (first,)),) = until(lambda: residents(cluster)).items()
    assert int(project.fab("run", grandparent).stdout) == first

    (host.home / ".bashrc").write_text("export EDITED=yes")
    assert project.fab("run", "echo $EDITED").stdout == "yes\n"
    (host.home / ".bashrc").write_text("umask 027; ulimit -n 321")
    assert project.fab("run", "umask; ulimit -n").stdout == "0027\n321\n"
    (host.home / ".bashrc").unlink()

    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(address)
        assert int(project.fab("run", grandparent).stdout) == first, "a caller that says nothing holds up nobody"
    os.kill(first, signal.SIGKILL)
    assert project.fab("run", "echo still").stdout == "still\n"
    project.destroy()
    until(lambda: not residents(cluster))


@neighbour.needs_root
def test_another_account_is_not_served(cluster):
    cluster.fab("run", "true")
    address = next(iter(until(lambda: residents(cluster.inventory()["cluster"]))))
    call = f"import socket; line = socket.socket(socket.AF_UNIX); line.connect({address!r}); print(line.recv(1))"
    assert neighbour.run_python(call).strip() == "b''"
