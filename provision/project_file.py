"""A project's `Pulumi.yaml`. It names nothing of one machine, so that a clone works wherever gpuherd is installed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gpuherd.agent.protocol.advice import pulumi
from gpuherd.core.pulumi_state import project_file

_WHY_PIP = "Without this, a uv.lock or poetry.lock makes Pulumi choose another environment."
_WHY_REFRESH = "Without this, `pulumi destroy` fails once EC2 has forgotten a node that ended."
_RUNTIME = ["runtime:", "  name: python", "  options:", f"    toolchain: pip  # {_WHY_PIP}"]
"""With no `virtualenv`, Pulumi runs the program with the active environment's Python."""


def render(name: str, config_keys: Mapping[str, str], main: str = "") -> str:
    """The text of a new file. `config_keys` has each key's description."""
    lines = [f"name: {name}", "description: A GPU cluster for `fab deploy`"]
    if main:
        lines.append(f"main: {main}")
    lines += [*_RUNTIME, "options:", f"  refresh: always  # {_WHY_REFRESH}"]
    lines += ['# An empty default means "not set". Types and real defaults are in gpuherd\'s ClusterSpec.', "config:"]
    lines += [f'  {key}: {{default: "", description: {json.dumps(text)}}}' for key, text in config_keys.items()]
    return "\n".join(lines) + "\n"


def _settings(content: bytes) -> dict[str, Any]:
    """Empty for a damaged file, of which Pulumi says what is wrong."""
    try:
        settings = yaml.safe_load(content)
    except yaml.YAMLError:
        return {}
    return settings if isinstance(settings, dict) else {}


def _runtime_options(settings: dict[str, Any]) -> dict[str, Any]:
    runtime = settings.get("runtime")
    options = runtime.get("options") if isinstance(runtime, dict) else None
    return options if isinstance(options, dict) else {}


def _has_released_runtime(settings: dict[str, Any]) -> bool:
    """Whether an earlier `gpuherd init` wrote the runtime, as opposed to the user of a Pulumi program of their own."""
    options = _runtime_options(settings)
    if "instanceType" not in (settings.get("config") or {}) or not options.keys() <= {"toolchain", "virtualenv"}:
        return False
    return options.get("toolchain", "pip") == "pip" and options != {"toolchain": "pip"}


def mend(folder: Path) -> str:
    """Put today's `runtime` in place of one that an earlier release wrote. Returns what to tell the user, if anything.

    All other lines stay as they are.
    """
    path = project_file(folder.absolute())
    if path is None or not _has_released_runtime(settings := _settings(content := path.read_bytes())):
        return ""
    lines = content.splitlines(keepends=True)
    first = next((number for number, line in enumerate(lines) if line.startswith(b"runtime:")), None)
    if first is None:
        return ""
    end = first + 1
    while end < len(lines) and lines[end].startswith(b" "):
        end += 1
    ending = b"\r\n" if lines[first].endswith(b"\r\n") else b"\n"
    lines[first:end] = [line.encode() + ending for line in _RUNTIME]
    if _settings(b"".join(lines)) != settings | _settings("\n".join(_RUNTIME).encode()):
        return ""
    path.write_bytes(b"".join(lines))
    return f"Mended {path}: Pulumi now uses the active Python environment, on any machine. Commit that change."


def needed_by_hand(folder: Path) -> list[str]:
    """What the file still needs after `mend`, as instructions.

    `refresh` is not added unasked: until an `up` has recorded the AWS account, a refresh in another drops every node.
    """
    path = project_file(folder.absolute())
    if path is None or not (settings := _settings(path.read_bytes())):
        return []
    options, needed = _runtime_options(settings), []
    if "toolchain" not in options:
        needed.append(f"Add `toolchain: pip` under runtime's options. {_WHY_PIP}")
    if (virtualenv := options.get("virtualenv")) and not (path.parent / str(virtualenv)).exists():
        needed.append(f"Remove `virtualenv`. There is no {virtualenv} here, so Pulumi would make one without gpuherd.")
    if "refresh" not in (settings.get("options") or {}):
        needed.append(
            f"Add the line `options: {{refresh: always}}`. {_WHY_REFRESH} A refresh in the wrong AWS account "
            f"would forget the nodes, so for each stack that is up, first record its account with: {pulumi('up')}"
        )
    return needed
