"""The released commits, each taken out of git so that tests can make things with it and go on with today's code."""

import compileall
import contextlib
import os
import subprocess
import sys
import tomllib

import pytest

from tests.rig import REPO

RELEASES = [
    "72560d228c3944edf87ac8e98e807ce243b9ad30",
]


class Release:
    """A commit's files in `tree`. With `env`, Python imports `gpuherd` from them, whatever is installed."""

    def __init__(self, commit, folder):
        self.tree, self.site = folder / "tree", folder / "site"
        if subprocess.run(["git", "cat-file", "-e", commit], cwd=REPO, capture_output=True).returncode:
            pytest.skip(f"this copy of the repository lacks the release {commit}; try: git fetch --unshallow")
        self.tree.mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=REPO, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "--exclude=tests/*"], cwd=self.tree, input=archive.stdout, check=True)
        self.pyproject = tomllib.loads((self.tree / "pyproject.toml").read_text())
        package = self.tree / "gpuherd"
        if not package.exists():  # The first release left it to setuptools to put its folders under one name.
            package.mkdir()
            (package / "__init__.py").touch()
            for name, source in self.pyproject["tool"]["setuptools"]["package-dir"].items():
                (package / name.removeprefix("gpuherd.")).symlink_to(self.tree / source)
        self.site.mkdir()
        (self.site / "gpuherd").symlink_to(package)
        self.env = {"PYTHONPATH": str(self.site)}
        for path in self.sources():
            compileall.compile_file(path, quiet=1)

    def sources(self):
        """The package's Python files. Workloads are programs of their own."""
        for parent, folders, files in os.walk(self.site / "gpuherd", followlinks=True):
            folders[:] = [name for name in folders if name != "workloads"]
            yield from (self.site / parent / name for name in files if name.endswith(".py"))

    def agent(self):
        """The agent's source, by its path in the agent's package."""
        return python_files(self.site / "gpuherd" / "agent")

    @contextlib.contextmanager
    def driving(self, project):
        """Within this, the project's commands run the release's code."""
        today = project.env
        project.env = {**today, **self.env}
        try:
            yield
        finally:
            project.env = today

    def init(self, project):
        """Replace the project's files with those of the released `gpuherd init`."""
        for path in project.folder.iterdir():
            path.unlink()
        module, function = self.pyproject["project"]["scripts"]["gpuherd"].split(":")
        project.run(sys.executable, "-c", f"import {module}; {module}.{function}()", "init", ".", env=self.env)


def python_files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}


def key_paths(value, prefix=""):
    """Every key in a JSON value, like `.nodes[].state`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if isinstance(value, dict):
        return {
            path for key, item in value.items() for path in (f"{prefix}.{key}", *key_paths(item, f"{prefix}.{key}"))
        }
    return set()
