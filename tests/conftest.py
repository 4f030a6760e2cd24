import collections
import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.hosts import hosts, lab, lab_stack  # noqa: F401
from tests.rehearsal.fixtures import account, aws_project, cloud, cloud_server  # noqa: F401
from tests.rig import REPO, Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # Each full collection goes through PyTorch, transformers and the AWS SDKs.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPO / "tests/startup"), os.environ.get("PYTHONPATH")]))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A shell's background jobs ignore Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Container images often set this, and then each of the thousands of commands compiles what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# On cores that other workers keep busy, PyTorch's threads spin while they wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Library calls in the test process never touch the developer's own ~/.gpuherd."""
    monkeypatch.setenv("GPUHERD_HOME", str(tmp_path / "private home"))


@pytest.fixture
def project(tmp_path):
    """A project with no stack yet. Whatever the test brings up is destroyed."""
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two local nodes, shared between tests. Leave them running, with no job unfinished."""
    made = Project(tmp_path_factory.mktemp("cluster"))
    try:
        made.up(backend="local", nodes=2)
        yield made
    finally:
        made.close()


def pytest_runtest_makereport(item, call):
    """A job that a failed test leaves on the shared nodes would hold up every later one."""
    if call.when == "call" and call.excinfo and "cluster" in item.funcargs:
        item.funcargs["cluster"].fab("cancel", "--all", status=None)


def _weight(item):
    """A guess at a test's seconds, from what it asks for."""
    if item.get_closest_marker("timeout"):
        return 200
    return (
        20 if item.get_closest_marker("heavy") else 5 if {"project", "cluster", "lab"} & {*item.fixturenames} else 0.2
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. With the longest first, none is left working alone at the end."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        weights = collections.Counter()
        for item in items:
            weights[item.path] += _weight(item)
        items.sort(key=lambda item: (-weights[item.path], item.path))
