import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.interface import defined_names
from tests.release.releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


def _describe(names, folder, env):
    script = [sys.executable, "-P", Path(__file__).with_name("interface.py")]
    env = {**os.environ, "GPUHERD_HOME": str(folder / "home"), **env}
    done = subprocess.run(script, input=json.dumps(names), cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="session")
def names(release):
    """The public names of each module of the release."""
    modules = {".".join(path.relative_to(release.site).with_suffix("").parts): path for path in release.sources()}
    return {module.removesuffix(".__init__"): defined_names(path.read_text()) for module, path in modules.items()}


@pytest.fixture(scope="session")
def released(release, names, tmp_path_factory):
    """The release's interface, as `interface.py` describes it."""
    return _describe(names, tmp_path_factory.mktemp("interface"), release.env)


@pytest.fixture(scope="session")
def today(names, tmp_path_factory):
    """What today's code has under the release's names."""
    return _describe(names, tmp_path_factory.mktemp("interface"), {})
