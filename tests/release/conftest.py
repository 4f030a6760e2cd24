import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


def _describe(folder, env):
    script = [sys.executable, "-P", Path(__file__).with_name("interface.py")]
    env = {**os.environ, "GPUHERD_HOME": str(folder / "home"), **env}
    done = subprocess.run(script, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="session")
def released(release, tmp_path_factory):
    """The release's interface, as `interface.py` describes it."""
    return _describe(tmp_path_factory.mktemp("interface"), release.env)


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    """The interface of the present code."""
    return _describe(tmp_path_factory.mktemp("interface"), {})
