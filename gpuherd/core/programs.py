"""Find the programs that pip cannot install."""

import os
import shutil
import sys
from pathlib import Path

from gpuherd.agent.protocol.errors import SetupError

# Program -> conda-forge packages. Pulumi's are static and need none of their declared dependencies.
PACKAGES = {"pulumi": ("pulumi-core", "pulumi-sdk-python"), "ssh": ("openssh",), "sshd": ("openssh",)}


def own_folder(name: str) -> Path:
    """Where gpuherd installs a program that the machine lacks."""
    return Path(sys.prefix, "tools", PACKAGES[name][0])


def find_program(name: str, but_not_in: Path | None = None) -> str:
    """The user's own copy if there is one, else ours."""
    folders = [*os.get_exec_path(), "/usr/sbin", os.path.expanduser("~/.pulumi/bin")]
    folders = [folder for folder in folders if not but_not_in or Path(folder).resolve() != but_not_in]
    if found := shutil.which(name, path=os.pathsep.join([*folders, str(own_folder(name) / "bin")])):
        return os.path.abspath(found)
    raise SetupError(f"{name} is not installed.", f"Run: {sys.executable} -m gpuherd.core.installing")
