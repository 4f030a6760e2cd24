"""A release's stopped cluster goes on with today's code, with its queue. So does what its destroyed cluster left."""

import json
import shutil

import pytest

import gpuherd
from tests.release.releases import SINCE_SWEEPS, json_keys, key_paths, update_in_place
from tests.rig import mentioning, until

pytestmark = pytest.mark.heavy
RELEASES = SINCE_SWEEPS
# A job fails while NEEDS is missing and waits while GATE is. Each attempt adds a line to `saved`.
# held3 keeps its card until its sweep is held. If it ended before held2, the release would start held4.
WORKLOAD = """\
cpus: 0
vars: {LABEL: "", NEEDS: /, GATE: /}
run: |
  echo "$LABEL, attempt $ATTEMPT, rank $NODE_RANK" >> "$OUTPUT_DIR/saved"
  [ -z "${DATA:-}" ] || cat "$DATA" >> "$OUTPUT_DIR/input"
  echo "$LABEL begins"
  [ "$LABEL" != held3 ] || until [ -e "$NEEDS.held" ]; do sleep 0.1; done
  [ -e "$NEEDS" ] || exit 3
  until [ -e "$GATE" ]; do sleep 0.1; done
"""


def fill_the_queue(cluster, workload, data, mended, gate):
    """Leaves jobs of every kind and state. Returns their ids by label."""
    import time

    def deploy(label, values=None, **options):
        return cluster.deploy(workload, set={"LABEL": label, **(values or {})}, name=label, **options)

    def sweep(name, count, values=None):
        labels = [f"{name}{number}" for number in range(count)]
        return cluster.deploy(workload, set=values or {}, sweep={"LABEL": labels}, name=name)

    exclusive = deploy("exclusive", input={"DATA": data})
    assert exclusive.wait() == 0
    exclusive.fetch()
    assert deploy("failed", {"NEEDS": mended}, nodes=1).wait() == 3
    ended = sweep("ended", 2)
    assert ended.wait() == 0
    held = sweep("held", 5, {"NEEDS": mended})
    while held[4].refresh().get("cause") != "held":
        time.sleep(0.1)
    open(f"{mended}.held", "w").close()
    while any(job.refresh()["state"] == "running" for job in held):
        time.sleep(0.1)
    gated = sweep("gated", 3, {"GATE": gate})
    while not all("begins" in job.logs() for job in gated[:2]):
        time.sleep(0.1)
    deploy("after-ended", input={"DATA": f"job:{ended[1].id}/saved"}, nodes=1)
    deploy("after-waiting", input={"DATA": f"job:{gated[2].id}/saved"}, nodes=1)
    deploy("cancelled", nodes=1).cancel()
    deploy("waiting-exclusive")
    return {job.record["vars"]["LABEL"]: job.id for job in cluster.jobs()}


def leave_results(cluster, workload, data, mended):
    """Leaves a job that was fetched with its code, one that was not fetched, and two that failed."""
    fetched = cluster.deploy(workload, set={"LABEL": "fetched"}, input={"DATA": data})
    stored = cluster.deploy(workload, set={"LABEL": "stored"}, input={"DATA": data}, nodes=1)
    failed = cluster.deploy(workload, set={"LABEL": "failed", "NEEDS": mended}, input={"DATA": data})
    (swept,) = cluster.deploy(workload, set={"NEEDS": mended}, sweep={"LABEL": ["swept"]}, name="swept")
    assert [job.wait() for job in (fetched, stored, failed, swept)] == [0, 0, 3, 3]
    fetched.fetch(code=True)
    return [job.id for job in (fetched, stored, failed, swept)]


def output(job, name="saved", rank=0):
    return (job.fetch() / f"node{rank}/outputs" / name).read_text().splitlines()


def attempts(label, count, rank=0):
    return [f"{label}, attempt {number + 1}, rank {rank}" for number in range(count)]


def test_a_stopped_cluster_goes_on_with_its_queue(project, release, released, today, monkeypatch):
    workload = project.workload("diary", WORKLOAD)
    data, mended, gate = (project.root / name for name in ("data.txt", "mended", "gate"))
    data.write_text("rows\n")
    project.pretend_gpus(2)
    with release.driving(project):
        release.init(project)
        project.up(backend="local", nodes=2, hourlyUsd=1, budget=100)
        ids = release.call(project, fill_the_queue, workload, data, mended, gate)
        job_keys = key_paths(project.last_job())
        tasks = {name: released["tasks"][name] for name in ("jobs", "status", "cost")}
        released_keys = json_keys(project, tasks, ids["exclusive"])
        project.fab("stop", "--force")
        as_left = project.states()
    expected = {
        "succeeded": ["exclusive", "ended0", "ended1"],
        "failed": ["failed", "held0", "held1", "held2"],
        "interrupted": ["gated0", "gated1", "waiting-exclusive"],
        "queued": ["held4", "gated2", "after-ended", "after-waiting"],
        "cancelled": ["cancelled"],
    }
    for state, labels in expected.items():
        assert [as_left[ids[label]] for label in labels] == [state] * len(labels)
    assert project.states() == as_left

    update_in_place(project, released, today)
    project.fab("start")
    project.fab("resume", "--all", "--detach")
    project.enter(monkeypatch)
    with gpuherd.connect(project.folder) as cluster:
        jobs = {label: cluster.job(job) for label, job in ids.items()}
        until(lambda: [jobs[f"gated{number}"].state for number in range(3)].count("running") == 2)
        keys = json_keys(project, tasks, ids["exclusive"])
        assert {name: was - keys[name] for name, was in released_keys.items()} == {name: set() for name in keys}

        gate.touch()
        going_on = {"gated0": 2, "gated1": 2, "gated2": 1, "after-ended": 1, "after-waiting": 1}
        for label, count in going_on.items():
            assert jobs[label].wait() == 0, label
            assert output(jobs[label]) == attempts(label, count)
        assert output(jobs["after-ended"], "input") == attempts("ended1", 1)
        assert output(jobs["after-waiting"], "input") == attempts("gated2", 1)
        assert jobs["waiting-exclusive"].wait() == 0
        assert [len(output(jobs["waiting-exclusive"], rank=rank)) for rank in range(2)] == [1, 1]
        assert (jobs["held4"].state, jobs["held4"].record["cause"]) == ("queued", "held")
        assert jobs["cancelled"].state == "cancelled"

        mended.touch()
        assert cluster.resume("held").wait() == 0
        assert [output(jobs[label]) for label in ("held0", "held4")] == [attempts("held0", 2), attempts("held4", 1)]
        assert jobs["failed"].resume().wait() == 0
        assert output(jobs["failed"]) == attempts("failed", 2)
        assert output(jobs["ended0"]) == attempts("ended0", 1)

        again = cluster.rerun(jobs["exclusive"])
        assert again.wait() == 0
        assert [output(again, rank=rank) for rank in range(2)] == [attempts("exclusive", 1, rank) for rank in range(2)]
        assert output(again, "input") == ["rows"]
        assert job_keys <= key_paths(json.loads((again.fetch() / "job.json").read_text()))
    project.destroy()
    assert mentioning(f"{project.home}/") == {}


def test_nothing_is_queued_beside_a_release_s_running_job_until_the_restart_that_is_advised(project, release):
    workload, gate = project.workload("diary", WORKLOAD), project.root / "gate"
    with release.driving(project):
        release.init(project)
        project.up(backend="local")
        job = project.detach(workload, "--set=LABEL=old", f"--set=GATE={gate}", "--nodes=1")
    until(lambda: "old begins" in project.fab("logs").stdout)
    said = project.refused("fab", "deploy", workload)
    assert "pulumi up && fab stop --force && fab start" in said
    assert project.states() == {job: "running"}
    project.up()
    project.fab("stop", "--force")
    project.fab("start")
    gate.touch()
    project.fab("resume", "--all")
    assert (project.last_run() / "node0/outputs/saved").read_text().splitlines() == attempts("old", 2)


def test_a_new_cluster_takes_code_inputs_and_outputs_from_a_destroyed_one(project, release, monkeypatch):
    workload = project.workload("diary", WORKLOAD)
    data, mended = project.root / "data.txt", project.root / "mended"
    data.write_text("rows\n")
    with release.driving(project):
        release.init(project)
        project.up(backend="local")
        ids = release.call(project, leave_results, workload, data, mended)
        project.destroy()
    handed_over = shutil.copytree(project.folder / "runs" / ids[0], project.root / "from a colleague")
    assert (handed_over / "code.json").exists()
    shutil.rmtree(workload)
    data.unlink()
    mended.touch()
    assert project.states() == dict(zip(ids, ["succeeded", "succeeded", "failed", "failed"], strict=True))

    project.up()
    project.enter(monkeypatch)
    with gpuherd.connect(project.folder) as cluster:
        _, stored, failed, swept = map(cluster.job, ids)
        for job, label in ((failed, "failed"), (swept, "swept")):
            assert job.resume().wait() == 0
            assert output(job) == attempts(label, 2)
        assert output(failed, "input") == ["rows", "rows"], "the second attempt has the input that the store kept"

        data.write_text("rows\n")
        for source, label in ((handed_over, "fetched"), (stored, "stored")):
            again = cluster.rerun(source)
            assert again.wait() == 0
            assert (output(again), output(again, "input")) == (attempts(label, 1), ["rows"])
        child = cluster.deploy(project.workload("child", WORKLOAD), input={"DATA": f"job:{stored.id}/saved"})
        assert child.wait() == 0
        assert output(child, "input") == attempts("stored", 1)
