"""The `ssh` backend: machines that the user already has. Nothing here can power one off."""

import os
import re
import time
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from gpuherd.agent.protocol.advice import set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.agent.store.objects import Folder
from gpuherd.core.backends import left_on_hosts
from gpuherd.core.backends.interface import Backend, LiveNode, Progress, Resources, StackSettings
from gpuherd.core.checks import Check
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh import login
from gpuherd.core.ssh.link import Link, settings
from gpuherd.core.ssh.route import FAST_CIPHER, Route

if TYPE_CHECKING:
    from gpuherd.core.audit_findings import Survey
    from gpuherd.core.spec import ClusterSpec


_FORGET_SECONDS = 3600
_HOST = re.compile(
    r"(?:(?P<user>[\w.][\w.@\\-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<v6>[0-9a-fA-F:.]+)\])(?::(?P<port>\d{1,5}))?"
)


def route_to(host: str) -> Route:
    """`[user@]host[:port]` as OpenSSH takes it."""
    parts = _HOST.fullmatch(host)
    if not parts or not 0 < int(parts["port"] or 22) < 65536:
        raise ConfigError(
            f"Config hosts cannot hold {host!r}.",
            "Write [user@]host[:port] or an alias from your SSH config, with commas between hosts.",
        )
    options = {key: value for key, value in (("User", parts["user"]), ("Port", parts["port"])) if value}
    return Route(parts["name"] or parts["v6"], options, own_config=True)


def _login_route(host: str) -> Route:
    route = route_to(host)
    known = settings(route)
    config = dict(known)
    # Of the ciphers that the user's config allows, the fast one first.
    options = {**route.options, "Ciphers": ",".join(sorted(config["ciphers"].split(","), key=FAST_CIPHER.__ne__))}
    if login.can_ask():  # OpenSSH counts the wait for a second factor against these limits.
        options["ServerAliveCountMax"] = "24"
        options |= {"ConnectTimeout": "600"} if config.keys() & {"proxyjump", "proxycommand"} else {}
    if "controlpath" in config and config["controlpersist"] == "no":  # Or our end would cut all who joined us.
        options["ControlMaster"] = "no"
    route = replace(route, options=options, identity="" if "controlpath" in config else repr(known))
    # OpenSSH offers an agent's keys before a configured one, and a server hangs up after six.
    if os.environ.get("SSH_AUTH_SOCK") and _keys(known) != _keys(settings(Route("default"))):
        note = login.first_try_note(route)
        if not note.exists() or time.time() - note.stat().st_mtime > _FORGET_SECONDS:
            return replace(route, first_try={"IdentitiesOnly": "yes", "PreferredAuthentications": "publickey"})
    return route


def _keys(known: list[tuple[str, str]]) -> list[str]:
    return [value for key, value in known if key == "identityfile"]


def leave(host: str, work_dir: str, kind: type[Link] = Link) -> list[str]:
    """End our jobs on a host and delete all but their results. Returns the folders that still hold some."""
    with kind(host, _login_route(host), work_dir, lambda: "", keep_for=PurePosixPath(work_dir).parent.name) as link:
        remains = link.agent().leave()
    left_on_hosts.note(work_dir, remains)
    return remains["folders"]


class HostsBackend(Backend):
    @classmethod
    def preflight(cls, stack: StackSettings, spec: "ClusterSpec", inventory: Inventory | None) -> list[Check]:
        try:
            for host in spec.hosts:
                route_to(host)
        except ConfigError as error:
            return [Check("hosts", "fail", error.cause, error.remedy)]
        if not spec.hosts:
            return [Check("hosts", "fail", "No host is named.", f"Run: {set_config('hosts', 'HOST')}")]
        return []

    @classmethod
    def rented_in(cls, resources: Resources) -> list[str]:
        return []

    @classmethod
    def survey(cls, stack: StackSettings, results: bool) -> "Survey":
        """Nothing on the user's own hosts is charged for, and there is no list of them to search."""
        from gpuherd.core.audit_findings import Survey

        return Survey()

    def live_nodes(self) -> list[LiveNode]:
        return [LiveNode(node, "running") for node in self.inventory.nodes]

    def route(self, node: Node, progress: Progress) -> Route:
        return _login_route(node.id)

    def unreachable_remedy(self, node: Node) -> str:
        return f"Check that {node.id} is on and in reach (a VPN, say); plain ssh to it has to work."

    def store(self) -> Folder | None:
        """Only once the cluster is destroyed, for the records of what stays on the hosts."""
        return Folder(Path(self.inventory.store)) if self.inventory.store else None

    def limits_to_send(self, rank: int) -> dict[str, object] | None:
        return self.inventory.guarded.of_host(rank)._asdict()

    def stop(self, progress: Progress) -> None:
        progress("The hosts are yours, so they stay on.")

    def start(self, progress: Progress) -> None:
        progress("The hosts are yours, and gpuherd never stopped them.")
