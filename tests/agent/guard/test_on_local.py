"""The promise, on real local nodes: with no client attached they stop in time, and the results outlive them."""

import shutil
import signal
import threading
from pathlib import Path

import pytest

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.store import objects
from gpuherd.agent.store.file_set import contents
from gpuherd.agent.system import processes
from gpuherd.core.backends.local.node import LocalNode
from tests.hosts import use_hosts
from tests.rig import Project, until

SAVES_ON_SIGTERM = """\
run: |
  cat "$OUTPUT_DIR/saved" 2>/dev/null && exit 0
  trap 'echo "saved by $NODE_RANK" > "$OUTPUT_DIR/saved"; exit 1' TERM
  echo early > beside-the-code
  while true; do echo working; sleep 0.3 & wait; done
timeout: 1h
"""


def nodes(project):
    return [LocalNode(folder) for folder in sorted(project.home.glob("local/*/node*"))]


def all_stopped(project):
    return not any(node.sshd() or node.processes() for node in nodes(project))


def log_of(node):
    return "".join(path.read_text() for path in node.home.glob(".gpuherd/jobs/*/log.txt"))


def mirrored(node, name):
    return any(
        name in path.read_text() for path in node.store.glob(f"{store_keys.FILE_SETS}*/{node.folder.name}/index.json")
    )


@pytest.mark.heavy
def test_the_budget_stops_a_cluster_and_its_results_outlive_it(project):
    project.up(backend="local", nodes=2, hourlyUsd=1800, budget=1000)
    workload = project.workload("loop", SAVES_ON_SIGTERM)
    deployed = project.fab("deploy", workload, "--detach")
    job = deployed.stdout.strip()
    assert "of $1000 is spent; 1" in deployed.stderr and "timeout of 1h00m is longer than the budget" in deployed.stderr
    assert project.json("status")["seconds_until_cap"] > 800

    # The new budget arrives with no restart. A dollar is a second, and the last 40% and more are for stopping.
    servers = [node.sshd() for node in nodes(project)]
    store = objects.Folder(nodes(project)[0].store)
    budget = 2 * round(project.json("status")["spent_usd"]) + 25
    project.up(budget=budget)
    assert all(node.sshd() in (None, server) for node, server in zip(nodes(project), servers, strict=True))
    until(lambda: all_stopped(project))
    assert [entry.ledger.cause for entry in read_ledgers(store).values()] == ["budget"] * 2

    status = project.json("status")
    assert [(node["state"], node["reason"]) for node in status["nodes"]] == [
        ("stopped", f"The ${budget} budget is used up.")
    ] * 2
    assert 0.4 * budget < status["spent_usd"] < budget and status["seconds_until_cap"] == 0
    assert [(each["id"], each["state"], each["expires"]) for each in status["unfetched"]] == [
        (job, "interrupted", None)
    ]
    assert "pulumi config set budget" in project.refused("fab", "deploy", workload)
    assert "budget is used up" in project.refused("fab", "start")
    assert all_stopped(project)

    project.destroy()
    assert not nodes(project)
    (listed,) = project.json("jobs")
    assert (listed["id"], listed["state"], listed["fetched"]) == (job, "interrupted", False) and listed["mirrored"]
    assert project.fab("logs", "--node", "node1").stdout.startswith("working\n")
    project.fab("fetch")
    for rank in range(2):
        assert (project.last_run() / f"node{rank}/outputs/saved").read_text() == f"saved by {rank}\n"
        assert (project.last_run() / f"node{rank}/files/beside-the-code").read_text() == "early\n"
    assert project.json("status")["unfetched"] == []
    cost = project.json("cost")
    assert cost["spent_usd"] == status["spent_usd"] == pytest.approx(cost["jobs"][0]["cost_usd"] + cost["idle_usd"])
    assert cost["jobs"][0]["cost_usd"] > 0 and cost["idle_usd"] > 0


@pytest.mark.heavy
def test_idle_nodes_stop_busy_ones_do_not_and_a_deploy_starts_them(project):
    project.up(backend="local", nodes=2, idleTimeout="4s")
    until(lambda: all_stopped(project))
    assert {node["reason"] for node in project.json("status")["nodes"]} == {"The node was idle for 4 seconds."}

    # Only the first rank works, silently, for more than twice the limit. Then the job hangs.
    script = """\
run: |
  if [ $NODE_RANK = 0 ]; then timeout 10 sh -c 'while :; do :; done' || true; echo "busy for long"; fi
  sleep 1000
"""
    assert "starting it" in project.fab("deploy", project.workload("hangs", script), "--detach").stderr
    until(lambda: all_stopped(project))
    (job,) = project.json("jobs")
    assert job["state"] == "interrupted" and "its job used no GPU, CPU or disk" in job["reason"]
    assert "busy for long" in project.fab("logs").stdout


TEARS = """\
nodes: 1
run: |
  cd "$OUTPUT_DIR"
  if [ $ATTEMPT = 2 ]; then wc -c model.pt; exit 1; fi
  head -c 300000 /dev/urandom | tee model.pt pruned.pt > step-1.pt
  until [ -e "$CACHE_DIR/tear" ]; do sleep 0.1; done
  rm step-1.pt; echo small > pruned.pt
  { head -c 1000 /dev/urandom; rm "$CACHE_DIR/tear"; sleep 600; } > model.pt
"""


def test_only_a_file_that_was_open_at_the_kill_is_put_back_and_a_failed_resume_names_the_others(cluster):
    job = cluster.detach(cluster.workload("tears", TEARS))
    node = nodes(cluster)[0]
    shelf = objects.Folder(node.store), store_keys.file_set(job, "node0")

    def whole():
        return [path for path, entry in contents(*shelf).items() if entry["whole"] and entry["stamp"][0] == 300_000]

    until(lambda: len(whole()) == 3)
    (signal := node.home / ".gpuherd/cache/tear").touch()
    until(lambda: not signal.exists())
    cluster.fab("cancel", "--job", job)
    assert "outputs/model.pt was open for writing" in cluster.fab("fetch", "--job", job).stderr
    home = cluster.folder / "runs" / job / "node0"
    sizes = {path.name: path.stat().st_size for path in home.glob("outputs/*")}
    assert sizes == {"model.pt": 300_000, "model.pt.partial": 1000, "pruned.pt": 6}
    until(lambda: "outputs/step-1.pt" not in contents(*shelf))
    done = cluster.fab("resume", "--job", job, status=1)
    assert (
        "300000 model.pt" in done.stdout and f"fab fetch --job {job} --only previous/outputs/pruned.pt" in done.stderr
    )
    cluster.fab("fetch", "--job", job, "--only", "previous")
    assert [path.stat().st_size for path in home.glob("previous/outputs/*")] == [300_000] * 2


@pytest.mark.heavy
def test_destroy_lets_a_job_save_a_new_cluster_resumes_it_and_down_leaves_only_results(project):
    project.up(backend="local", hourlyUsd=36)
    job = project.fab("deploy", project.workload("loop", SAVES_ON_SIGTERM), "--detach").stdout.strip()
    (node,) = nodes(project)
    until(lambda: "working" in log_of(node))
    (node.home / ".gpuherd/workspace").mkdir()
    (node.home / ".gpuherd/workspace/notes.ipynb").write_text("my notes")
    project.destroy()
    spent = project.json("jobs")[0]["cost_usd"]
    project.up(hourlyUsd=0)
    assert project.fab("resume").stdout.endswith("gpuherd: attempt 2\nsaved by 0\n")
    assert project.last_job()["cost_usd"] == spent > 0
    assert (project.last_run().name, (project.last_run() / "node0/files/beside-the-code").exists()) == (job, True)

    last = project.fab("deploy", project.workload("loop", SAVES_ON_SIGTERM), "--detach").stdout.strip()
    until(lambda: any(nodes(project)[0].home.glob(".gpuherd/work/**/beside-the-code")))
    assert "--yes" in project.refused("fab", "down") and project.states()[last] == "running"
    assert "Nothing billable is left" in project.fab("down", "--yes").stdout
    assert not nodes(project)
    assert (project.folder / "runs" / last / "node0/outputs/saved").exists()
    assert [path.read_text() for path in project.folder.glob("runs/workspace-*/node0/workspace/*")] == ["my notes"]


@pytest.mark.heavy
def test_a_node_that_dies_leaves_its_last_mirror_and_down_will_not_destroy_the_rest(project):
    project.up(backend="local")
    project.fab("deploy", project.workload("loop", SAVES_ON_SIGTERM), "--detach")
    (node,) = nodes(project)
    until(lambda: mirrored(node, "beside-the-code"))
    processes.kill_all(node.processes)
    assert "without warning" in project.json("status")["nodes"][0]["reason"]
    assert project.json("jobs")[0]["state"] == "interrupted"
    assert "The rest is on its disk" in project.fab("fetch").stderr
    assert (project.last_run() / "node0/files/beside-the-code").read_text() == "early\n"
    assert "fab down --force" in project.refused("fab", "down")
    assert nodes(project)
    project.fab("start")
    project.fab("down")
    assert not nodes(project)


@pytest.mark.heavy
def test_a_killed_guard_comes_back_and_a_run_started_by_hand_keeps_only_its_own_node_up(project):
    project.up(backend="local", nodes=2)
    first, second = nodes(project)
    processes.send([killed := first.guard()], signal.SIGKILL)
    until(lambda: first.guard() not in (None, killed))
    spin = "setsid sh -c 'while [ ! -e ~/enough ]; do :; done' </dev/null >/dev/null 2>&1 &\n"
    project.fab("ssh", input=spin)
    assert first.guard()
    project.up(idleTimeout="5s")
    until(lambda: not second.sshd())
    threading.Event().wait(6)
    assert first.sshd()
    (first.home / "enough").touch()
    until(lambda: all_stopped(project))


@pytest.mark.heavy
def test_a_budget_worth_150_seconds_gives_a_stubborn_job_its_minute_and_still_holds(project):
    project.up(backend="local", hourlyUsd=24, budget=1)
    script = "run: |\n  trap 'echo SIGTERM' TERM\n  while true; do date +%s; sleep 1 || true; done\n"
    project.fab("deploy", project.workload("stubborn", script), "--detach")
    until(lambda: all_stopped(project), 200)
    before, _, after = project.fab("logs").stdout.partition("SIGTERM\n")
    seconds = [int(line) for line in after.splitlines() if line.isdigit()]
    assert 56 <= seconds[-1] - seconds[0] <= 61
    assert "over 80% of what the $1 budget leaves for work is spent" in before
    assert 0.85 < project.json("status")["spent_usd"] <= 1


@pytest.mark.heavy
def test_the_audit_finds_local_nodes_whose_state_is_gone_and_spares_those_of_a_live_stack(project, tmp_path):
    project.up(backend="local", hourlyUsd=1)
    project.fab("deploy", project.workload("quick", "run: echo done"))
    (orphan,) = nodes(project)
    other = Project(tmp_path / "other")
    other.env["GPUHERD_HOME"] = str(project.home)
    try:
        other.up(backend="local")
        project.fab("audit")
        shutil.rmtree(Path(project.root, "state"))
        found = other.json("audit", status=1)["found"]
        assert sorted(each["verdict"] for each in found) == ["live", "orphan", "results"]
        other.fab("audit", "--delete", "--yes", status=1)
        assert orphan.sshd()
        other.fab("audit", "--delete", "--running", input="y\n")
        assert len(nodes(project)) == 1 and not orphan.processes() and orphan.store.exists()
        other.fab("audit", "--delete", "--results", "--yes")
        assert not orphan.store.exists() and nodes(project)[0].sshd()
    finally:
        other.close()
        orphan.destroy()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("config", "reason"),
    [({"hourlyUsd": 360, "budget": 1.5}, "The $1.5 budget is used up."), ({"idleTimeout": "3s"}, "idle for 3 seconds")],
)
def test_on_an_ssh_host_a_limit_ends_the_job_and_nothing_else(project, hosts, config, reason):
    host = hosts.sshd("lab")
    use_hosts(project, host.entry("lab"), "lab", **config)
    script = "run: |\n  trap 'touch \"$OUTPUT_DIR/saved\"; exit 1' TERM\n  sleep 1000 & wait\n"
    assert reason in project.fab("deploy", project.workload("hangs", script), status=75).stderr
    assert (project.last_run() / "node0/outputs/saved").exists()
    status = project.json("status")
    assert status["nodes"][0]["state"] == "running" and status["spent_usd"] <= config.get("budget", 0)
    assert (status["spent_usd"] > 0) == ("budget" in config)
    project.destroy()
    assert not list(host.home.rglob("guard*"))
