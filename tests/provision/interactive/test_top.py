"""Telemetry, `fab top` and `fab report` on a live node, with a stand-in nvidia-smi."""

import contextlib
import io
import math
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from gpuherd.provision.interactive import top
from gpuherd.provision.tasks.views.top import render
from tests.made_up_runs import BUSY_GPU, CALM_HOST, concurrent
from tests.rig import REPO, Project, until

SMI = """#!/bin/sh
case $1 in
*utilization*) [ -e "$0.hang" ] && echo $$ > "$0.pid" && exec sleep 600
    echo '0, 97, 9000, 16384, 1500, 68.5, 70, 61, 0x4, [red]T4';;
--query-gpu=*) echo '0, GPU-0, 580.1, 16384, 7.5, [red]T4';;
esac
"""
TRAIN = """
import itertools, os, time
from tests.made_up_runs import scalar_record
with open("events.out.tfevents.1", "wb", buffering=0) as file:
    for step in itertools.count(1):
        file.write(scalar_record("loss/train", time.time(), step, 9 / step**0.5))
        file.write(scalar_record("rate/images_per_s", time.time(), step, 640))
        print(f"step {step}/100000")
        time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("top"))) as project:
        project.smi = project.root / "bin" / "nvidia-smi"
        project.smi.parent.mkdir()
        project.smi.write_text(SMI)
        project.smi.chmod(0o755)
        project.env["PATH"] = f"{project.smi.parent}{os.pathsep}{project.env['PATH']}"
        project.up(backend="local", hourlyUsd=3.6, budget="none")
        yield project


@pytest.mark.heavy
def test_a_hanging_nvidia_smi_neither_holds_up_a_job_nor_outlives_it(node):
    Path(f"{node.smi}.hang").touch()
    try:
        done = node.fab("deploy", node.workload("waits", f"run: until [ -s {node.smi}.pid ]; do sleep 0.1; done"))
    finally:
        Path(f"{node.smi}.hang").unlink()
    assert done.stderr.splitlines()[-1].startswith(("Results: ", "Verdict: "))
    assert (node.last_run() / "node0/telemetry/host.v1.csv").read_text().startswith("time,cores,cpu,")
    until(lambda: not Path("/proc", Path(f"{node.smi}.pid").read_text().strip(), "fd/0").exists())


@pytest.mark.heavy
def test_a_running_job_is_watched_and_reported_on_and_again_after_destroy(node):
    if not shutil.which("tmux"):
        pytest.skip("there is no tmux")
    folder = node.workload("trains", f"run: PYTHONPATH={REPO} python train.py", {"train.py": TRAIN})
    node.fab("deploy", folder, "--detach")
    view = until(lambda: (view := node.json("top"))["seconds_left"] and view["nodes"][0]["gpus"] and view)
    assert (view["rate"], view["rate_unit"], view["limit"]) == (640, "images", "last step")
    assert view["seconds_left"] == pytest.approx((100_000 - view["step"]) / view["steps_per_s"])
    assert view["cost_usd"] == pytest.approx(view["seconds"] / 1000)

    def tmux(*words):
        return node.run("tmux", "-S", node.root / "tmux", "-f", os.devnull, *words).stdout

    def screen(text):
        return until(lambda: text in (shown := tmux("capture-pane", "-p")) and shown)

    tmux("new-session", "-d", "-x", 80, "-y", 24, "sh")
    try:
        tmux("send-keys", "fab top; echo status=$?", "Enter")
        first = screen("640 images/s")
        print(first)
        assert all(word in first for word in ("[red]T4", "97%", "8.8/16 GiB", "power cap", "left to the last step"))
        until(lambda: screen("640 images/s").splitlines()[1] != first.splitlines()[1])
        report = until(lambda: (report := node.json("report"))["bottleneck"] != "unknown" and report)
        assert (report["state"], report["bottleneck"]) == ("running", "gpu")
        node.fab("cancel")
        assert "cancelled" in screen("status=0")
    finally:
        with contextlib.suppress(subprocess.SubprocessError):
            tmux("kill-server")
    node.destroy()
    shutil.rmtree(node.folder / "runs")
    report = node.json("report")
    assert (report["state"], report["bottleneck"], report["training"]) == ("cancelled", "gpu", "improving")


JOB = {
    "state": "running",
    "phase": "running",
    "vars": {},
    "timeout": None,
    "attempts": [{"started": 10, "ended": None}],
}


@pytest.mark.parametrize(
    ("job", "budget", "expected"),
    [
        ({}, math.inf, (None, None)),
        ({"vars": {"STEPS": "1100"}}, 600, (500, "last step")),
        ({"vars": {"STEPS": "1100"}, "timeout": 250}, 600, (200, "timeout")),
        ({"vars": {"STEPS": "many"}}, 600, (600, "budget's end")),
        ({"vars": {"STEPS": "1100"}, "state": "failed"}, 600, (None, None)),
    ],
)
def test_the_time_left_is_to_whatever_ends_the_job_first(job, budget, expected):
    found = top.progress(JOB | job, {"now": 60, "step": 100, "steps_per_s": 2}, budget)
    assert (found["seconds_left"], found["limit"]) == expected


def test_sixty_four_gpus_fit_a_small_terminal_and_unknown_is_not_zero():
    gpus = [{**BUSY_GPU, "gpu": number, "name": "H100"} for number in range(8)]
    gpus[7]["utilisation"] = None
    nodes = [{"name": f"node{index}", "note": "", "host": CALM_HOST, "gpus": gpus} for index in range(8)]
    view = {**JOB, **top.progress(JOB, {}, 60), "id": "j", "workload": "w", "nodes": nodes}
    screen = Console(file=io.StringIO(), width=80)
    screen.print(render(view | {"seconds": 1, "cost_usd": 1, "hourly_usd": 1}, height=24))
    lines = screen.file.getvalue().splitlines()
    assert len(lines) <= 24
    assert sum(line.split()[1:] == [*["98"] * 7, "n/a"] for line in lines) == 8


def busy_cluster(monkeypatch, running):
    """A view of `running` jobs with a quarter of a card each, on nodes of two cards. Two more wait."""
    jobs = {}
    for number in range(running + 2):
        job = {**JOB, **concurrent(0.25), "id": f"20260101-000000-{number:04}", "name": "lr", "workload": "w"}
        job |= {"vars": {"LR": f"{number}e-4", "SAME": "x"}, "hourly_usd": 0.5, "gpus": [{"number": number // 4 % 2}]}
        job |= {"nodes": [f"node{number // 8}"], "attempts": [{"began": 0, "started": 0, "ended": 7200, **job}]}
        waits = {"state": "queued", "nodes": [], "attempts": [], "gpus": [], "reason": "It waits for a GPU."}
        jobs[job["id"]] = job | (waits if number >= running else {})

    def glance(job):
        cards = [{**BUSY_GPU, "time": 9, "gpu": card} for card in (0, 1)]
        seen = {"now": 10, "host": CALM_HOST | {"time": 9}, "gpus": cards, "names": {"0": "H100", "1": "H100"}}
        return seen | {"step": 100 + int(job[-4:]), "scalars": {"loss": 2.5}}

    def attempt(work, names):
        return [work(SimpleNamespace(name=name, agent=lambda then: SimpleNamespace(glance=glance))) for name in names]

    monkeypatch.setattr(top.find, "records", lambda _: list(jobs.values()))
    cluster = SimpleNamespace(names=[f"node{index}" for index in range(running // 8 + 2)], attempt=attempt)
    return lambda given="": top.snapshot(cluster, given, math.inf)


def lines(view):
    screen = Console(file=io.StringIO(), width=80)
    screen.print(render(view, 24, 80))
    return [" ".join(line.split()) for line in screen.file.getvalue().splitlines()]


def test_several_jobs_are_shown_with_their_cards_and_job_picks_one(monkeypatch):
    view = busy_cluster(monkeypatch, 5)
    assert [(job["step"], job["cards"]) for job in view()["jobs"]][3:] == [(103, {"node0": [0]}), (104, {"node0": [1]})]
    assert [(len(gpu["jobs"]), gpu["in_job"]) for gpu in view()["nodes"][0]["gpus"]] == [(4, 1), (1, 0)]
    shown = lines(view())
    assert shown[0] == "5 jobs running, 2 waiting those running have spent $5.00, at $2.50/h"
    assert "0004 node0:1 x0.25 104 2.5 2h00m $1.00 lr LR=4e-4" in shown and "node1: no job" in shown
    assert any(line.startswith("node0:0 ") and line.endswith("0000 0001 0002 0003") for line in shown)
    one = view("0002")
    assert (one["step"], len(one["jobs"])) == (102, 1)
    assert any(line.endswith("3 more on it") for line in lines(one))
    assert lines(view("0006"))[:2] == ["Job 20260101-000000-0006 (w): queued", "It waits for a GPU."]


def test_forty_jobs_fit_a_small_terminal(monkeypatch):
    shown = lines(busy_cluster(monkeypatch, 40)())
    assert len(shown) <= 24 and any(line.startswith("... and ") for line in shown)
