"""Kept connections: OpenSSH's control sockets, which spare later commands the login and its questions."""

import contextlib
import os
import stat
import subprocess
from pathlib import Path

from gpuherd.agent.protocol.manifest import digest
from gpuherd.core.programs import find_program
from gpuherd.core.ssh.route import Route

KEEP_SECONDS = 300


def _folder() -> Path | None:
    """The folder of control sockets.

    Under /tmp, since a socket's path has to be short. None unless it is ours alone.
    """
    folder = Path(f"/tmp/gpuherd-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return None


def control_path(cluster: str, route: Route) -> Path | None:
    """Where the connection is kept, if it may be. Any change to the way there or the login gives another."""
    folder = _folder() if cluster and route.identity else None
    return folder and folder / f"{digest(cluster.encode())[:12]}-{digest(route.identity.encode())[:12]}"


def options(path: Path | None) -> dict[str, str]:
    return {"ControlMaster": "auto", "ControlPath": str(path), "ControlPersist": str(KEEP_SECONDS)} if path else {}


def end(path: Path) -> None:
    command = [find_program("ssh"), "-F", os.devnull, "-S", str(path), "-O", "exit", "kept"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    path.unlink(missing_ok=True)


def end_all(cluster: str) -> None:
    folder = _folder()
    for path in folder.glob(f"{digest(cluster.encode())[:12]}-*") if folder else ():
        end(path)
