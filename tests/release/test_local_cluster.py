"""Today's code takes over a project, a GPUHERD_HOME, live nodes and a results store that a release made."""

import base64
import json
import shutil
import sys

import pytest

from tests.release.releases import key_paths, python_files
from tests.rig import mentioning, until

pytestmark = pytest.mark.heavy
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

PROGRAM = """\
import sys

from gpuherd.core.errors import HerdError
from gpuherd.provision import jobs, results, workload
from gpuherd.provision.cluster import Cluster
from gpuherd.provision.outcome import see_off
from gpuherd.provision.stack import Stack
from gpuherd.provision.submit import submit

try:
    workload.load("no such workload")
except HerdError as error:
    print("refused:", error.cause)
with Cluster(Stack()) as cluster:
    job = submit(cluster, workload.load(sys.argv[1], ["LABEL=library"]))
    print("status:", see_off(cluster, job, False))
    ended = jobs.pick(jobs.records(cluster), job["id"])
    print(ended["state"], (results.fetch(cluster, ended) / "node0/outputs/saved").read_text(), end="")
"""


def saved(project, job, rank=0):
    return (project.folder / "runs" / job / f"node{rank}/outputs/saved").read_text().splitlines()


def json_keys(project, tasks, job):
    """The keys that each task with --json prints. `quota` needs an AWS stack."""
    return {
        name: key_paths(project.json(name, *["--job", job] * ("job" in task["flags"]), status=None))
        for name, task in tasks.items()
        if "json" in task["flags"] and name != "quota"
    }


def own_resources(project):
    """The stack's nodes, limits and identity, by URN."""
    resources = json.loads(project.pulumi("stack", "export").stdout)["deployment"]["resources"]
    return {each["urn"]: each for each in resources if "__provider" in each.get("outputs", {})}


def guards(project, release):
    """The processes of the project's nodes that run from the release's own files."""
    return {pid for pid, command in mentioning(str(project.home)).items() if str(release.site) in command}


def test_a_live_cluster_with_finished_running_and_queued_jobs_is_carried_on(project, release, released, today):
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
        queued = queue("queued", f"DIARY={diary}")
        until(lambda: diary.exists() and diary.read_text().count("running begins") == 2)
        released_keys = json_keys(project, released["tasks"], finished)
        inventory, made = project.inventory(), own_resources(project)
    # The release's `fab` sent its agent, and its Pulumi program started the guards.
    agents = list(project.home.glob("local/*/node*/home/.gpuherd/agent/*/gpuherd_agent"))
    assert [python_files(folder) == release.agent() for folder in agents] == [True, True]
    released_guards = guards(project, release)
    assert len(released_guards) == 2
    key = (project.home / "keys/id_ed25519").read_bytes()

    listed = [(job["id"], job["state"], job["fetched"]) for job in project.json("jobs")]
    assert listed == [
        (finished, "succeeded", True),
        (failed, "failed", False),
        (running, "running", False),
        (queued, "queued", False),
    ]
    keys = json_keys(project, released["tasks"], finished)
    assert {name: was - keys[name] for name, was in released_keys.items()} == {name: set() for name in keys}
    newest = queue("newest", f"DIARY={diary}")
    follower = project.spawn("fab", "logs", "--follow", "--job", running)

    # The released Pulumi.yaml does not declare the keys that came later.
    project.configure(budget=200, **dict.fromkeys(set(today["config"]) - set(released["config"]), ""))
    project.pulumi("up", "--yes", "--skip-preview", "--refresh")
    now = own_resources(project)
    assert {urn: now[urn]["id"] for urn in made} == {urn: each["id"] for urn, each in made.items()}
    for each in (*made.values(), *now.values()):
        assert b"gpuherd.infra.dynamic" in base64.b64decode(each["outputs"]["__provider"])
    assert key_paths(inventory) <= key_paths(project.inventory())
    assert release.guards_read(project, inventory["store"]) == ["200", "node0", "node1"]
    assert guards(project, release) == released_guards
    assert [*map(project.states().get, (running, queued, newest))] == ["running", "queued", "queued"]

    gate.touch()
    assert "running ends" in follower.communicate()[0] and follower.returncode == 0
    project.fab("wait", "--job", newest)
    assert job_keys <= key_paths(project.last_job())
    assert [line.split()[0] for line in diary.read_text().splitlines()] == [
        label for label in ("running", "queued", "newest") for _ in range(4)
    ]
    project.fab("resume", "--job", failed)
    project.fab("fetch", "--all")
    for rank in range(2):
        assert saved(project, failed, rank) == [f"failed, attempt {attempt}, rank {rank}" for attempt in (1, 2)]
        for job, label in ((finished, "finished"), (running, "running"), (queued, "queued")):
            assert saved(project, job, rank) == [f"{label}, attempt 1, rank {rank}"]
    project.fab("deploy", workload, "--sweep=LABEL=one,two", "--name=sweep")
    swept = [job["id"] for job in project.json("jobs", "--name=sweep")]
    assert guards(project, release) == released_guards

    project.destroy()
    assert mentioning(str(project.home)) == {}
    assert (project.home / "keys/id_ed25519").read_bytes() == key
    shutil.rmtree(project.folder / "runs")
    project.fab("fetch", "--job", queued)
    assert saved(project, queued, 1) == ["queued, attempt 1, rank 1"]
    project.fab("fetch", "--name=sweep")
    assert [saved(project, job) for job in swept] == [[f"{label}, attempt 1, rank 0"] for label in ("one", "two")]


def test_what_a_destroyed_cluster_left_opens_and_a_released_program_still_runs(project, release):
    workload, program = project.workload("diary", WORKLOAD), project.root / "program.py"
    program.write_text(PROGRAM)
    with release.driving(project):
        release.init(project)
        project.up(backend="local", hourlyUsd=1)
        printed = project.run(sys.executable, program, workload).stdout
        fetched = project.last_run()
        project.fab("deploy", workload, "--set=LABEL=failed", f"--set=FAIL_ONCE={project.root / 'failing'}", status=3)
        failed = project.last_run().name
        shutil.rmtree(project.last_run())
        project.destroy()
    assert printed.endswith("status: 0\nsucceeded library, attempt 1, rank 0\n")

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
    assert project.run(sys.executable, program, workload).stdout == printed
    # A node that still has the release's guard reads the ledgers of peers that have today's.
    store = project.inventory()["store"]
    assert until(lambda: release.guards_read(project, store)[1:]) == ["node0"]
