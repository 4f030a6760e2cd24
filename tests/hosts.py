"""Stand-ins for a user's own machines: real OpenSSH servers on loopback, and a network that can misbehave."""

import contextlib
import copy
import getpass
import os
import queue
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

from gpuherd.agent.system import disk, processes
from gpuherd.core.programs import find_program
from gpuherd.core.ssh.keys import ensure_key
from tests.rig import Project, until

STUDENT = 54321
"""The id of an ordinary user. See `Hosts.add_student`."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Sshd:
    """A host with a home folder of its own, that lets in the key `folder/id`."""

    def __init__(self, folder, *settings, variables=None, wrapper=()):
        """`settings` are sshd_config lines, which win over the defaults. `wrapper` is a command to run sshd under."""
        self.folder, self.home, self.key, self.port = folder, folder / "home", folder / "id", free_port()
        self.home.mkdir(parents=True, exist_ok=True)
        self.wrapper = wrapper
        (folder / "authorized").write_text(ensure_key(self.key) + "\n")
        self.host_key = ensure_key(folder / "host_key")
        self.marker = f"TEST_HOST={folder}"
        handed_on = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
        variables = {
            "HOME": self.home,
            "PATH": os.environ["PATH"],
            "TEST_HOST": folder,
            **handed_on,
            **(variables or {}),
        }
        defaults = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f'HostKey "{folder}/host_key"',
            f'AuthorizedKeysFile "{folder}/authorized"',
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PermitRootLogin yes",
            "StrictModes no",
            "PidFile none",
            "MaxStartups 200",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
        ]
        self.config = folder / "sshd_config"
        self.config.write_text("\n".join([*settings, *defaults, "PerSourcePenalties no"]) + "\n")
        if "PerSourcePenalties" in self._complaint():
            self.config.write_text("\n".join([*settings, *defaults]) + "\n")  # Before OpenSSH 9.8.
        if missing := self._complaint().partition("Missing privilege separation directory: ")[2].strip():
            Path(missing).mkdir(mode=0o755, parents=True, exist_ok=True)  # On a machine where sshd has never run.
        self.start()

    def _complaint(self):
        return subprocess.run([find_program("sshd"), "-t", "-f", self.config], capture_output=True, text=True).stderr

    def start(self):
        log = self.folder / "sshd.log"
        with log.open("w") as output:
            command = [*self.wrapper, find_program("sshd"), "-D", "-e", "-f", self.config]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        until(lambda: "Server listening" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def entry(self, alias, port=None, key=True, user=None, **more):
        """A block of SSH config for this host."""
        known = self.folder / "known_hosts"
        known.write_text(f"[127.0.0.1]:{port or self.port} {self.host_key}\n")
        options = {"HostName": "127.0.0.1", "Port": port or self.port, "User": user or getpass.getuser()}
        options |= {"UserKnownHostsFile": f'"{known}"', **({"IdentityFile": f'"{self.key}"'} if key else {}), **more}
        return f"Host {alias}\n" + "".join(f"  {name} {value}\n" for name, value in options.items())

    def close(self):
        processes.kill_all(lambda: processes.family(self.marker, [self.process.pid]))
        self.process.wait()


class Relay:
    """Forwards a loopback port with a delay each way. It can stall, or cut what is connected."""

    def __init__(self, target, delay=0.0):
        self.target, self.delay = target, delay
        self.flowing = threading.Event()
        self.flowing.set()
        self.moved = {"up": 0, "down": 0}
        self.cut_after = {}
        """Direction -> the count in `moved` at which to cut, once."""
        self._open, self._lost = [], []
        self._door = socket.create_server(("127.0.0.1", 0))
        self.port = self._door.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._door.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    near.close()
                    continue
                self._open += [near, far]
                for source, sink, direction in ((near, far, "up"), (far, near, "down")):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    underway = queue.Queue(maxsize=256)
                    threading.Thread(target=self._read, args=(source, underway), daemon=True).start()
                    threading.Thread(target=self._write, args=(sink, underway, direction), daemon=True).start()

    def _read(self, source, underway):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                underway.put((time.monotonic() + self.delay, data))
        underway.put((time.monotonic() + self.delay, b""))

    def _write(self, sink, underway, direction):
        with contextlib.suppress(OSError):
            while True:
                due, data = underway.get()
                time.sleep(max(0, due - time.monotonic()))
                self.flowing.wait()
                if sink in self._lost:
                    continue
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)
                self.moved[direction] += len(data)
                if self.moved[direction] >= self.cut_after.get(direction, float("inf")):
                    del self.cut_after[direction]
                    self.cut()

    def lose_connections(self):
        """Drop what the present connections send from now on, as a router that has forgotten them does."""
        self._lost = list(self._open)

    def cut(self):
        connections, self._open = self._open, []
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def close(self):
        with contextlib.suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()
        self.flowing.set()
        self.cut()


def use_hosts(project, config, hosts, **settings):
    """Bring up an `ssh` stack on these aliases of this SSH config."""
    (project.root / "ssh_config").write_text(config)
    project.env["GPUHERD_SSH_CONFIG"] = str(project.root / "ssh_config")
    project.up(backend="ssh", hosts=hosts, **settings)


def private_mounts(script):
    """A wrapper under which sshd alone sees what `script` mounts."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


class Hosts:
    """Makes servers and relays, and closes them. The folder is one that other users can enter."""

    def __init__(self):
        self.folder, self._made = Path(tempfile.mkdtemp(prefix="hosts-")), []
        self.folder.chmod(0o755)

    def sshd(self, name, *settings, **options):
        self._made.append(Sshd(self.folder / name, *settings, **options))
        return self._made[-1]

    def add_student(self, home, shell="/bin/bash"):
        """A script for `private_mounts`, under which the user `student` exists."""
        student = f"student:x:{STUDENT}:{STUDENT}::{home}:{shell}\n"
        (self.folder / "passwd").write_text(Path("/etc/passwd").read_text() + student)
        return f"mount --bind {self.folder}/passwd /etc/passwd"

    def relay(self, target, delay=0.0):
        self._made.append(Relay(target.port, delay))
        return self._made[-1]

    def close(self):
        for made in self._made:
            made.close()
        shutil.rmtree(self.folder)


@pytest.fixture
def hosts():
    with contextlib.closing(Hosts()) as made:
        yield made


@pytest.fixture(scope="session")
def lab_stack(tmp_path_factory):
    """`pulumi up` on the ssh backend connects to nothing, so the alias can mean another host in each test."""
    made = Project(tmp_path_factory.mktemp("lab"))
    use_hosts(made, "Host lab\n  HostName 127.0.0.1\n  Port 9\n", "lab")
    return made


@pytest.fixture
def lab(lab_stack):
    """Given an SSH config with the alias `lab`, returns a project whose `ssh` stack is up on that host.

    It is as new, but for its stack, which is shared. To change or destroy one, see `use_hosts`.
    """
    project, before = copy.copy(lab_stack), {*lab_stack.root.iterdir(), *lab_stack.folder.iterdir()} - {lab_stack.home}
    project.env = dict(project.env)

    def use(config):
        (project.root / "ssh_config").write_text(config)
        return project

    yield use
    for path in {*project.root.iterdir(), *project.folder.iterdir()} - before:
        disk.remove(path)
