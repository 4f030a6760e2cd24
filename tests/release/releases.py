"""The released commits, each taken out of git so that tests can make things with it and go on with today's code."""

import base64
import compileall
import contextlib
import inspect
import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.rig import REPO

RELEASES = [
    "72560d228c3944edf87ac8e98e807ce243b9ad30",
    "27d6d39070be31f140c933ccfef0935e89bcd98f",
]
SINCE_SWEEPS = RELEASES[1:]
"""Those that have a lasting queue, Slurm, `fab rerun` and the Python API."""
_PROGRAM = """\
import json, sys, gpuherd
{source}
with gpuherd.connect() as cluster:
    print(json.dumps({name}(cluster, *sys.argv[1:])))
"""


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
        today = {name: project.env[name] for name in self.env}
        project.env.update(self.env)
        try:
            yield
        finally:
            project.env.update(today)

    def call(self, project, function, *arguments):
        """Run a function in a program of its own with the release's code, and return what it returns, through JSON.

        It is given `gpuherd.connect()` and the arguments. It sees nothing else of its module.
        """
        program = _PROGRAM.format(source=inspect.getsource(function), name=function.__name__)
        return json.loads(project.run(sys.executable, "-c", program, *arguments, env=self.env).stdout)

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


def json_keys(project, tasks, job):
    """The keys that each task with --json prints. `quota` needs an AWS stack."""
    return {
        name: key_paths(project.json(name, *["--job", job] * ("job" in task["flags"]), status=None))
        for name, task in tasks.items()
        if "json" in task["flags"] and name != "quota"
    }


def _own_resources(project):
    """The stack's nodes, limits and identity, by URN."""
    resources = json.loads(project.pulumi("stack", "export").stdout)["deployment"]["resources"]
    return {each["urn"]: each for each in resources if "__provider" in each.get("outputs", {})}


def update_in_place(project, released, today):
    """Run today's `pulumi up` on a local stack of a release, and check that it replaces and drops nothing."""
    inventory, made = project.inventory(), _own_resources(project)
    # The released Pulumi.yaml does not declare the keys that came later.
    project.configure(budget=200, **dict.fromkeys(set(today["config"]) - set(released["config"]), ""))
    project.pulumi("up", "--yes", "--skip-preview", "--refresh")
    now = _own_resources(project)
    assert {urn: now[urn]["id"] for urn in made} == {urn: each["id"] for urn, each in made.items()}
    for each in (*made.values(), *now.values()):
        assert b"gpuherd.infra.dynamic" in base64.b64decode(each["outputs"]["__provider"])
    assert key_paths(inventory) <= key_paths(project.inventory())
