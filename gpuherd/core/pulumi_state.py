"""Where Pulumi keeps its state, and how to read it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote


def resources_in(deployment: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return (deployment or {}).get("resources") or []


def current_login() -> str:
    if url := os.environ.get("PULUMI_BACKEND_URL"):
        return url
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads((pulumi_home() / "credentials.json").read_text())["current"])
    return ""


def pulumi_environment() -> dict[str, str]:
    """Where the user has chosen no passphrase it is the empty one. A stack has no secret but `notify`."""
    defaults = {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    if not os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE"):
        defaults["PULUMI_CONFIG_PASSPHRASE"] = ""
    return {**defaults, **os.environ}


def state_folder(login: str) -> Path | None:
    """Where a login keeps its state, if that is on this machine."""
    local = login.startswith(("file:///", "file://~"))
    return Path(unquote(login.removeprefix("file://").partition("?")[0])).expanduser() if local else None


def pulumi_home() -> Path:
    return Path(os.environ.get("PULUMI_HOME") or "~/.pulumi").expanduser()
