"""A tunnel from a port on this machine to a server on a node. It mends itself."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import NodeError, UsageError
from gpuherd.agent.protocol.replies import ServiceRecord
from gpuherd.core.ssh import login
from gpuherd.core.ssh.link import ssh_command

from ..cluster.nodes import Nodes
from .relay import relaying
from .shell import proven_route

_TUNNEL_UP = b"gpuherd-tunnel-up"


def listen(asked: int, usual: int) -> socket.socket:
    """This machine's end. It is held from now on, so that nobody else can take its port and be sent a token."""
    for port in (asked,) if asked else (usual, 0):
        try:
            return socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError):
            continue
    raise UsageError(f"Port {asked} is not free on this machine.", "Choose another with --port, or leave that out.")


def address_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}/"


def keep_open(
    cluster: Nodes, node: str, listener: socket.socket, server: ServiceRecord, opened: Callable[[], object]
) -> None:
    """Forward until interrupted, or until the node stops. `opened` is called the first time that it works."""
    # OpenSSH would serve every account on a port, so its end is a private socket. That needs a short path.
    with tempfile.TemporaryDirectory(prefix="gpuherd-tunnel-", dir="/tmp") as folder:
        end = Path(folder, "socket")
        with relaying(listener, end, server.get("certificate", "")):
            _forward(cluster, node, end, f"{server.get('host', '127.0.0.1')}:{server['port']}", opened)


def _forward(cluster: Nodes, node: str, end: Path, there: str, opened: Callable[[], object]) -> None:
    state = "new"
    while True:
        route = proven_route(link := cluster.link(node))
        kept = link.kept if cluster.backend.allots() else {}  # A login node would ask for a second factor again.
        cluster.refresh()
        end.unlink(missing_ok=True)
        forward = {
            "LocalForward": f"{end} {there}",
            "ControlPath": "none",
            "RemoteCommand": "none",
            **kept,
        }
        # With `cat` at the far end the tunnel closes when we do, however we die.
        command = [*ssh_command(route, RequestTTY="no", **forward), f"echo {_TUNNEL_UP.decode()}; cat"]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=login.environment() if route.own_config else None,
            start_new_session=True,
        ) as ssh:
            try:
                line = b""
                for line in ssh.stdout or ():
                    if _TUNNEL_UP in line:
                        opened() if state == "new" else cluster.sink.say("The tunnel is back")
                        state = "open"
                    elif b"administratively prohibited" in line:
                        remedy = "Ask its administrator to set AllowTcpForwarding in sshd_config."
                        raise NodeError(f"{node} forbids tunnels, so its server cannot be reached.", remedy)
            finally:
                ssh.terminate()
                if kept:  # The socket is the kept connection's.
                    subprocess.run([command[0], "-O", "cancel", *command[1:-1]], capture_output=True)
        if state == "new":
            raise UsageError(
                f"No tunnel to {node}: {line.decode(errors='replace').strip()}", f"Check with: {fab('doctor')}"
            )
        if state == "open":
            cluster.sink.say(f"The tunnel dropped; the server on {node} goes on. Trying again")
        state = "down"
        time.sleep(1)
