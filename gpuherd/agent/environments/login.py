"""The variables of the user's login on a node. A command over SSH gets none of what profiles set."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

from ..protocol.advice import fab
from ..protocol.errors import SetupError

_OF_THAT_SHELL = {"_", "PWD", "OLDPWD", "SHLVL", "PS1", "PROMPT_COMMAND", "TERM", "COLUMNS", "LINES", "LC_CTYPE"}
# `module` and `conda` are shell functions. Exported, they reach the job's bash and the scripts that it starts.
_SCRIPT = """
[ -z "$CONDA_EXE" ] || declare -F conda >/dev/null || . "${CONDA_EXE%/*/*}/etc/profile.d/conda.sh"
[ -z "$MODULESHOME" ] || declare -F module >/dev/null || . "$MODULESHOME/init/bash"
for name in $(compgen -A function); do
    case $name in _*complet*) ;; ml | *module* | *conda* | *mamba* | *spack* | pyenv) export -f "$name" ;; esac
done
unset name
"""
_DUMP = "/bin/cat /proc/self/environ >"


def variables(root: Path, patience: float = 60) -> dict[str, str]:
    """Those that a login adds or changes."""
    shell = os.environ.get("SHELL") or "/bin/bash"
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        script, answer = Path(scratch, "script"), Path(scratch, "answer")
        script.write_text(f"{_SCRIPT}{_DUMP}{shlex.quote(str(answer))}", encoding="utf-8")
        command = f"{'.' if Path(shell).name == 'bash' else 'bash'} {shlex.quote(str(script))}"
        # Most of a .bashrc is for interactive shells only. But some of them hand over to tmux or zsh.
        for flags in (["-i"], []):
            with contextlib.suppress(OSError):
                _log_in(shell, [*flags, "-c", command], patience)
                pairs = [each.partition("=") for each in os.fsdecode(answer.read_bytes()).split("\0") if each]
                if pairs:
                    found = {name: value for name, _, value in pairs if name not in _OF_THAT_SHELL}
                    return {name: value for name, value in found.items() if value != os.getenv(name)}
    raise SetupError(
        f"`login: true`: a login to {shell} on the node ended or hung before it ran a command.",
        f"Try it with {fab('ssh')}, and make the profile skip that part when there is no terminal.",
    )


def _log_in(shell: str, words: list[str], patience: float) -> None:
    """With a timer, since a wait with a timeout looks only every 50 ms, and a job's start would be so much later."""
    with subprocess.Popen(
        [f"-{Path(shell).name}", *words],
        executable=shell,
        cwd=Path.home(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        timer = threading.Timer(patience, process.kill)
        timer.daemon = True
        timer.start()
        process.wait()
        timer.cancel()
