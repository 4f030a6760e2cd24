"""Under `host` a job sees the node's packages, and what it installs stays its own."""

import os
import subprocess
import sys

import pytest

from gpuherd.agent.environments import activation
from gpuherd.agent.files.checkout import Checkout
from tests.agent.environments.test_builders import wheel


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """The host's Python, with version 1 of `greet`, a command of that name, and this one's pip."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix := tmp_path / "theirs"], check=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "pip").symlink_to(pytest.importorskip("pip").__path__[0])
    (packages / "greet.py").write_text("print('greet 1')")
    (packages / "greet-1.dist-info").mkdir()
    (packages / "greet-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
    (packages / "greet-1.dist-info/RECORD").write_text("greet.py,,\n")
    (packages / "greet-1.dist-info/entry_points.txt").write_text("[console_scripts]\ngreet = greet:main\n")
    (prefix / "bin/greet").write_text(f"#!{prefix}/bin/python\nimport greet")
    (prefix / "bin/greet").chmod(0o755)
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.defpath}")
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    return prefix


def run(tmp_path, script):
    plan = activation.provide({"kind": "host", "name": "host"}, Checkout(tmp_path / "the node", "w"), [], [])
    return subprocess.check_output(["bash", "-ec", script], env=activation.variables_of(plan), text=True).splitlines()


def test_pip_installs_over_the_hosts_package_for_one_job_only(theirs, tmp_path):
    wheel(tmp_path, "greet", 2)
    script = f"greet; pip install -q --no-index -f {tmp_path}/wheels greet==2; greet; python3 -c 'import greet'"
    assert run(tmp_path, script) == ["greet 1", "greet 2", "greet 2"]
    assert run(tmp_path, "greet") == ["greet 1"]
    assert subprocess.check_output([theirs / "bin/greet"]) == b"greet 1\n"


def test_the_layer_gives_way_to_a_conda_environment_that_takes_the_hosts_place_in_the_path(
    theirs, tmp_path, monkeypatch
):
    monkeypatch.setenv("CONDA_PREFIX", str(theirs))
    (other := tmp_path / "other/bin/python").parent.mkdir(parents=True)
    other.write_text("#!/bin/sh\necho other")
    other.chmod(0o755)
    activate = f"export CONDA_PREFIX={tmp_path}/other PATH=${{PATH/theirs/other}}"
    inside = "python -c 'import greet, os, sys; print(sys.prefix == os.environ[\"VIRTUAL_ENV\"])'"
    assert run(tmp_path, f"{inside}; {activate}; python") == ["greet 1", "True", "other"]
