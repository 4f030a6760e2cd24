"""The recipes in docs/frameworks.md, with the real libraries."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.rig import REPO, until

HERE = Path(__file__).parent
MANUAL = (REPO / "docs/frameworks.md").read_text()
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not os.environ.get("ALL_REPOSITORIES"), reason="minutes long; set ALL_REPOSITORIES=1"),
]
TRAIN = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
rate = parser.parse_args().lr
"""


def recipe(heading, language):
    return re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def follow(cluster, heading, folder, more="", **options):
    commands = recipe(heading, "sh").replace("fab deploy . ", f"fab deploy {folder} {more} ")
    return cluster.run("bash", "-ec", commands, **options)


def installed(folder, package):
    """The programs of a new environment that has this package."""
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", folder, package], check=True)
    return folder / "bin"


def test_a_hydra_project_is_searched_and_ranked_with_no_checkpoint_fetched(cluster, tmp_path):
    folder = shutil.copytree(HERE / "lightning_hydra", tmp_path / "clone")
    shutil.copy(HERE / "requirements.txt", folder)
    assert "Ranked by val/mae, lowest first" in follow(cluster, "Hydra and Lightning", folder).stdout
    jobs = cluster.json("compare")["jobs"]
    rates = [float(job["vars"]["model.lr"]) for job in jobs]
    assert rates[0] == max(rates) and len(rates) == 3
    assert [path for job in jobs for path in (cluster.folder / "runs" / job["id"]).rglob("*.ckpt")] == []

    cluster.fab("deploy", folder, "--command=python src/train.py", "--nodes=1", "--", "-m", "model.lr=0.0001,0.1")
    ranked = cluster.json("compare", "--job", cluster.last_run().name)["jobs"]
    assert [job["vars"]["model.lr"] for job in ranked] == ["0.1", "0.0001"]


def test_jax_fails_with_a_line_that_makes_it_span_the_nodes(cluster):
    def deploy(line, **options):
        script = f"import os, jax\n{line}\nprint('processes', jax.process_count())"
        folder = cluster.workload("jax", "run: python train.py", {"requirements.txt": "jax", "train.py": script})
        return cluster.fab("deploy", folder, **options).text

    line = recipe("JAX", "text").strip()
    assert line in deploy("jax.distributed.initialize()", status=1)
    assert deploy(line).count("processes 2") == 2


def test_tensorflow_spans_the_nodes(cluster):
    script = """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
print("sum", int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(21)), axis=None)))
"""
    files = {"requirements.txt": "tensorflow-cpu", "train.py": script}
    said = cluster.fab("deploy", cluster.workload("tensorflow", "run: python train.py", files)).text
    assert said.count("sum 42") == 2 and "never talked" not in said


def test_a_sweeps_runs_are_one_group_for_wandb(cluster):
    script = (
        TRAIN
        + """
import json, wandb
with wandb.init(config={"lr": rate}) as run:
    run.log({"loss": rate})
    json.dump([run.project, run.group, run.id], open("seen.json", "w"))
"""
    )
    files = {"requirements.txt": "wandb", "train.py": script}
    folder = cluster.workload("tracked", recipe("Weights & Biases", "yaml"), files)
    offline = "--name=wandb --env WANDB_MODE=offline --env WANDB_ERROR_REPORTING=false"
    follow(cluster, "Weights & Biases", folder, offline, env={"WANDB_API_KEY": "0123456789" * 4})
    cluster.fab("fetch", "--name=wandb")
    ids = [job["id"] for job in cluster.json("jobs", "--name=wandb")]
    saved = [cluster.folder / "runs" / each / "node0/files" for each in ids]
    assert [json.loads((each / "seen.json").read_text()) for each in saved] == [
        ["my-project", "rates", each] for each in ids
    ]
    assert [len(list(each.glob("wandb/offline-run-*/*.wandb"))) for each in saved] == [1, 1]


def test_a_sweeps_runs_are_one_experiment_for_mlflow(cluster, tmp_path):
    programs = installed(tmp_path / "server", "mlflow")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    variables = {"MLFLOW_TRACKING_URI": address, "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PATH": f"{cluster.env['PATH']}:{programs}"}
    script = TRAIN + "import mlflow\nwith mlflow.start_run():\n    mlflow.log_metric('loss', rate)\n"
    files = {"requirements.txt": "mlflow-skinny", "train.py": script}
    folder = cluster.workload("flows", "run: python train.py\nvars: {MLFLOW_DISABLE_TELEMETRY: 'true'}", files)

    def answer(path, question=None):
        request = urllib.request.Request(f"{address}/{path}", question, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            return reply.read()

    def is_up():
        with socket.socket() as caller:
            return not caller.connect_ex(("127.0.0.1", port))

    command = [programs / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, start_new_session=True) as server:
        try:
            until(is_up, 300)
            follow(cluster, "MLflow", folder, env=variables)
            runs = json.loads(answer("api/2.0/mlflow/runs/search", b'{"experiment_ids": ["1"]}'))["runs"]
        finally:
            os.killpg(server.pid, 15)
    assert sorted(run["data"]["metrics"][0]["value"] for run in runs) == [0.01, 0.1]
