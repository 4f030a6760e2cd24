"""Projects of uv, Poetry, Pipenv and setuptools, and the lines that only pip reads."""

import subprocess

import pytest
from uv import find_uv_bin

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.progress import Sink
from gpuherd.provision.workload import foreign, recipes
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from tests.provision.workload.test_scan import write

POETRY = """[tool.poetry]
name = "my-model"
[tool.poetry.dependencies]
python = "^3.10"
Six = "^1.15"
jax = {version = "~0.4.2", extras = ["cuda"], python = ">=3.11", platform = "linux"}
plots = {version = "*", optional = true}
kernels = {git = "git@example.invalid:lab/kernels.git", branch = "main"}
lib = {path = "lib", develop = true}
[tool.poetry.extras]
viz = ["plots"]
[tool.poetry.group.dev.dependencies]
pytest = "8.1"
"""
POETRY_LOCK = """[[package]]
name = "six"
version = "1.16.0"
files = [
    {file = "six.whl", hash = "sha256:0"},
]
[[package]]
name = "kernels"
version = "1"
[package.source]
type = "git"
resolved_reference = "abc123"
[[package]]
name = "numpy"
version = "1.26.4"
markers = 'python_version < "3.12"'
[[package]]
name = "numpy"
version = "2.3.1"
markers = 'python_version >= "3.12"'
"""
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


@pytest.mark.parametrize(
    ("poetry", "pip"),
    [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.2.3", ">=0.2.3,<0.3"),
        ("^0.0", ">=0.0,<0.1"),
        ("~1.2.3", ">=1.2.3,<1.3"),
        ("~1", ">=1,<2"),
        ("1.2.*", "==1.2.*"),
        ("2.1.0+cu121", "==2.1.0+cu121"),
        (">= 1.2 < 1.5, != 1.3", ">=1.2,<1.5,!=1.3"),
        ("^1.4 || ^2.0", ">=1.4,<3"),
        ("*", ""),
    ],
)
def test_poetrys_ranges(poetry, pip):
    assert foreign.specifier(poetry) == pip


def test_a_poetry_project_is_held_to_its_lock_and_installed_only_if_it_has_a_package(recipe):
    found = recipe({"pyproject.toml": POETRY, "poetry.lock": POETRY_LOCK, "lib/setup.py": ""})
    assert found["lines"] == [
        "Six>=1.15,<2",
        'jax[cuda]>=0.4.2,<0.5 ; (python_version >= "3.11") and (sys_platform == "linux")',
        "kernels @ git+ssh://git@example.invalid/lab/kernels.git@abc123",
        "-e ./lib",
    ]
    numpy = ['numpy==1.26.4 ; python_version < "3.12"', 'numpy==2.3.1 ; python_version >= "3.12"']
    assert (found["constraints"], found["python"], found["bare"]) == (
        ["six==1.16.0 --hash=sha256:0", *numpy],
        ">=3.10,<4",
        [],
    )
    assert recipe.line == "Environment: pyproject.toml with poetry.lock"
    more = recipe({"src/my_model/a.py": "", "workload.yaml": "run: poetry run x\nenvironment: {extras: [viz]}"})
    assert (set(more["lines"]) - set(found["lines"]), more["bare"]) == ({"plots", "pytest==8.1"}, ["-e ."])


def test_a_pipfile_is_held_to_its_lock(recipe):
    pipfile = (
        '[packages]\nsix = "*"\nrich = {version = ">=13", extras = ["jupyter"]}\n[requires]\npython_version = "3.11"'
    )
    found = recipe({"Pipfile": pipfile, "Pipfile.lock": '{"default": {"six": {"version": "==1.16.0"}}}'})
    assert (found["lines"], found["constraints"]) == (["six", "rich[jupyter]>=13"], ["six==1.16.0"])
    assert (found["python"], recipe.line) == ("3.11", "Environment: Pipfile with Pipfile.lock")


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
        ({"pyproject.toml": "[tool.poetry]", "poetry.lock": ""}, "empty or cut short"),
        ({"pyproject.toml": "[tool.poetry]\ndependencies = ['six']"}, "wrong shape"),
        ({"pyproject.toml": PROJECT + "[tool.uv.sources]\nlib = {path = '..'}"}, "not in the workload's folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(recipe, files, expected):
    with pytest.raises(HerdError, match=expected):
        recipe(files)
