"""Today's code takes over a project, a GPUHERD_HOME, stopped nodes and a results store that the first release made."""

import shutil

import pytest

from tests.release import releases
from tests.release.releases import json_keys, key_paths, update_in_place
from tests.rig import mentioning, until

pytestmark = pytest.mark.heavy
RELEASES = releases.RELEASES[:1]
# Each node notes in DIARY when the job begins and ends there. It ends once GATE exists.
WORKLOAD = """\
vars: {LABEL: "", GATE: /, DIARY: /dev/null, FAIL_ONCE: ""}
run: |
  echo "$LABEL begins" | tee -a "$DIARY"
  echo "$LABEL, attempt $ATTEMPT, rank $NODE_RANK" >> "$OUTPUT_DIR/saved"
  if [ -n "$FAIL_ONCE" ] && [ $ATTEMPT = 1 ]; then
    touch "$FAIL_ONCE.$NODE_RANK"
    until [ -e "$FAIL_ONCE.0" ] && [ -e "$FAIL_ONCE.$((NUM_NODES - 1))" ]; do sleep 0.1; done
    exit 3
  fi
  until [ -e "$GATE" ]; do sleep 0.1; done
  echo "$LABEL ends" | tee -a "$DIARY"
"""


def saved(project, job, rank=0):
    return (project.folder / "runs" / job / f"node{rank}/outputs/saved").read_text().splitlines()


def test_a_stopped_cluster_with_its_jobs_is_carried_on(project, release, released, today):
    workload, gate, diary = project.workload("diary", WORKLOAD), project.root / "gate", project.root / "diary"

    def queue(label, *settings):
        return project.detach(workload, *(f"--set={each}" for each in (f"LABEL={label}", *settings)))

    with release.driving(project):
        release.init(project)
        project.up(backend="local", nodes=2, hourlyUsd=1, budget=100)
        project.fab("deploy", workload, "--set=LABEL=finished")
        finished, job_keys = project.last_run().name, key_paths(project.last_job())
        failed = queue("failed", f"FAIL_ONCE={project.root / 'failing'}")
        running = queue("running", f"GATE={gate}", f"DIARY={diary}")
        until(lambda: diary.exists() and diary.read_text().count("running begins") == 2)
        released_keys = json_keys(project, released["tasks"], finished)
    as_released = (project.folder / "Pulumi.yaml").read_bytes()
    advice = " ".join(project.fab("doctor", status=1).stdout.split())
    (project.folder / "Pulumi.yaml").write_bytes(as_released)
    assert "An older gpuherd is still running" in advice and "pulumi up && fab stop --force && fab start" in advice
    assert "first record its account with: pulumi up" in advice.partition("refresh: always")[2]
    with release.driving(project):
        project.fab("stop", "--force")
    key = (project.home / "keys/id_ed25519").read_bytes()

    listed = [(job["id"], job["state"], job["fetched"]) for job in project.json("jobs")]
    assert listed == [
        (finished, "succeeded", True),
        (failed, "failed", False),
        (running, "interrupted", False),
    ]

    update_in_place(project, released, today)
    project.fab("start")
    project.fab("resume", "--job", running, "--detach")
    until(lambda: diary.read_text().count("running begins") == 4)
    keys = json_keys(project, released["tasks"], finished)
    assert {name: was - keys[name] for name, was in released_keys.items()} == {name: set() for name in keys}
    gate.touch()
    project.fab("wait", "--job", running)
    assert job_keys <= key_paths(project.last_job())
    project.fab("resume", "--job", failed)
    project.fab("fetch", "--all")
    for rank in range(2):
        assert saved(project, failed, rank) == [f"failed, attempt {attempt}, rank {rank}" for attempt in (1, 2)]
        assert saved(project, running, rank) == [f"running, attempt {attempt}, rank {rank}" for attempt in (1, 2)]
        assert saved(project, finished, rank) == [f"finished, attempt 1, rank {rank}"]
    project.fab("deploy", workload, "--sweep=LABEL=one,two", "--name=sweep")
    swept = [job["id"] for job in project.json("jobs", "--name=sweep")]

    project.destroy()
    assert mentioning(str(project.home)) == {}
    assert (project.home / "keys/id_ed25519").read_bytes() == key
    shutil.rmtree(project.folder / "runs")
    project.fab("fetch", "--job", finished)
    assert saved(project, finished, 1) == ["finished, attempt 1, rank 1"]
    project.fab("fetch", "--name=sweep")
    assert [saved(project, job) for job in swept] == [[f"{label}, attempt 1, rank 0"] for label in ("one", "two")]


def test_what_a_destroyed_cluster_left_opens(project, release):
    workload = project.workload("diary", WORKLOAD)
    with release.driving(project):
        release.init(project)
        project.up(backend="local", hourlyUsd=1)
        project.fab("deploy", workload, "--set=LABEL=fetched")
        fetched = project.last_run()
        project.fab("deploy", workload, "--set=LABEL=failed", f"--set=FAIL_ONCE={project.root / 'failing'}", status=3)
        failed = project.last_run().name
        shutil.rmtree(project.last_run())
        project.destroy()

    listed = [(job["id"], job["state"], job["fetched"]) for job in project.json("jobs")]
    assert listed == [(fetched.name, "succeeded", True), (failed, "failed", False)]
    assert project.fab("logs", "--job", failed).stdout == "failed begins\n"
    assert project.json("cost")["spent_usd"] > 0
    project.fab("report", "--job", fetched)
    assert fetched.name in (fetched / "report.html").read_text()
    project.fab("fetch", "--job", failed)
    assert saved(project, failed) == ["failed, attempt 1, rank 0"]

    project.up(budget=50)
    project.fab("resume", "--job", failed)
    assert saved(project, failed) == [f"failed, attempt {attempt}, rank 0" for attempt in (1, 2)]
