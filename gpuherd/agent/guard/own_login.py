"""The guard's way to start the queue's processes: it logs in to its own node.

So the jobs get the same environment as those that a client has started, and do not end with the guard.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Callable, NamedTuple

from ..protocol.frames import SSH_COMMAND

_PROGRAM = "sys.path.append({top!a}); from {package}.{module} import {function}; {function}(*{arguments!a})\n"
_ALIAS = "gpuherd-itself"
_SECONDS = 120


class OwnLogin(NamedTuple):
    """The node's sshd, as seen from the node."""

    port: int
    host_key: Path
    """The public one."""
    authorized_keys: Path
    await_boot: Callable[[], object] = lambda: None
    """Returns once jobs can run. The guard is up sooner than the GPU's driver."""

    def call(self, root: Path, name: str, *arguments: object) -> None:
        """Call the agent's function of that dotted name, with the node's folder and these plain values."""
        self.await_boot()
        module, _, function = name.rpartition(".")
        program = _PROGRAM.format(
            top=str(Path(__file__).parents[__name__.count(".")]),
            package=__name__.rsplit(".", 2)[0],
            module=module,
            function=function,
            arguments=[str(root), *arguments],
        )
        key, known_hosts = root / "own_key", root / "own_host"
        root.mkdir(mode=0o700, exist_ok=True)
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True, timeout=_SECONDS)
        line = f'restrict,from="127.0.0.1" {key.with_suffix(".pub").read_text()}'
        if line not in self.authorized_keys.read_text():
            with self.authorized_keys.open("a") as file:
                file.write(line)
        known_hosts.write_text(f"{_ALIAS} {self.host_key.read_text()}")
        options = ["BatchMode=yes", "IdentitiesOnly=yes", f"HostKeyAlias={_ALIAS}", "StrictHostKeyChecking=yes"]
        options += [f"IdentityFile=./{key.name}", f"UserKnownHostsFile=./{known_hosts.name}"]
        command = ["ssh", "-F", os.devnull, "-p", str(self.port), *(f"-o{each}" for each in options)]
        subprocess.run(
            [*command, "127.0.0.1", SSH_COMMAND],
            input=program.encode(),
            stdout=sys.stderr,
            cwd=root,
            check=True,
            timeout=_SECONDS,
        )
