"""One local node: a folder, a home inside it, an sshd that serves it on loopback, and its guard."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.agent.store import objects
from gpuherd.agent.system import disk, processes
from gpuherd.agent.system.local_node import MARKER, POWER_LOCK, processes_of, record, recorded, sshd_of
from gpuherd.core.backends import only_copies
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import own_state_identity
from gpuherd.core.ssh.keys import client_public_key, ensure_key
from gpuherd.core.ssh.route import ssh_quote

LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 140
# With no site-packages it starts in half the time. The agent imports only from itself, under any name.
_GUARD = "import sys; sys.path.append(sys.argv[1]); from agent.guard.on_local import main; main(*sys.argv[2:])"

# sshd drops the caller's environment. These are what a node needs to find programs, GPUs and packages.
_HANDED_ON = re.compile(
    r"PATH|LD_LIBRARY_PATH|LANG|LC_ALL|TMPDIR|(PIP|UV|HF_HUB|CUDA|NVIDIA|MAMBA|DOCKER|APPTAINER)_\w+|HF_ENDPOINT"
    r"|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
)
_PACKAGE_CONFIGS = (".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".condarc")


def check_machine() -> None:
    if sys.platform != "linux":
        raise NodeError("The local backend needs Linux or WSL.", "Use the aws or ssh backend from here.")
    find_program("sshd")


@dataclass(frozen=True)
class LocalNode:
    folder: Path

    @classmethod
    def create(cls, cluster: str, name: str) -> Self:
        node = cls(home_folder("local", cluster, name))
        objects.write(objects.Folder(node.store), store_keys.SETTINGS, {"state": own_state_identity()})
        for config in _PACKAGE_CONFIGS:
            if (source := Path.home() / config).is_file():
                (node.home / config).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, node.home / config)
        node.home.mkdir(exist_ok=True)
        write_atomically(node.folder / "host_key.pub", ensure_key(node.folder / "host_key") + "\n")
        write_atomically(node.folder / "authorized_keys", client_public_key() + "\n")
        try:
            node.start()
        except HerdError:
            node.destroy()
            raise
        return node

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def host_key(self) -> str:
        return (self.folder / "host_key.pub").read_text()

    @property
    def port(self) -> int:
        if port := disk.read_json(self.folder / "sshd.json").get("port"):
            return int(port)
        with contextlib.suppress(OSError, IndexError):
            return int(re.findall(rb"ListenAddress \S+:(\d+)", (self.folder / "sshd_config").read_bytes())[0])
        return 0

    @property
    def store(self) -> Path:
        return self.folder.parents[2] / "store" / self.folder.parent.name

    def sshd(self) -> processes.Process | None:
        return sshd_of(self.folder)

    def guard(self) -> processes.Process | None:
        return recorded(self.folder / "guard.json", "agent.guard", f"\0{self.folder}\0")

    def start(self) -> None:
        with disk.locked(self.folder / POWER_LOCK):
            if not self.sshd():
                self._start_sshd()
        self.ensure_guard()

    def ensure_guard(self) -> None:
        """A guard has a standby that replaces it. For when both are gone, each connection calls this."""
        if self.guard() or not (lock := disk.try_lock(self.folder / "guard.lock")):
            return
        with lock, (self.folder / "guard.log").open("a") as log, contextlib.ExitStack() as undo:
            # The guard inherits this, so a SIGTERM that comes while it starts waits until it can be heeded.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            guard = subprocess.Popen(
                [sys.executable, "-ISc", _GUARD, Path(disk.__file__).parents[2], self.folder, self.store],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**os.environ, MARKER: str(self.folder)},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            record(self.folder / "guard.json", guard.pid)
        deadline = time.monotonic() + 10  # Until it has started its standby, nothing would replace it.
        while guard.poll() is None and len(processes.family(None, [guard.pid])) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)

    def _start_sshd(self) -> None:
        """Start sshd, on its last port, if that is still free."""
        complaint = ""
        for wanted in (self.port, 0, 0, 0):
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((LOOPBACK, wanted))
                except OSError:
                    continue
                port = probe.getsockname()[1]
            if not (complaint := self._launch(port)):
                return
            if missing := re.search("Missing privilege separation directory: (.+)", complaint):
                Path(missing[1].strip()).mkdir(mode=0o755, parents=True, exist_ok=True)
        raise NodeError(f"sshd did not start in {self.folder}: {complaint}", "Run scripts/setup and try again.")

    def _launch(self, port: int) -> str:
        """Returns sshd's complaint, or nothing once it listens."""
        config, log = self.folder / "sshd_config", self.folder / "sshd.log"
        write_atomically(config, self._config(port))
        with log.open("w") as output:
            server = subprocess.Popen(
                [find_program("sshd"), "-D", "-e", "-f", config],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )
        record(self.folder / "sshd.json", server.pid, port=port, began=time.monotonic())
        while server.poll() is None:
            if "Server listening on" in log.read_text():
                return ""
            time.sleep(0.01)
        return log.read_text().strip() or f"exit status {server.returncode}"

    def _config(self, port: int) -> str:
        variables = {name: value for name, value in os.environ.items() if _HANDED_ON.fullmatch(name)}
        variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        # One package cache for all local nodes: they share a disk, and it outlasts `pulumi destroy`.
        variables.setdefault("UV_CACHE_DIR", str(home_folder("cache", "uv")))
        variables |= {"HOME": str(self.home), MARKER: str(self.folder)}
        words = [ssh_quote(f"{name}={value}") for name, value in variables.items() if "\n" not in value]
        settings = [
            f"ListenAddress {LOOPBACK}:{port}",
            f"HostKey {ssh_quote(self.folder / 'host_key')}",
            "AuthorizedKeysFile " + ssh_quote(self.folder / "authorized_keys").replace("%", "%%"),
            "AuthenticationMethods publickey",
            "PermitRootLogin prohibit-password",
            "PermitUserRC no",
            "StrictModes no",
            "PidFile none",
            "PrintMotd no",
            "MaxStartups 100",
            "Subsystem sftp internal-sftp",
            f"SetEnv {' '.join(words)}",
        ]
        return "\n".join(settings) + "\n"

    def processes(self) -> list[processes.Process]:
        return processes_of(self.folder)

    def signal_guard(self) -> None:
        """Send the guard SIGTERM. As at a machine's shutdown, it lets the job save, mirrors, and then ends the node."""
        if self.sshd():
            with contextlib.suppress(OSError):
                self.ensure_guard()
        processes.send(filter(None, [self.guard()]), signal.SIGTERM)

    def stop(self) -> None:
        deadline, told = time.monotonic() + _STOP_SECONDS, None
        self.signal_guard()
        while (guard := self.guard()) and time.monotonic() < deadline:
            if guard != told:  # One that has taken over has not heard.
                processes.send([told := guard], signal.SIGTERM)
            time.sleep(0.02)
        if survivors := processes.kill_all(self.processes):
            pids = " ".join(str(process.pid) for process in survivors)
            raise NodeError(f"Processes of {self.folder.name} would not end: {pids}.", "End them and try again.")

    def destroy(self, force: bool = False) -> None:
        """Without `force`, a store that cannot take the node's files keeps it, stopped, from being deleted."""
        from gpuherd.agent.guard.on_local import mirror_of

        self.stop()
        with contextlib.suppress(*[Exception] * force):
            if not mirror_of(self.folder, self.store).copy():  # Whatever the guard had no time for.
                only_copies.check_nothing_was_left(objects.Folder(self.store), self.folder.name)
        disk.remove(self.folder)
        with contextlib.suppress(OSError):  # Other nodes of the cluster are still there.
            self.folder.parent.rmdir()
