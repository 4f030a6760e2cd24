"""A Pulumi stack, read through the Pulumi CLI."""

import hashlib
import json
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuherd.agent.protocol.advice import fab, pulumi, set_config
from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core import history
from gpuherd.core.backends.interface import Resources, backends_in
from gpuherd.core.errors import suggest
from gpuherd.core.home import home_folder, write_atomically
from gpuherd.core.inventory import Inventory, inventory_output
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import current_login, pulumi_environment, pulumi_home, resources_in, state_folder

from ..progress import QUIET, Sink, StackSink

if TYPE_CHECKING:
    from gpuherd.agent.protocol.store_records import Hook
    from gpuherd.core.spec import ClusterSpec


_REMOTE, _REMOTE_SECONDS = "remote-", 60


class NoStack(HerdError):
    code = "no-stack"


class NoCluster(HerdError):
    """The stack exists, but has not been brought up or has been destroyed."""

    code = "no-cluster"


class HalfUp(NoCluster):
    """Its first `up` failed after renting some nodes."""

    code = "half-up"


@dataclass(frozen=True)
class Stack:
    """A stack of a project, with the folder that it is used from and the sink that hears of its progress."""

    given: str = ""
    """Its name; empty for the selected one."""
    base: Path = field(default_factory=Path)
    """In or below the project. Relative paths start here."""
    sink: Sink = QUIET
    keep_connections: bool = False
    """Leave logins open for a few minutes, for the next command."""

    def __post_init__(self) -> None:
        if self.given:
            object.__setattr__(self, "sink", StackSink(self.sink, self.given))

    @property
    def runs(self) -> Path:
        return self.base / "runs"

    @cached_property
    def folder(self) -> Path:
        for folder in (base := self.base.absolute(), *base.parents):
            if (folder / "Pulumi.yaml").exists() or (folder / "Pulumi.yml").exists():
                return folder
        raise PulumiError(
            f"There is no Pulumi.yaml in {base} or above.", "Go to your project, or run: gpuherd init .", "no-project"
        )

    @cached_property
    def name(self) -> str:
        return self.given or self.pulumi("stack", "--show-name").strip()

    def command(self, *words: str) -> list[str]:
        stack = [f"--stack={self.given}"] if self.given else []
        return [find_program("pulumi"), "--cwd", str(self.folder), *words, *stack]

    def pulumi(self, *words: str) -> str:
        """The output of a Pulumi command on this stack."""
        done = self._run(self.command("--non-interactive", *words))
        if done.returncode:
            raise self._explain(done.stderr.strip().removeprefix("error: "))
        return done.stdout

    def _run(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, env=pulumi_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def names(self) -> list[str]:
        """Of all the project's stacks."""
        listing = self._run(Stack("", self.base).command("--non-interactive", "stack", "ls", "--json"))
        return [stack["name"] for stack in json.loads(listing.stdout or "[]")]

    def _explain(self, complaint: str) -> HerdError:
        if re.search("no stack (named|selected)|no current stack|stack .* not found", complaint):
            names = self.names()
            make = f"{pulumi('stack', 'init', self.given or 'dev')} && {pulumi('up')}"
            if self.given:
                remedy = f"{suggest(self.given, names)} To make it, run: {make}"
                return NoStack(f"There is no stack named {self.given!r}.", remedy.strip())
            remedy = f"Run: {pulumi('stack', 'select', names[0])}" if names else f"Run: {make}"
            free = "" if names else f"\nThat rents on AWS. To try it for free, first: {set_config('backend', 'local')}"
            return NoStack("No stack is selected.", remedy + free)
        if "PULUMI_ACCESS_TOKEN" in complaint:
            return PulumiError(
                "Pulumi is not logged in.", f"To keep state on this machine, run: {pulumi('login', local=True)}"
            )
        if "passphrase" in complaint:
            return PulumiError(f"Pulumi cannot open the stack: {complaint}", "Set PULUMI_CONFIG_PASSPHRASE.")
        return PulumiError(f"Pulumi failed: {complaint}", f"Check the stack with: {pulumi('stack')}")

    def spec(self, secrets: bool = False) -> "ClusterSpec":
        """The config as it stands, which can be ahead of the last `pulumi up`. Secret keys count only if asked for."""
        from gpuherd.core.spec import ClusterSpec

        listed = json.loads(self.pulumi("config", "--json", *["--show-secrets"] * secrets))
        config = {key: item.get("value", "") for key, item in listed.items()}
        own = {key.partition(":")[2]: value for key, value in config.items() if key.startswith(f"{self.project}:")}
        return ClusterSpec.from_config({**own, "region": own.get("region") or config.get("aws:region", "")})

    def hook(self) -> "Hook | None":
        """The `notify` hook of a `local` or `ssh` cluster, as of the last `pulumi up`."""
        from gpuherd.core.notify import hook_in

        return hook_in(resources_in(json.loads(self.pulumi("stack", "export", "--show-secrets"))["deployment"]))

    def aws_profile(self) -> str | None:
        return json.loads(self.pulumi("config", "--json")).get("aws:profile", {}).get("value") or None

    @property
    def project(self) -> str:
        import yaml

        file = next(self.folder.glob("Pulumi.y*ml"))
        try:
            return str(yaml.safe_load(file.read_bytes())["name"])
        except (yaml.YAMLError, KeyError, TypeError):
            raise PulumiError(f"{file} is damaged, or has no `name`.", "Put a good copy there.") from None

    def resources(self) -> Resources:
        return resources_in(json.loads(self.pulumi("stack", "export"))["deployment"])

    def inventory(self) -> Inventory:
        if output := self._outputs().get("inventory"):
            return Inventory.from_output(output)
        resources = self.resources()
        if rented := [name for kind in backends_in(resources) for name in kind.rented_in(resources)]:
            raise HalfUp(
                f"The last `pulumi up` did not finish, but it rented {', '.join(rented)}, and the charges go on.",
                f"Finish it with: {fab('up')}\nOr end the charges with: {fab('down')}",
            )
        raise NoCluster("The cluster is down: this stack has no nodes.", f"Run: {pulumi('up')}")

    @property
    def _kept_outputs(self) -> Path:
        key = hashlib.sha256(os.fsencode(f"{self.folder}\0{self.given}")).hexdigest()[:16]
        return home_folder("cache", "outputs") / key

    def forget_outputs(self) -> None:
        """Before an act for which an answer that is a minute old will not do."""
        self._kept_outputs.unlink(missing_ok=True)

    def _outputs(self) -> dict[str, Any]:
        """The output `inventory`, as the stack's state holds it.

        The CLI takes longer than the rest of a deploy, so its answer is kept while the state seems untouched.
        """
        kept, stamp = self._kept_outputs, _state_stamp(self.folder)
        with suppress(FileNotFoundError, ValueError):
            seen, _, text = kept.read_text().partition("\n")
            if stamp and seen == stamp:
                outputs = dict(json.loads(text))
                if not stamp.startswith(_REMOTE) or _still_good(kept, outputs["inventory"]):
                    return outputs
        inventory = inventory_output(self.resources())
        if stamp:
            with suppress(OSError):  # It is only a cache, which the user may be clearing.
                write_atomically(kept, f"{stamp}\n{json.dumps({'inventory': inventory})}")
        return {"inventory": inventory}


def _still_good(kept: Path, inventory: dict[str, Any] | None) -> bool:
    """Whether the kept output of remote state may be used.

    Remote state cannot be watched. An `up` or `destroy` on this machine shows at once, and another's in a minute.
    """
    known = history.recall(inventory["cluster"]) if inventory else None
    recent = 0 <= time.time() - kept.stat().st_mtime < _REMOTE_SECONDS
    return bool(recent and inventory and known and known.inventory == Inventory.from_output(inventory))


def _state_stamp(project: Path) -> str:
    """A digest of the state.

    Changes whenever the login, the selected stack or any state in local files does. Empty if it cannot tell.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith("PULUMI_"))
    try:
        url, project_file = current_login(), next(project.glob("Pulumi.y*ml")).read_text()
        folder = None if re.search("^backend:", project_file, re.MULTILINE) else state_folder(url)
        states = [(path, path.stat()) for path in sorted(folder.glob(".pulumi/stacks/**/*.json*"))] if folder else []
        selections = [path.read_text() for path in sorted(pulumi_home().glob("workspaces/*"))]
    except (OSError, ValueError):
        return ""
    stamps = [(str(path), status.st_size, status.st_mtime_ns, status.st_ino) for path, status in states]
    everything = json.dumps([url, settings, project_file, stamps, selections])
    return ("" if states else _REMOTE) + hashlib.sha256(everything.encode()).hexdigest()
