"""Searching with a script that takes arguments: by `fab`, and by Optuna through the Python API."""

import json
import re
import sys

import pytest

import gpuherd
from gpuherd.core.ssh.agent_client import AgentClient
from tests.rig import REPO, until

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], [name for name in os.environ if '.' in name]]))"


@pytest.fixture
def herd(cluster, monkeypatch):
    cluster.enter(monkeypatch)
    with gpuherd.connect(cluster.folder) as connected:
        yield connected


def test_arguments_reach_the_script_as_typed_and_are_recorded_changed_by_a_resume_and_repeated(cluster, herd):
    folder = cluster.workload("takes", "run: python show.py  # no arguments\nnodes: 1", {"show.py": SHOW})
    odd = "two words; $(true) 'quoted'"
    cluster.fab(
        "deploy", folder, "--set=a.b=[1, 2]", "--set=LR=0.10", "--", "--epochs", "3", "--lr={LR}", odd, "--help"
    )
    job = herd.job()
    cluster.fab("resume", "--env=NEW=x", "--set=a.b=2", "--", "--epochs", "5", "--new", "{NEW}")
    first = ["--epochs", "3", "--lr=0.10", odd, "--help", "a.b=[1, 2]"]
    second = ["--epochs", "5", "--lr=0.10", odd, "--help", "--new", "x", "a.b=2"]
    again = herd.rerun(job)
    assert again.wait() == 0
    for each in (job, again):
        printed = [json.loads(line) for line in each.logs().splitlines() if line.startswith("[")]
        assert printed == [[first, []], [second, []]]
        record = each.refresh()
        assert [(attempt["args"][1], attempt["args"][-1]) for attempt in record["attempts"]] == [
            ("3", "a.b=[1, 2]"),
            ("5", "a.b=2"),
        ]
        assert record["args"] == record["attempts"][-1]["args"]


def test_a_run_with_no_place_for_arguments_is_refused_before_it_is_queued(cluster, herd):
    with pytest.raises(gpuherd.HerdError, match=r'"\$@"'):
        herd.deploy(cluster.workload("loops", "run: for n in 1 2; do echo $n; done"), args=["--epochs", 3])


def test_a_random_search_over_an_argument_is_ranked_by_the_workloads_own_metric(cluster, herd):
    yaml = """
cpus: 0
rank_by: wobble:max
run: |
  touch "$OUTPUT_DIR/model.ckpt"
  printf '{"val_loss": %s, "wobble": %s}' "${2#*=}" "${2#*=}" > "$OUTPUT_DIR/metrics.json"
"""
    folder = cluster.workload("drawn", yaml)
    said = cluster.fab("deploy", folder, "--sweep=model.lr=uniform(0,3)", "--samples=3", "--name=drawn", "--", "-v")
    assert "Ranked by wobble, highest first" in said.stdout and "model.lr=" in said.stdout
    sweep = herd.jobs("drawn")
    assert f"--sample-seed {sweep[0].record['sample_seed']}" in said.stderr
    ranked = sweep.compare()["jobs"]
    assert [int(job["value"]) for job in ranked] == [2, 1, 0]
    assert [job["args"] for job in ranked] == [["-v", f"model.lr={job['value']}"] for job in ranked]
    assert sweep.compare("val_loss")["jobs"][0]["id"] == ranked[-1]["id"]

    def fetched():
        return [job.id for job in sweep if (cluster.folder / "runs" / job.id / "node0/outputs/model.ckpt").exists()]

    assert fetched() == []
    cluster.fab(*re.search("best run's files: fab (.*)", said.stderr)[1].split())
    assert fetched() == [ranked[0]["id"]]


def test_a_running_jobs_curves_are_read_on_its_node_and_stop_early_does_not_wait(cluster, herd, tmp_path, monkeypatch):
    yaml = f"""
nodes: 1
run: |
  trap 'until [ -e {tmp_path}/saved ]; do sleep 0.05; done; exit 143' TERM
  echo weights > model.pt
  printf 'step,val_loss\\n10,2.5\\n20,1.5\\n' > log.csv
  while :; do sleep 0.05; done
"""
    folder = cluster.workload("logs", yaml)
    job, waiting = herd.deploy(folder), herd.deploy(folder)
    assert until(job.curves) == {"val_loss": [(10, 2.5), (20, 1.5)]}
    assert (job.metrics(), waiting.metrics()) == ({"val_loss": 1.5}, {})
    waiting.stop_early()
    job.stop_early()
    assert job.state == "running"
    (tmp_path / "saved").touch()
    job.wait()
    assert [(each.state, each.record["cause"]) for each in (job, waiting)] == [("cancelled", "stopped-early")] * 2
    assert job.metrics() == {"val_loss": 1.5}
    assert not (cluster.folder / "runs" / job.id).exists()

    def stopped(*_):
        raise gpuherd.HerdError("node0 is stopped.", code="not-running")

    monkeypatch.setattr(AgentClient, "curves", stopped)
    monkeypatch.setattr(AgentClient, "metrics", stopped)
    assert (job.curves(), job.metrics()) == ({"val_loss": [(10, 2.5), (20, 1.5)]}, {"val_loss": 1.5})
    assert [path.name for path in cluster.folder.glob(f"runs/{job.id}/node0/files/*")] == ["log.csv"]


def test_a_misspelt_metric_is_named_while_the_first_runs_are_under_way(cluster, herd):
    yaml = "vars: {N: 0}\ncpus: 0\nrun: printf 'step,val_loss\\n1,2\\n2,1\\n' > log.csv; sleep 600"
    sweep = herd.deploy(cluster.workload("misspelt", yaml), sweep={"N": [1, 2, 3]}, stop_early="val_los:min")
    try:
        said = until(lambda: any(job.refresh().get("missing_metric") for job in sweep) and cluster.fab("jobs").stderr)
    finally:
        sweep.cancel()
    assert "finds no curve 'val_los', so it stops no run. The runs report: val_loss." in said


def test_each_node_is_a_worker_in_tensorflows_config(cluster, herd):
    job = herd.deploy(cluster.workload("workers", 'run: echo "$TF_CONFIG"'))
    assert job.wait() == 0
    first, second = (json.loads(job.logs(node)) for node in ("node0", "node1"))
    assert [each["task"] for each in (first, second)] == [{"type": "worker", "index": index} for index in (0, 1)]
    assert first["cluster"] == second["cluster"] and len(set(first["cluster"]["worker"])) == 2


LEARNS = """
import argparse, os, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.parse_args()
# Each run is worse than those before it. Any but the first three goes on until it is stopped.
number = 0
while True:
    try:
        os.mkdir(f"{os.environ['TURNS']}/{number}")
        break
    except FileExistsError:
        number += 1
with open("log.csv", "w") as log:
    log.write(f"step,val_loss\\n1,{2 + number}\\n2,{1 + number}\\n")
time.sleep(600 * (number >= 3))
"""


@pytest.mark.heavy
def test_the_manuals_study_prunes_with_the_real_optuna(cluster, herd, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (REPO / "docs/search.md").read_text(), re.DOTALL)
    folder = cluster.workload("studied", f"run: python train.py\nvars: {{TURNS: {tmp_path}}}", {"train.py": LEARNS})
    best = cluster.run(sys.executable, "-c", program.replace('"model"', repr(str(folder)))).stdout.split()[-1]
    study = herd.jobs("study")
    study.wait()
    assert [job.record.get("cause") for job in study].count("stopped-early") >= 2
    assert herd.job(best).metrics() == {"val_loss": 1}
