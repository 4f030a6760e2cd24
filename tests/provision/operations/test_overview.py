"""`fab status --all`."""

import json
import threading

import pytest

from gpuherd.core import history
from gpuherd.core.inventory import Inventory
from gpuherd.provision.operations import overview
from gpuherd.provision.progress import Sink
from tests.rig import until


@pytest.mark.heavy
def test_stacks_of_every_state_are_shown_from_any_folder_and_also_to_a_colleague(project):
    def rows(**env):
        found = project.fab("-r", project.folder, "status", "--all", "--json", cwd="/", env=env)
        return {row.pop("stack"): row for row in json.loads(found.stdout)["stacks"]}

    project.up(backend="local", hourlyUsd=3600, budget=10_000)
    project.pulumi("stack", "init", "never-up", "--no-select")
    project.detach(project.workload("quick", "run: 'true'"))
    project.detach(project.workload("slow", "run: sleep 600"))
    until(lambda: list(project.states().values()) == ["succeeded", "running"])
    (up,) = rows().values()
    assert up.pop("spent_usd") > 0
    assert up == {"project": "gpuherd", "backend": "local", "state": "running", "running": 1, "unfetched": 1}

    theirs = rows(GPUHERD_HOME=str(project.root / "another machine"))["test"]
    assert (theirs["state"], theirs["running"], theirs["unfetched"]) == ("running", None, None)

    project.destroy()
    (elsewhere := project.root / "other state").mkdir()
    down = rows(PULUMI_BACKEND_URL=elsewhere.as_uri())["test"]
    assert (down["state"], down["unfetched"]) == ("destroyed", None)
    assert (rows()["test"]["running"], rows()["test"]["unfetched"]) == (0, 2)
    assert project.fab("status", "--all").stdout.splitlines()[1].split()[:4] == [
        "gpuherd",
        "test",
        "local",
        "destroyed",
    ]


def test_a_stack_that_does_not_answer_is_unknown_and_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("PULUMI_BACKEND_URL", (tmp_path / "no state").as_uri())
    for name in ("silent", "quick"):
        history.remember(Inventory(backend="local", hourly_usd=0, nodes=[], cluster=name), tmp_path, "thesis", name)
    ended, warnings, sink = threading.Event(), [], Sink()

    def row(candidate):
        if candidate.stack == "silent":
            ended.wait()
        return overview.Row(candidate.project, candidate.stack, state="stopped")

    monkeypatch.setattr(overview, "_row", row)
    monkeypatch.setattr(overview, "PATIENCE", 2)
    sink.warn = warnings.append
    try:
        assert [(each.stack, each.state) for each in overview.survey(tmp_path, sink)] == [
            ("quick", "stopped"),
            ("silent", "unknown"),
        ]
    finally:
        ended.set()
    assert warnings == ["thesis/silent: No answer came within 2 seconds."]
