"""Fetch from conda-forge the programs that pip cannot install and the machine lacks."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from gpuherd.agent.protocol.errors import HerdError, SetupError
from gpuherd.core.programs import PACKAGES, find_program, own_folder
from gpuherd.core.pulumi_state import current_login, has_encrypted_login, pulumi_home

_LAUNCHER = "#!/bin/sh\n# Written by gpuherd.\n"
# An empty passphrase spares a prompt. The one secret, `notify`, is in a file that is kept out of git.
_EMPTY_PASSPHRASE = (
    '[ -n "$PULUMI_CONFIG_PASSPHRASE_FILE" ] || export PULUMI_CONFIG_PASSPHRASE="$PULUMI_CONFIG_PASSPHRASE"\n'
)
# Pulumi goes by the user database, and all else by $HOME.
_FOLLOW_HOME = 'export PULUMI_HOME="${PULUMI_HOME:-$HOME/.pulumi}"\n'
# Pulumi.yaml names no environment, and the launcher may be run by its path, with none active.
_OWN_PYTHON = f'[ -n "$PULUMI_PYTHON_CMD" ] || export PULUMI_PYTHON_CMD={shlex.quote(sys.executable)}\n'


def install_missing(say: Callable[[str], object] = lambda text: None) -> None:
    """Fetch what is missing into the virtual environment, so that activating it is all that is left to do."""
    _launcher("ssh", _obtain("ssh", say))
    pulumi = _obtain("pulumi", say)
    untouched = _logged_in() and not pulumi.startswith(str(own_folder("pulumi")))
    _launcher("pulumi", pulumi, "" if untouched else _EMPTY_PASSPHRASE + _FOLLOW_HOME + _OWN_PYTHON)
    if not _logged_in():
        (Path.home() / ".pulumi").mkdir(mode=0o700, exist_ok=True)  # Pulumi would let every account read the state.
        settings = {**os.environ, "PULUMI_SKIP_UPDATE_CHECK": "true", "PULUMI_HOME": str(pulumi_home())}
        subprocess.run([pulumi, "login", f"file://{Path.home()}"], env=settings, check=True)
    if sys.platform == "linux":
        _obtain("sshd", say)
        if os.getuid() == 0:
            _prepare_privilege_separation(say)


def _obtain(name: str, say: Callable[[str], object]) -> str:
    ours = Path(sys.prefix, "bin").resolve() if _is_launcher(Path(sys.prefix, "bin", name)) else None
    try:
        return find_program(name, ours)
    except HerdError:
        say(f"Installing {name} from conda-forge")
        fetch(PACKAGES[name], own_folder(name), dependencies=name != "pulumi")
        return find_program(name, ours)


def _is_launcher(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 10_000 and _LAUNCHER.encode() in path.read_bytes()


def _launcher(name: str, program: str, preamble: str = "") -> None:
    """A script of that name in the environment's `bin`, unless the program needs no help."""
    path = Path(sys.prefix, "bin", name)
    if not os.path.lexists(path) and (preamble or not shutil.which(name)):
        path.write_text(f'{_LAUNCHER}{preamble}exec {shlex.quote(program)} "$@"\n')
        path.chmod(0o755)


def _logged_in() -> bool:
    return bool(has_encrypted_login() or current_login() or os.environ.get("PULUMI_ACCESS_TOKEN"))


def fetch(packages: tuple[str, ...], prefix: Path, dependencies: bool = True) -> None:
    """Install from conda-forge. Nothing is left of an attempt that fails, since it would pass for the program."""
    from gpuherd.agent.environments.installers import FETCH_FROM_CONDA_FORGE

    command = [sys.executable, "-Pc", FETCH_FROM_CONDA_FORGE, str(prefix), "--deps" if dependencies else "--no-deps"]
    try:
        if (done := subprocess.run([*command, *packages], capture_output=True, text=True)).returncode:
            raise SetupError(
                f"Could not get {packages[0]} from conda-forge: {done.stderr.strip()}",
                "Check the network, or install it yourself and put it on PATH.",
            )
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise


def _prepare_privilege_separation(say: Callable[[str], object]) -> None:
    """Add the system account sshd.

    Started by root, sshd insists on an unprivileged account, which a system package would have made.
    """
    try:
        pwd.getpwnam("sshd")
    except KeyError:
        say("Adding the system account sshd, which OpenSSH needs when root runs it")
        useradd = shutil.which("useradd") or "/usr/sbin/useradd"
        subprocess.run([useradd, "--system", "--no-create-home", "--shell", "/bin/false", "sshd"], check=True)


if __name__ == "__main__":
    try:
        install_missing(print)
    except HerdError as failure:
        sys.exit(str(failure))
