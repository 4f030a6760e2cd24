import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.releases import RELEASES, Release


def pytest_generate_tests(metafunc):
    """A test runs with every release, or with those that its module lists as `RELEASES`."""
    if "release" in metafunc.fixturenames:
        commits = getattr(metafunc.module, "RELEASES", RELEASES)
        metafunc.parametrize("release", commits, indirect=True, ids=lambda commit: commit[:7], scope="module")


@pytest.fixture(scope="session")
def checked_out(tmp_path_factory):
    """Gives the `Release` of a commit, which is taken out of git once."""
    return functools.cache(lambda commit: Release(commit, tmp_path_factory.mktemp("release")))


@pytest.fixture(scope="module")
def release(request, checked_out):
    return checked_out(request.param)


def _describe(folder, env):
    script = [sys.executable, "-P", Path(__file__).with_name("interface.py")]
    env = {**os.environ, "GPUHERD_HOME": str(folder / "home"), **env}
    done = subprocess.run(script, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    """The release's interface, as `interface.py` describes it."""
    return _describe(tmp_path_factory.mktemp("interface"), release.env)


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    """The interface of the present code."""
    return _describe(tmp_path_factory.mktemp("interface"), {})
