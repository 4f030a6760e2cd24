"""Projects of uv and setuptools, and the lines that only pip reads."""

import subprocess

import pytest
from uv import find_uv_bin

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.progress import Sink
from gpuherd.provision.workload import recipes
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from tests.provision.workload.test_scan import write

PROJECT = """[project]
name = "a"
version = "1"
requires-python = ">=3.10"
optional-dependencies = {gpu = [], Big_Data = []}
[dependency-groups]
dev = []
"""


class Heard(Sink):
    def __init__(self):
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture
def recipe(tmp_path):
    def recipe(files):
        recipe.sink = Heard()
        workload = load(str(write(tmp_path / "w", {"workload.yaml": "run: x", **files})))
        found = pack(workload, sink=recipe.sink).environment
        recipe.line = recipes.describe(workload, found)
        return found

    return recipe


def test_extras_and_groups_come_from_workload_yaml_and_from_uv_run(recipe):
    chosen = "run: x\nenvironment: {pyproject: pyproject.toml, extras: [big-data], groups: dev}"
    found = recipe({"pyproject.toml": PROJECT, "workload.yaml": chosen})
    assert (found["extras"], found["groups"]) == (["Big_Data"], ["dev"])
    found = recipe({"requirements.txt": "", "workload.yaml": "run: uv run --extra gpu train.py --extra other"})
    assert (found["extras"], found["groups"]) == (["gpu"], ["dev"])
    assert recipe.line.startswith("Environment: pyproject.toml (not requirements.txt;")


def test_a_lock_that_is_behind_its_project_is_noticed(recipe, tmp_path):
    write(tmp_path / "w", {"pyproject.toml": PROJECT})
    subprocess.run([find_uv_bin(), "lock", "--offline", "--quiet"], cwd=tmp_path / "w", check=True)
    assert ("relock" in recipe({}), recipe.sink.warnings) == (False, [])
    assert recipe({".gitignore": "*.lock"})["locked"], "one that git ignores counts at home too"
    assert recipe({"pyproject.toml": PROJECT.replace("gpu = []", "gpu = ['six']")})["relock"]
    assert "Run: uv lock" in recipe.sink.warnings[0]


def test_setup_py_and_a_src_layout_are_packages(recipe, tmp_path):
    assert recipe({"setup.py": "print('my own script')"})["kind"] == "host"
    assert recipe({"setup.py": "from setuptools import setup"})["package"]
    (tmp_path / "w/setup.py").unlink()
    assert not recipe({"pyproject.toml": PROJECT})["package"]
    assert recipe({"src/a/__init__.py": ""})["package"]


def test_options_are_read_as_pip_reads_them(recipe):
    text = """--prefer-binary
--pre
-i https://a.invalid --trusted-host a.invalid
torch==2.1.0+cu121 -f https://b.invalid --only-binary=:all:
apex --config-settings "--build-option=--cpp_ext"
six==1 --hash=sha256:0 --hash=sha256:1
-e git+https://c.invalid/taming.git@main#egg=taming
"""
    found = recipe({"requirements.txt": text})
    assert found["lines"] == ["-i https://a.invalid", "torch==2.1.0+cu121", "apex", *text.splitlines()[-2:]]
    assert found["options"] == [
        "--prerelease=allow",
        "--allow-insecure-host=a.invalid",
        "--config-settings-package=apex:--build-option=--cpp_ext",
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": PROJECT, "workload.yaml": "run: x\nenvironment: {extras: [gpus]}"}, "Did you mean gpu"),
        ({"workload.yaml": "run: x\nenvironment: {pyproject: a, docker: b}"}, "line 2: .*does not go with"),
        ({"workload.yaml": "run: x\nenvironment: {docker: b}\nsetup: x"}, "RUN steps"),
        ({"workload.yaml": "run: x\nlogin: maybe"}, "line 2: .*neither true nor false"),
        ({"pixi.toml": ""}, "pixi.toml is not understood"),
        ({"pyproject.toml": PROJECT, "pdm.lock": ""}, "pdm.lock is not understood"),
        ({"environment.yml": "dependencies: [six]", "conda-lock.yml": ""}, "conda-lock.yml is not understood"),
        ({"pyproject.toml": "[tool.poetry]\ndependencies = ['six']"}, "wrong shape"),
        ({"pyproject.toml": PROJECT + "[tool.uv.sources]\nlib = {path = '..'}"}, "not in the workload's folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(recipe, files, expected):
    with pytest.raises(HerdError, match=expected):
        recipe(files)
