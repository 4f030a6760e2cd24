"""Where Pulumi keeps its state, and how to read it."""

import functools
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core.programs import find_program

SOLD_OUT = "sold-out"
"""The code of a failed update that waiting can mend."""


class Locked(PulumiError):
    """Another update holds the stack."""

    code = "locked"


def update_failed(output: str, remedy: str, code: str = "") -> PulumiError:
    """The error for a `pulumi up` that failed with this output."""
    errors = re.findall(r"^\s*(?:error:|\*) (.+)", output, re.MULTILINE)
    first = next((line for line in errors if not line.endswith(("occurred:", "update failed"))), "see above")
    return PulumiError(f"`pulumi up` failed: {first}", remedy, code)


def resources_in(deployment: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return (deployment or {}).get("resources") or []


def current_login(folder: Path | None = None) -> str:
    """In Pulumi's own order. `folder` is in or below a project."""
    return os.environ.get("PULUMI_BACKEND_URL") or (project_login(folder) if folder else "") or stored_login()


def stored_login() -> str:
    with suppress(OSError, ValueError, KeyError, TypeError, HerdError, subprocess.SubprocessError):
        stored = _credentials().read_bytes()
        return _login_from_cli(stored) if has_encrypted_login() else str(json.loads(stored)["current"])
    return ""


def _credentials() -> Path:
    return Path(os.environ.get("PULUMI_CREDENTIALS_PATH") or pulumi_home(), "credentials.json")


def has_encrypted_login() -> bool:
    """From 3.258 on, the CLI can keep the file so that only it can read it."""
    with suppress(OSError):
        return b"$pulumiSecureStore" in _credentials().read_bytes()
    return False


@functools.cache
def _login_from_cli(stored: bytes) -> str:
    """Asked once for each content of the file, and outside any project."""
    command = [find_program("pulumi"), "--non-interactive", "whoami", "--json"]
    settings = {name: value for name, value in pulumi_environment().items() if name != "PULUMI_BACKEND_URL"}
    said = subprocess.check_output(command, cwd="/", env=settings, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    # For Pulumi Cloud it names the user's page, and a login takes the API.
    return re.sub(r"^https://app\.([^/]+)/.*", r"https://api.\1", json.loads(said)["url"])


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
    """The variables to run Pulumi with. It runs the program with this very Python, whichever environment is active.

    Where the user has chosen no passphrase it is the empty one. A stack has no secret but `notify`.
    """
    defaults = {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    if not os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE"):
        defaults["PULUMI_CONFIG_PASSPHRASE"] = ""
    return {**defaults, **os.environ, "PULUMI_PYTHON_CMD": sys.executable}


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
