"""Let a node that is added to the cluster find the queue, with no client attached.

While jobs wait for room, the first node's guard keeps in the store how the scheduler is reached. Another node's guard
that finds this has its node start a worker. It logs in to its own node for that, so that the jobs get the same
environment as those that a client has started, and do not end with the guard.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ..jobs import batches
from ..protocol import store_keys
from ..protocol.batches import Seat, Vacancy
from ..protocol.errors import HerdError
from ..protocol.records import decode
from ..store import objects
from ..system import disk

_COMMAND = "exec python3 -Xutf8 -ISc 'import sys;exec(sys.stdin.buffer.readline())' gpuherd-agent"
_PROGRAM = "sys.path.append({!a}); from {}.dispatch.daemons import volunteer; volunteer({!a}, {!a}, {!a})\n"
_ALIAS = "gpuherd-itself"


class OwnLogin(NamedTuple):
    """The node's sshd, as seen from the node."""

    port: int
    host_key: Path
    """The public one."""
    authorized_keys: Path


class Vacancies:
    def __init__(self, store: objects.Store, root: Path, node: str, machine: str, login: OwnLogin) -> None:
        self.store, self.root, self.node, self.machine, self.login = store, root, node, machine, login
        self._last: object = None
        """The vacancy that was last published or answered."""

    def watch(self, seconds: float) -> None:
        """Look every so many seconds, for as long as the guard lives."""

        step = self._publish if self.node == "node0" else self._answer

        def loop() -> None:
            while True:
                with contextlib.suppress(HerdError, OSError, subprocess.SubprocessError):
                    step()
                time.sleep(seconds)

        threading.Thread(target=loop, daemon=True).start()

    def _publish(self) -> None:
        vacancy = disk.read_json(batches.vacancy_file(self.root))
        if vacancy != self._last:
            if vacancy:
                objects.write(self.store, store_keys.VACANCY, vacancy)
            else:
                self.store.delete(store_keys.VACANCY)
            self._last = vacancy

    def _answer(self) -> None:
        if batches.is_paused(self.root) or disk.is_locked(batches.folder(self.root) / "worker.lock"):
            return
        vacancy = decode(Vacancy, objects.read(self.store, store_keys.VACANCY))
        if vacancy and vacancy != self._last:
            seat = Seat(cluster=vacancy["cluster"], node=self.node, machine=self.machine, address="", limits=None)
            package, top = __name__.rsplit(".", 2)[0], Path(__file__).parents[__name__.count(".")]
            self._run_logged_in(_PROGRAM.format(str(top), package, str(self.root), seat, vacancy))
            self._last = vacancy

    def _run_logged_in(self, program: str) -> None:
        key, known_hosts = self.root / "own_key", self.root / "own_host"
        self.root.mkdir(mode=0o700, exist_ok=True)
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True, timeout=60)
        line = f'restrict,from="127.0.0.1" {key.with_suffix(".pub").read_text()}'
        if line not in self.login.authorized_keys.read_text():
            with self.login.authorized_keys.open("a") as file:
                file.write(line)
        known_hosts.write_text(f"{_ALIAS} {self.login.host_key.read_text()}")
        options = ["BatchMode=yes", "IdentitiesOnly=yes", f"HostKeyAlias={_ALIAS}", "StrictHostKeyChecking=yes"]
        options += [f"IdentityFile=./{key.name}", f"UserKnownHostsFile=./{known_hosts.name}"]
        command = ["ssh", "-F", os.devnull, "-p", str(self.login.port), *(f"-o{each}" for each in options)]
        subprocess.run(
            [*command, "127.0.0.1", _COMMAND],
            input=program.encode(),
            stdout=sys.stderr,
            cwd=self.root,
            check=True,
            timeout=60,
        )
