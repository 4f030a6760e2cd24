"""A real `fabric.Connection` that takes a node's route: its way there, its keys and its pinned host key."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
from pathlib import Path
from typing import Any

import fabric
import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.ssh import login
from gpuherd.core.ssh.link import settings, ssh_command
from gpuherd.core.ssh.route import Route


class _StartAtHome(fabric.Remote):  # type: ignore[misc]
    def send_start_message(self, command: str) -> None:
        super().send_start_message(f"cd; {command}")


class NodeConnection(fabric.Connection):  # type: ignore[misc]
    """A Fabric connection to a node.

    Its `host` is the node's name. OpenSSH resolves the route and passes any jump host; paramiko logs in.
    """

    _route = Route("")
    _settings: dict[str, str] = {}  # noqa: RUF012  Fabric takes what its class lacks for a config key.
    _proxy: "subprocess.Popen[bytes] | None" = None

    def __init__(self, name: str, route: Route, config: Any = None, **options: Any) -> None:
        resolved = settings(route)
        self._route, self._settings = route, dict(resolved)
        config = config.clone() if config else fabric.Config(overrides={"load_ssh_configs": False})
        if route.home:
            config.runners.remote = _StartAtHome
        keys = [self._expand(value) for key, value in resolved if key == "identityfile"]
        given = {**config.connect_kwargs, **options.pop("connect_kwargs", {})}
        config.connect_kwargs = {"look_for_keys": False, "allow_agent": self._settings.get("identityagent") != "none"}
        options = {
            "user": self._settings["user"],
            "port": int(self._settings["port"]),
            "connect_timeout": config.timeouts.connect or 15,
            **options,
        }
        super().__init__(
            name, config=config, gateway=True, connect_kwargs={**config.connect_kwargs, **given}, **options
        )
        self.host = name
        self.connect_kwargs["key_filename"] = [*given.get("key_filename", ()), *filter(os.path.isfile, keys)]
        self.client.set_missing_host_key_policy(paramiko.RejectPolicy())
        for kind, key in self._host_keys().items():
            self.client.get_host_keys().add(_known_as(name, self.port), kind, key)

    def _expand(self, text: str) -> str:
        """Expand openSSH's tokens, which it leaves in what it prints."""
        values = {"%": "%", "n": self._route.destination, "d": str(Path.home())}
        values |= {"h": self._settings["hostname"], "p": self._settings["port"], "r": self._settings["user"]}
        return os.path.expanduser(re.sub("%(.)", lambda token: values.get(token[1], token[0]), text))

    def _host_keys(self) -> Any:
        known, found = self._settings, paramiko.HostKeys()
        name = known.get("hostkeyalias") or _known_as(known["hostname"], int(known["port"]))
        for file in re.split(" (?=[/~])", f"{known['userknownhostsfile']} {known['globalknownhostsfile']}"):
            path = Path(file).expanduser()
            for line in path.read_text(errors="replace").splitlines() if path.is_file() else ():
                with contextlib.suppress(InvalidHostKey, paramiko.SSHException):
                    if (entry := HostKeyEntry.from_line(line)) and found._hostname_matches(name, entry):
                        found.add(name, entry.key.get_name(), entry.key)
        if name not in found:
            remedy = f"Check and accept it once with: ssh {shlex.quote(self._route.destination)}"
            raise HerdError(f"The host key of {self.host} is not known yet.", remedy, "host-key")
        return found[name]

    def open_gateway(self) -> socket.socket:
        known = self._settings
        if jumps := known.get("proxyjump"):
            before, _, last = jumps.rpartition(",")
            ssh, *words = ssh_command(Route(f"ssh://{last}", {"ProxyJump": before} if before else {}, own_config=True))
            command = shlex.join([ssh, "-W", f"[{known['hostname']}]:{known['port']}", *words])
        elif not (command := self._expand(known.get("proxycommand", ""))):
            return socket.create_connection((known["hostname"], self.port), self.connect_timeout)
        self._end_proxy()
        ours, theirs = socket.socketpair()
        with theirs:
            self._proxy = subprocess.Popen(
                ["sh", "-c", f"exec {command}"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=login.environment() if self._route.own_config else None,
            )
        return ours

    def sftp(self) -> Any:
        client = super().sftp()
        if self._route.home and not client.getcwd():
            client.chdir(self._route.home)
        return client

    def close(self) -> None:
        super().close()
        self.client.close()  # Fabric leaves open one whose login failed.
        self._end_proxy()

    def _end_proxy(self) -> None:
        if self._proxy:
            self._proxy.terminate()
            self._proxy.wait()


def _known_as(host: str, port: int) -> str:
    return host if port == 22 else f"[{host}]:{port}"
