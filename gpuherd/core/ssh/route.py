"""A route: the settings with which OpenSSH reaches a node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.inventory import Node
from gpuherd.core.ssh.keys import client_key_path

FAST_CIPHER = "aes128-gcm@openssh.com"
"""OpenSSH's default takes several times the CPU, and limits a large transfer."""


@dataclass(frozen=True)
class Route:
    """How OpenSSH reaches a node."""

    destination: str
    options: Mapping[str, str] = field(default_factory=dict)
    """`ssh_config` settings, with values as they would stand in that file."""
    own_config: bool = False
    """The user's SSH config, agent and known hosts apply, and a password may be asked for."""
    first_try: Mapping[str, str] = field(default_factory=dict)
    """More settings, which are dropped if the login is refused with them."""
    home: str = ""
    """The node's HOME, where its sshd starts in another folder."""
    identity: str = ""
    """All that decides where it leads and who logs in. Without it, no connection is kept for later commands."""


def ssh_quote(value: object) -> str:
    """One word of an OpenSSH config file."""
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def pinned_route(node: Node, alias: str, host_key: str, **options: str) -> Route:
    """A route with our key that accepts only `host_key`, pinned to `alias` since addresses get reused."""
    known_hosts = home_folder("known_hosts") / alias
    line = f"{alias} {host_key.strip()}\n"
    if not known_hosts.exists() or known_hosts.read_text() != line:
        write_atomically(known_hosts, line)
    return Route(
        node.host,
        {
            "Port": str(node.port),
            "User": node.user,
            "IdentityFile": ssh_quote(client_key_path()).replace("%", "%%"),
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "HostKeyAlias": alias,
            "UserKnownHostsFile": ssh_quote(known_hosts).replace("%", "%%"),
            "GlobalKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "yes",
            "UpdateHostKeys": "no",
            "BatchMode": "yes",
            "Ciphers": f"^{FAST_CIPHER}",
            **options,
        },
        identity=f"{node.user}@{node.host}:{node.port} {line} {options}",
    )
