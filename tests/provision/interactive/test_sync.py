"""A workload's folder and its copy among a node's notebooks, kept in step over a real connection."""

import json
import random
from pathlib import Path

import pytest

from gpuherd.agent.jobs import results
from gpuherd.agent.jobs.workspace import Action, decide
from gpuherd.provision.cluster.nodes import Nodes
from gpuherd.provision.cluster.stack import Stack
from gpuherd.provision.interactive.sync import Sync
from gpuherd.provision.workload.definition import load
from tests.rig import Project


@pytest.mark.parametrize(
    ("home", "node", "agreed", "for_a_file", "for_a_notebook"),
    [
        ("a", "a", None, Action.AGREE, Action.AGREE),
        ("a", None, None, Action.TAKE, Action.TAKE),
        ("b", "a", "a", Action.TAKE, Action.TAKE),
        ("a", "b", "a", Action.KEEP, Action.RETURN),
        ("b", "c", "a", Action.TAKE, Action.RETURN),
        (None, "a", "a", Action.TAKE, Action.NOTHING),
        (None, "b", "a", Action.KEEP, Action.RETURN),
        ("a", None, "a", Action.NOTHING, Action.NOTHING),
        ("b", None, "a", Action.TAKE, Action.TAKE),
    ],
)
def test_the_side_that_changed_wins(home, node, agreed, for_a_file, for_a_notebook):
    assert (decide(home, node, agreed, False), decide(home, node, agreed, True)) == (for_a_file, for_a_notebook)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Not the shared cluster, whose tests would find these notebooks."""
    made = Project(tmp_path_factory.mktemp("sync"))
    try:
        made.up(backend="local")
        yield made
    finally:
        made.close()


class Pair:
    def __init__(self, project, name):
        self.project, self.home = project, project.workload(name, "run: 'true'", {".gitignore": "scratch/"})
        self.root = Path(project.inventory()["nodes"][0]["work_dir"])
        self.node = self.root / "workspace" / name
        self.sync = None
        self.attach()

    def attach(self):
        if self.sync:
            self.sync.cluster.refresh()
        self.sync = Sync(Nodes(Stack("", self.project.folder)), "node0", load(str(self.home)))
        self.sync.once()


@pytest.fixture
def pair(own, request, monkeypatch):
    for name, value in own.env.items():
        monkeypatch.setenv(name, value)
    made = Pair(own, request.node.name[5:35])
    yield made
    made.sync.cluster.refresh()


def save(path, words):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"cells": words}))


def held(folder, pattern):
    """What each such file says, by name."""
    return {path.name: json.loads(path.read_text())["cells"] for path in sorted(folder.rglob(pattern))}


@pytest.mark.heavy
def test_edits_go_out_and_only_whole_notebooks_come_back(pair):
    save(pair.home / "src/model.py", "one")
    save(pair.home / "old.py", "old")
    (pair.home / ".env").write_text("A=b")
    pair.sync.once()
    save(pair.home / "src/model.py", "two")
    (pair.home / "old.py").unlink()
    save(pair.node / "Untitled.ipynb", "new")
    save(pair.node / "scratch/ignored.ipynb", "ignored")
    save(pair.node / ".ipynb_checkpoints/Untitled-checkpoint.ipynb", "copy")
    (pair.node / "half.ipynb").write_text('{"cells": ')
    (pair.node / "workload.yaml").write_text("run: edited")
    pair.sync.once()
    assert held(pair.node, "*.py") == {"model.py": "two"}
    assert held(pair.home, "*.ipynb") == {"Untitled.ipynb": "new", "ignored.ipynb": "ignored"}
    assert [(side / "workload.yaml").read_text() for side in (pair.home, pair.node)] == ["run: 'true'", "run: edited"]

    (pair.node / "Untitled.ipynb").rename(pair.node / "plots.ipynb")
    (pair.node / ".env").write_text("A=node")
    (pair.home / ".env").write_text("A=home")
    pair.sync.once()
    assert held(pair.home, "*.ipynb") == {"plots.ipynb": "new", "ignored.ipynb": "ignored"}
    assert (pair.node / "scratch/ignored.ipynb").exists() and not (pair.node / "Untitled.ipynb").exists()
    assert len(list(pair.node.glob(".env*"))) == 2
    assert not [path for path in results.workspace(pair.root) if ".env" in path], "the mirror must not see a secret"

    busy = (pair.root / "busy").stat().st_mtime_ns
    pair.sync.once()
    assert (pair.root / "busy").stat().st_mtime_ns == busy, "a round with nothing to do must let the node idle"


@pytest.mark.heavy
def test_both_versions_stay_when_both_sides_edit_even_while_detached(pair):
    for name in ("a.ipynb", "a.py"):
        save(pair.home / name, "first")
    pair.sync.once()
    for name in ("a.ipynb", "a.py"):
        save(pair.home / name, "home")
        save(pair.node / name, "node")
    pair.attach()
    for side in (pair.home, pair.node):
        assert list(held(side, "a.*ipynb").values()) == ["home", "node"] and held(side, "a.ipynb")["a.ipynb"] == "node"
    assert list(held(pair.node, "a.*py").values()) == ["node", "home"] and held(pair.home, "*.py") == {"a.py": "home"}


@pytest.mark.heavy
def test_no_order_of_saves_loses_one_that_its_own_side_has_not_replaced(pair):
    """Each side saves blindly, like an editor with an old copy open."""
    draw, last = random.Random(0), {}
    versions = pair.project.folder / "runs"
    for step in range(40):
        for side in draw.sample([pair.home, pair.node], draw.randint(1, 2)):
            name = draw.choice(["a.ipynb", "b.ipynb"])
            last[side, name] = f"{side == pair.home} {step}"
            save(side / name, last[side, name])
        pair.sync.once()
        kept = {*held(pair.home, "*.ipynb").values(), *held(versions, "?.*.ipynb").values()}
        assert set(last.values()) <= kept
        assert held(pair.home, "*.ipynb") == held(pair.node, "*.ipynb")
