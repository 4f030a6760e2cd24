"""Real jobs with a known fault, run through `fab deploy` and judged by `fab report`."""

import contextlib
import gzip
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rig import REPO, SHARED, Project

pytestmark = pytest.mark.heavy
PLANTED = Path(__file__).with_name("planted")
SMALL = {"SECONDS_TO_RUN": 600, "WIDTH": 128, "BATCH": 256}


def amended(workload, folder, lines):
    """A copy of a workload, with more lines in its workload.yaml."""
    copy = shutil.copytree(workload, folder / workload.name)
    with (copy / "workload.yaml").open("a") as file:
        file.write(lines)
    return copy


def judged(project, workload, *flags, status=0, **values):
    settings = [f"--set={name}={value}" for name, value in values.items()]
    last_line = project.fab("deploy", workload, *flags, *settings, status=status).stderr.splitlines()[-1]
    report = project.json("report")
    assert last_line.startswith(f"Verdict: bottleneck {report['bottleneck']}") == (report["bottleneck"] != "unknown")
    assert (f"training {report['training']}. More: " in last_line) == (report["training"] != "unknown")
    print(report["findings"], report["nodes"])
    return report


def test_a_healthy_job_raises_no_alarm(cluster):
    report = judged(cluster, PLANTED)
    assert report["bottleneck"] == "unknown"
    assert report["findings"]["bottleneck"]["summary"].startswith("The job had no GPU")
    assert report["training"] not in ("overfitting", "diverged")


def test_a_slow_data_loader_is_input(cluster):
    assert judged(cluster, PLANTED, DECODE=4, BATCH=512, WIDTH=128)["bottleneck"] == "input"


def test_a_slowed_rank_is_named(cluster):
    report = judged(cluster, PLANTED, SLOW_RANK=1, BATCH=1024, SECONDS_TO_RUN=30)
    assert report["bottleneck"] == "straggler"
    assert report["findings"]["bottleneck"]["evidence"]["slowest"] == "node1"


@pytest.fixture(scope="module")
def throttled(tmp_path_factory):
    """Two nodes in a network namespace whose only link carries 100 Mbit/s."""
    name = f"gpuherd-test-{os.getpid()}"
    if not shutil.which("tc") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        pytest.skip("making a network namespace needs root and iproute2")
    inside = ["ip", "netns", "exec", name]

    class Enclosed(Project):
        def run(self, *command, **options):
            return super().run(*inside, *command, **options)

    try:
        with contextlib.closing(Enclosed(tmp_path_factory.mktemp("throttled"))) as project:
            project.run("ip", "link", "set", "lo", "up", "mtu", 9000)
            project.run(*"tc qdisc add dev lo root tbf rate 100mbit burst 32kb latency 200ms".split())  # noqa: SIM905
            project.up(backend="local", nodes=2)
            yield project
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.mark.parametrize("timings", [1, 0], ids=["with timings", "from telemetry alone"])
def test_a_throttled_link_is_network(throttled, timings):
    report = judged(throttled, PLANTED, TIMINGS=timings, WIDTH=768, BATCH=32, SECONDS_TO_RUN=45 if timings else 70)
    assert report["bottleneck"] == "network"
    assert 0.03 < report["findings"]["bottleneck"]["evidence"]["network_gbps"] < 0.11


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({"STEPS": 200, "EXAMPLES": 200}, "overfitting"),
        ({"STEPS": 40}, "improving"),
        ({"STEPS": 1500, "WIDTH": 32}, "converged"),
        ({"STEPS": 100, "LR": 1e12}, "diverged"),
    ],
    ids=["a small corpus", "cut short", "trained out", "a huge learning rate"],
)
def test_training_is_judged(cluster, tmp_path, values, verdict):
    assert judged(cluster, amended(PLANTED, tmp_path, "nodes: 1\n"), **{**SMALL, **values})["training"] == verdict


@pytest.mark.parametrize(
    ("pairs", "nodes", "values", "verdict"),
    [
        (3000, 2, {"STEPS": 200, "EVAL_STEPS": 100}, "improving"),
        (60, 1, {"STEPS": 400, "EVAL_STEPS": 40}, "overfitting"),
    ],
    ids=["cut short", "a small corpus"],
)
def test_train_nmt_is_judged_on_real_text(cluster, tmp_path, pairs, nodes, values, verdict):
    if not (source := SHARED / "data" / "multi30k").exists():
        pytest.skip("Multi30k is not here")
    for path in source.glob("*.gz"):
        lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        (tmp_path / path.stem).write_bytes(b"".join(lines[: pairs if path.name.startswith("train") else 30]))
    workload = amended(REPO / "workloads" / "train-nmt", cluster.root / verdict, f"environment: host\nnodes: {nodes}\n")
    report = judged(cluster, workload, f"--input=DATA={tmp_path}", SIZE="debug", BEAM=1, **values)
    assert (report["training"], report["bottleneck"]) == (verdict, "unknown")
