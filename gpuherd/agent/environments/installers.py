"""uv and micromamba: the node's own, or fetched into our folder. Their caches stay in that folder too."""

from __future__ import annotations

import configparser
import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Mapping, Sequence

from ..protocol import manifest
from ..protocol.errors import SetupError
from ..system import disk, leases, scratch

_UV_RELEASE = "https://github.com/astral-sh/uv/releases/latest/download"
_OLDEST_UV = [0, 9]
_PIP_TO_UV = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
FETCH_FROM_CONDA_FORGE = """
import asyncio, os, sys, rattler
prefix, needs, *wanted = sys.argv[1:]
async def fetch():
    found = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    found = [each for each in found if needs == "--deps" or each.name.normalized in wanted]
    await rattler.install(found, prefix, show_progress=False)
try:
    asyncio.run(fetch())
except Exception as error:
    print(error, file=sys.stderr, flush=True)
    os._exit(1)
os._exit(0)
"""
"""For `python -c`, with the arguments PREFIX, --deps or --no-deps, and packages.

rattler checks each package against the SHA-256 in the channel's index. Its threads can crash an interpreter that is
shutting down, so it gets a process of its own, which ends without that.
"""


class Failed(Exception):
    """A program exited with an error. The argument is what it printed."""


def _pip_settings() -> dict[str, str]:
    """pip's settings as uv's variables.

    uv reads none of pip's settings, yet that is where a lab or a company names its mirror.
    """
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf"]
    config = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error):
        config.read([*map(os.path.expanduser, files), os.environ.get("PIP_CONFIG_FILE", "")])
    settings = {}
    for option, name in _PIP_TO_UV.items():
        value = config.get("install", option, fallback=config.get("global", option, fallback=""))
        words = os.environ.get("PIP_" + option.upper().replace("-", "_"), value).split()
        # pip passes over a folder that is not there; uv stops.
        words = [word for word in words if not word.startswith(("/", "file:///")) or _exists(word)]
        if words:
            settings[name] = ("," if name == "UV_FIND_LINKS" else " ").join(words)
    return settings


def _exists(place: str) -> bool:
    return os.path.exists(place.replace("file://", "", 1))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]


def _without_flock(pythons: Path) -> dict[str, str]:
    """The variables for a shared folder on which uv cannot lock files, as on some mounts of Lustre.

    Its cache is then a temporary one on the node. Its Pythons must be shared, so only their lock is on the node.
    """
    lock = Path(f"/tmp/gpuherd-{os.getuid()}-python.lock")
    pythons.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        lock.touch(0o600)
        if not (pythons / ".lock").is_symlink():
            (pythons / ".lock").unlink(missing_ok=True)
            (pythons / ".lock").symlink_to(lock)
    return {"UV_NO_CACHE": "1", "UV_LINK_MODE": "copy", "MAMBA_USE_LOCKFILES": "false"}


class Installers:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / "tools"
        self._found: dict[str, str] = {}
        caches = scratch.for_builds(root) / "downloads"
        ours = {
            "UV_CACHE_DIR": caches / "uv",
            "UV_PYTHON_INSTALL_DIR": self.folder / "python",
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # As pip does, which is what requirements files assume.
            "UV_NO_PROGRESS": 1,
            "UV_NO_WRAP": 1,
            "GIT_TERMINAL_PROMPT": 0,
        }
        forced: dict[str, object] = {
            "MAMBA_ROOT_PREFIX": caches / "conda",
            "XDG_CACHE_HOME": caches,
        }
        if leases.in_use and not disk.has_flock(root):
            forced.update(_without_flock(self.folder / "python"))
        merged = {**ours, **_pip_settings(), **os.environ, **forced}
        self.variables = {name: str(value) for name, value in merged.items()}

    def run(self, *command: object, folder: Path | None = None, quiet: bool = False, **variables: str) -> str:
        """Pass on what the program prints, unless `quiet`, and return it."""
        try:
            return self.run_with(variables, command, folder, quiet)
        except Failed as failure:
            if "UnknownIssuer" not in str(failure) or "UV_SYSTEM_CERTS" in self.variables:
                raise
        print("Trying again with the node's own root certificates", flush=True)
        self.variables.update(UV_SYSTEM_CERTS="true", UV_NATIVE_TLS="true")  # The second is its name before uv 0.11.
        return self.run_with(variables, command, folder, quiet)

    def run_with(
        self, variables: Mapping[str, str | None], command: Sequence[object], folder: Path | None, quiet: bool = False
    ) -> str:
        """Once, and a variable that is None is unset."""
        said = []
        with subprocess.Popen(
            [str(word) for word in command],
            cwd=folder,
            env={name: value for name, value in {**self.variables, **variables}.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                said.append(line)
                if not quiet and not line.startswith((" + ", " ~ ", "Using Python")):  # uv's long list, and our path.
                    print(line, end="", flush=True)
        if process.returncode:
            raise Failed("".join(said))
        return "".join(said)

    def wheel_versions(self, pattern: str) -> list[str]:
        """Of those wheels, the newest first."""
        folders = [each.replace("file://", "", 1) for each in self.variables.get("UV_FIND_LINKS", "").split(",")]
        found = {
            path.name.split("-")[1] for each in folders if each.startswith("/") for path in Path(each).glob(pattern)
        }
        return sorted(found, key=_numbers, reverse=True)

    def uv(self) -> str:
        return self._program("uv")

    def micromamba(self) -> str:
        return self._program("micromamba")

    def _program(self, name: str) -> str:
        if name not in self._found:
            found = shutil.which(name)
            too_old = found and name == "uv" and _numbers(self.run(found, "--version", quiet=True)) < _OLDEST_UV
            self._found[name] = found if found and not too_old else self._own(name)
        return self._found[name]

    def _own(self, name: str) -> str:
        prefix, done = self.folder / name, self.folder / f"{name}.done"
        with disk.locked(self.folder / f"{name}.lock"):
            if not (done.exists() and (prefix / "bin" / name).exists()):
                print(f"Fetching {name}", flush=True)
                disk.remove(prefix)
                (self._fetch_uv if name == "uv" else self._fetch_micromamba)(prefix)
                done.touch()
        return str(prefix / "bin" / name)

    def _fetch_uv(self, prefix: Path) -> None:
        """From the package index where there is a pip to ask it, since that may be all that the node can reach."""
        import tarfile

        from ..system.download import download

        with contextlib.suppress(Failed):
            self.run(sys.executable, "-m", "pip", "install", "--no-cache-dir", "--target", prefix, "uv", quiet=True)
            return
        name = f"uv-{platform.machine()}-unknown-linux-musl"
        address = f"{os.environ.get('GPUHERD_UV_RELEASE', _UV_RELEASE)}/{name}.tar.gz"
        download(address, prefix / "archive", "uv")
        download(address + ".sha256", prefix / "sha256", "uv")
        if manifest.hash_file(str(prefix / "archive")).hexdigest() not in (prefix / "sha256").read_text().split():
            raise SetupError(f"{address} does not match its checksum.", "Deploy again, or install uv on the node.")
        (prefix / "bin").mkdir()
        with tarfile.open(prefix / "archive") as archive, (prefix / "bin" / "uv").open("wb") as program:
            packed = archive.extractfile(f"{name}/uv")
            assert packed
            shutil.copyfileobj(packed, program)
        (prefix / "bin" / "uv").chmod(0o755)

    def _fetch_micromamba(self, prefix: Path) -> None:
        runner = [self.uv(), "run", "--quiet", "--no-project", "--python", ">=3.10", "--with", "py-rattler"]
        self.run(*runner, "python", "-c", FETCH_FROM_CONDA_FORGE, prefix, "--deps", "micromamba", folder=self.folder)
