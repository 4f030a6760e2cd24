"""Keep `Pulumi.STACK.yaml` and the stack's state private. They hold `notify`, under an empty passphrase."""

import contextlib
import os
import re
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

from gpuherd.agent.protocol.advice import pulumi
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.pulumi_state import current_login, project_file, state_folder

PATTERN = "Pulumi.*.yaml"


def _git(folder: Path, *words: str) -> str | None:
    """What it prints. None if it fails, as it does outside a repository, or is not installed."""
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", *words], cwd=folder, capture_output=True)
    return None if done.returncode else os.fsdecode(done.stdout)


def exclude(folder: Path, pattern: str) -> None:
    """Have this clone ignore a pattern in `folder`, with no change to the user's files."""
    answer = _git(folder, "rev-parse", "--show-prefix", "--git-path", "info/exclude")
    if answer is None:
        return
    prefix, path = answer.splitlines()
    file, line = folder / path, os.fsencode("/" + re.sub(r"[\\*?\[]", r"\\\g<0>", prefix) + pattern)
    file.parent.mkdir(exist_ok=True)
    with file.open("a+b") as rules:
        rules.seek(0)
        if line not in rules.read().splitlines():
            rules.write(b"\n" + line + b"\n")


def protect_notify(folder: Path, stack: str) -> None:
    """For a stack with a hook, in or below whose project `folder` is. Refuses if a clone would give the hook away."""
    project = project_file(folder)
    file = project and project.with_name(f"Pulumi.{stack}{project.suffix}")
    if not (file and file.exists() and _is_readable(file.read_text("utf-8", "replace"))):
        return
    _close_to_readers(file)
    if state := state_folder(current_login(folder), folder):
        _close_to_readers(state / ".pulumi")
    exclude(file.parent, f"Pulumi.*{file.suffix}")
    if _git(file.parent, "ls-files", "--", file.name):
        raise ConfigError(
            f"git tracks {file.name}, so anyone with a clone could read the address in notify.",
            f"Take it out of git, and change the hook if it has been pushed: git rm --cached {shlex.quote(file.name)}\n"
            "Or keep it in git, set notify with --secret, and choose a passphrase: "
            f"{pulumi('stack', 'change-secrets-provider', 'passphrase')}",
        )


def _close_to_readers(path: Path) -> None:
    """Shut out the accounts that can only read it. Those that can write to it share the stack."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # It is another sharer's, then.
        mode = stat.S_IMODE(path.stat().st_mode)
        for write, everything in ((stat.S_IWGRP, stat.S_IRWXG), (stat.S_IWOTH, stat.S_IRWXO)):
            if not mode & write:
                mode &= ~everything
        path.chmod(mode)


def _is_readable(text: str) -> bool:
    """Whether the file has the hook in plain text, or under the empty passphrase."""
    if not re.search(r"(?m)^\s+[\w.-]+:notify:\s+secure:", text):
        return bool(re.search(r"(?m)^\s+[\w.-]+:notify:", text))
    has_passphrase = os.environ.get("PULUMI_CONFIG_PASSPHRASE") or os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE")
    return "encryptionsalt:" in text and not has_passphrase
