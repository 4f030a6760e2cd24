"""Poetry's and Pipenv's projects. The heavy tests run the real tools."""

import hashlib
import json

import pytest

from gpuherd.agent.environments import builders
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.workload import foreign
from tests.agent.environments.test_builds import indexes, job, package  # noqa: F401
from tests.provision.workload.test_projects import recipe  # noqa: F401
from tests.provision.workload.test_scan import write

POETRY = """[tool.poetry]
name = "my-model"
[tool.poetry.dependencies]
python = "~3.8 || ^3.10"
Six = "^1.15"
rich = "^12.4 || ^13.0"
jax = {version = "~0.4.2", extras = ["cuda"], python = ">=3.11", platform = "linux"}
plots = {version = "*", optional = true}
kernels = {git = "git@example.invalid:lab/kernels.git", branch = "main"}
lib = {path = "lib", develop = true}
[tool.poetry.extras]
viz = ["plots"]
[tool.poetry.group.dev.dependencies]
pytest = "8.1"
"""


def test_a_poetry_project_with_no_lock_is_read_and_installed_only_if_it_has_a_package(recipe):  # noqa: F811
    found = recipe({"pyproject.toml": POETRY, "lib/setup.py": ""})
    assert found["lines"] == [
        "Six (>=1.15,<2.0)",
        "rich (>=12.4,<14.0)",
        'jax[cuda] (>=0.4.2,<0.5.0) ; python_version >= "3.11" and sys_platform == "linux"',
        "kernels @ git+ssh://git@example.invalid/lab/kernels.git@main",
        "-e ./lib",
    ]
    assert (found["python"], found["bare"]) == (">=3.10,<4.0", [])
    more = recipe({"src/my_model/a.py": "", "workload.yaml": "run: poetry run x\nenvironment: {extras: [viz]}"})
    assert (set(more["lines"]) - set(found["lines"]), more["bare"]) == ({"plots", "pytest (==8.1)"}, ["-e ."])
    with pytest.raises(HerdError, match=r"gap between its versions.*\nRun: poetry lock"):
        recipe({"pyproject.toml": POETRY.replace("^12.4", "^10.4")})


def test_a_pipfile_with_no_lock_is_read(recipe):  # noqa: F811
    pipfile = """[packages]
six = "*"
rich = {version = ">=13", extras = ["jupyter"], sys_platform = "== 'linux'"}
kernels = {git = "https://example.invalid/lab/kernels.git", ref = "v1"}
[requires]
python_version = "3.11"
"""
    found = recipe({"Pipfile": pipfile})
    assert found["python"] == "3.11"
    assert found["lines"] == [
        "six",
        'rich[jupyter] (>=13) ; sys_platform == "linux"',
        "kernels @ git+https://example.invalid/lab/kernels.git@v1",
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("tool", [foreign.POETRY, foreign.PIPENV], ids=lambda tool: tool.name)
def test_a_lock_is_exported_by_its_tool_with_its_hashes_unless_it_is_behind(job, indexes, tmp_path, monkeypatch, tool):  # noqa: F811
    monkeypatch.setattr(builders, "_seed", lambda *_: None)
    monkeypatch.setenv("PIP_INDEX_URL", indexes[0])
    monkeypatch.setenv("POETRY_CACHE_DIR", str(tmp_path / "poetry"))
    folder = write(tmp_path / "w", package("lib"))
    wheel = tmp_path / "public/word/wheels/word-1-py3-none-any.whl"
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if tool is foreign.POETRY:
        file, lock = folder / "pyproject.toml", folder / "poetry.lock"
        file.write_text(
            f"[tool.poetry]\npackage-mode=false\nsource=[{{name='own', url='{indexes[0]}'}}]\n"
            "[tool.poetry.dependencies]\npython='^3.10'\nlib={path='lib'}\nword='^1 || ^3'\n"
        )
        done = foreign.run(tool, folder, "lock")
        assert not done.returncode, done.stderr
    else:  # Pipenv locks only in a virtual environment of its own making, which takes long.
        file, lock = folder / "Pipfile", folder / "Pipfile.lock"
        sources = [{"name": "pypi", "url": indexes[0], "verify_ssl": False}]
        file.write_text(
            f"[[source]]\nname='pypi'\nurl='{indexes[0]}'\nverify_ssl=false\n[packages]\nlib={{path='./lib'}}\nword='*'\n"
        )
        asked = {
            "_meta": {"requires": {}, "sources": sources},
            "default": {"lib": {"path": "./lib"}, "word": "*"},
            "develop": {},
        }
        summary = hashlib.sha256(json.dumps(asked, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
        meta = {**asked["_meta"], "hash": {"sha256": summary}, "pipfile-spec": 6}
        locked = {"lib": {"path": "./lib"}, "word": {"version": "==1", "hashes": [f"sha256:{digest}"]}}
        lock.write_text(json.dumps({"_meta": meta, "default": locked, "develop": {}}))
    assert job({}, "cd /; python -c 'import word, lib'") == ["public", "old"]
    lock.write_text(lock.read_text().replace(digest, "0" * 64))
    with pytest.raises(HerdError, match="could not be built"):
        job({})
    file.write_text(f"{file.read_text()}another='*'\n")
    with pytest.raises(HerdError, match=f"behind {file.name}, run `{tool.name} lock`"):
        job({})
