"""Where Pulumi keeps its state, and how to read it."""

import hashlib
import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote


def resources_in(deployment: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return (deployment or {}).get("resources") or []


def current_login(folder: Path | None = None) -> str:
    """In Pulumi's own order. `folder` is in or below a project."""
    return os.environ.get("PULUMI_BACKEND_URL") or (project_login(folder) if folder else "") or stored_login()


def stored_login() -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((pulumi_home() / "credentials.json").read_text())["current"])
    return ""


def project_file(folder: Path) -> Path | None:
    """That of the project which `folder` is in."""
    candidates = (above / name for above in (folder, *folder.parents) for name in ("Pulumi.yaml", "Pulumi.yml"))
    return next(filter(Path.exists, candidates), None)


def project_login(folder: Path) -> str:
    """`backend.url` in Pulumi.yaml, which is how a team shares its state."""
    with suppress(OSError):
        if (file := project_file(folder.absolute())) and b"backend" in (text := file.read_bytes()):
            import yaml

            with suppress(yaml.YAMLError, KeyError, TypeError):
                return str(yaml.safe_load(text)["backend"]["url"])
    return ""


def state_identity(login: str, folder: Path) -> str:
    """Equal wherever a login means the same state. A path means other state on another machine."""
    words = [login]
    if state := state_folder(login, folder):
        words = [str(state.resolve()), socket.gethostname()]
        with suppress(OSError):
            words.append(Path("/etc/machine-id").read_text())
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


def own_state_identity() -> str:
    """In a Pulumi program or provider: that of the stack which it runs for."""
    return state_identity(current_login(Path.cwd()), Path.cwd())


def pulumi_environment() -> dict[str, str]:
    """Where the user has chosen no passphrase it is the empty one. A stack has no secret but `notify`."""
    defaults = {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    if not os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE"):
        defaults["PULUMI_CONFIG_PASSPHRASE"] = ""
    return {**defaults, **os.environ}


def state_folder(login: str, folder: Path | None = None) -> Path | None:
    """Where a login keeps its state, if that is on this machine. A relative path starts at the project of `folder`."""
    if not login.startswith("file://"):
        return None
    path = Path(unquote(login.removeprefix("file://").partition("?")[0])).expanduser()
    if path.is_absolute():
        return path
    return file.parent / path if folder and (file := project_file(folder.absolute())) else None


def pulumi_home() -> Path:
    return Path(os.environ.get("PULUMI_HOME") or "~/.pulumi").expanduser()
