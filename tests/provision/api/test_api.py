"""The Python API, in this process and as the manual shows it."""

import gc
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpuherd
from gpuherd.agent.system import processes
from gpuherd.core.ssh.link import Link
from tests.rig import REPO, until

MANUAL = (REPO / "docs/python.md").read_text()


@pytest.fixture
def herd(cluster, monkeypatch, tmp_path):
    """Connected from a folder that has nothing to do with the project."""
    cluster.enter(monkeypatch)
    monkeypatch.chdir(tmp_path)
    with gpuherd.connect(cluster.folder) as connected:
        yield connected


def test_a_job_runs_from_any_folder_and_nothing_is_printed(cluster, herd, tmp_path, capfd):
    cluster.workload("greet", 'run: echo "$WORD from $NODE_RANK"; cp "$DATA" "$OUTPUT_DIR"\nvars: {WORD: hello}')
    (cluster.folder / "data.txt").write_text("rows")
    job = herd.deploy("../workloads/greet", set={"WORD": 3e-4}, input={"DATA": Path("data.txt")})
    assert (job.wait(), job.state) == (0, "succeeded")
    assert job.logs() == "node0 | 0.0003 from 0\nnode1 | 0.0003 from 1\n"
    assert job.logs("node1") == "0.0003 from 1\n"
    assert job.fetch() == cluster.folder / "runs" / job.id
    assert (job.fetch() / "node1/outputs/data.txt").read_text() == "rows"
    assert (herd.jobs()[-1].id, herd.job(job.id[-9:]).id) == (job.id, job.id)
    assert tuple(capfd.readouterr()) == ("", "")
    assert [path.name for path in tmp_path.iterdir() if path.name != "private home"] == []


def test_a_sweep_of_no_jobs_has_no_name(herd):
    assert gpuherd.Sweep(herd.sessions, []).name == ""


def test_a_job_is_cancelled_from_another_thread_and_resumed(cluster, herd):
    job = herd.deploy(cluster.workload("slow", 'run: test "$ATTEMPT" = 2 || { echo begun; sleep 600; }\nnodes: 1'))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(job.wait)
        until(lambda: "begun" in job.logs())
        job.cancel()
        assert waiting.result() == 143
    assert (job.state, job.record["cause"]) == ("cancelled", "requested")
    assert job.resume().wait() == 0
    job.cancel()
    assert job.state == "succeeded"


def test_failures_are_herd_errors_with_codes(cluster, herd, tmp_path):
    folder = cluster.workload("plain", "run: 'true'")
    calls = {
        "workload": lambda: herd.deploy("no-such-workload"),
        "job": lambda: herd.job("no-such-job"),
        "too-large": lambda: herd.deploy(folder, gpus=64),
        "no-node": lambda: herd.connection("node7"),
        "no-project": lambda: gpuherd.connect(tmp_path),
        "no-stack": lambda: gpuherd.connect(cluster.folder, stack="absent"),
    }
    for code, call in calls.items():
        with pytest.raises(gpuherd.HerdError) as caught:
            call()
        assert caught.value.code == code and caught.value.remedy
    assert herd.deploy(folder).wait() == 0
    herd.close()
    with pytest.raises(gpuherd.HerdError, match="has been closed"):
        herd.jobs()


def test_a_failed_job_carries_its_cause(cluster, herd):
    for cause, yaml in {
        "script": "run: exit 2",
        "timeout": "run: sleep 60\ntimeout: 0.2s",
    }.items():
        job = herd.deploy(cluster.workload("failing", yaml))
        assert job.wait() and job.record["cause"] == cause


def test_threads_share_a_cluster_and_closing_leaves_nothing_open(cluster, monkeypatch):
    def held():
        children = processes.family(None, [os.getpid()])
        return {*children, *map(os.readlink, filter(os.path.islink, Path("/proc/self/fd").iterdir()))}

    cluster.enter(monkeypatch)
    folder = cluster.workload("echo", 'run: echo "$N"\nnodes: 1\nvars: {N: 0}')
    gc.collect()
    before, threads = held(), set(threading.enumerate())
    with gpuherd.connect(cluster.folder) as herd, ThreadPoolExecutor(4) as pool:

        def run(number):
            job = herd.deploy(folder, set={"N": number})
            return job.wait(), job.logs()

        assert list(pool.map(run, range(4))) == [(0, f"{number}\n") for number in range(4)]
        herd.group().run("true", in_stream=False)
        assert held() - before
    assert held() - before == set()
    until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.heavy
def test_a_stop_is_noticed_and_results_outlive_the_cluster(project, monkeypatch):
    project.up(backend="local")
    project.enter(monkeypatch)
    folder = project.workload("save", 'run: echo kept | tee "$OUTPUT_DIR/result"')
    with gpuherd.connect(project.folder) as herd:
        assert herd.deploy(folder).wait() == 0
        project.fab("stop")
        job = herd.deploy(folder)
        assert job.wait() == 0
        project.destroy()
        assert (job.state, job.logs()) == ("succeeded", "kept\n")
        assert (job.fetch() / "node0/outputs/result").read_text() == "kept\n"
        with pytest.raises(gpuherd.HerdError) as caught:
            herd.deploy(folder)
        assert caught.value.code == "no-cluster"


def test_the_examples_in_the_manual_run(cluster):
    (yaml,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    *programs, fabfile = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (cluster.folder / "my-model").mkdir()
    (cluster.folder / "my-model/workload.yaml").write_text(yaml)
    printed = [cluster.run(sys.executable, "-c", program) for program in programs]
    assert [done.stderr for done in printed] == [""] * 6
    assert "loss 0.0\n" in printed[0].stdout and printed[4].stdout.startswith("loss 0.09")
    assert "0.01 loss 0.0\n" in printed[1].stdout
    (cluster.folder / "manual.py").write_text(fabfile)
    said = cluster.fab("-c", "manual", "-H", "node0,node1", "kernel").stdout
    assert said == f"{os.uname().release}\n" * 2
    assert cluster.fab("-c", "manual", "uptime").stdout.count("load average") == 2


def test_the_manual_lists_every_code():
    sources = "".join(path.read_text() for top in ("gpuherd", "provision") for path in (REPO / top).rglob("*.py"))
    declared = set(re.findall(r'(?:^    code = |\bcause=|\bcode=)"([a-z-]+)"', sources, re.MULTILINE))
    assert {"workload", "lost"} <= declared
    assert {code for code in declared if f"`{code}`" not in MANUAL + (REPO / "docs/slurm.md").read_text()} == set()


@pytest.mark.parametrize("between", [False, True])
def test_an_announced_fetch_needs_no_request_and_another_call_may_still_come_first(cluster, herd, monkeypatch, between):
    folder = cluster.workload("saves", 'run: echo saved > "$OUTPUT_DIR/result"\nnodes: 1')
    job = herd.deploy(folder)
    assert job.wait(fetch_next=True) == 0
    if between:
        job.refresh()
        assert job.record["state"] == "succeeded"
    sent, put = [], Link.put
    monkeypatch.setattr(Link, "put", lambda link, frame, payload: (sent.append(frame["do"]), put(link, frame, payload)))
    assert (job.fetch(refresh=False) / "node0/outputs/result").read_text() == "saved\n"
    assert sent == ["fetch"] * between
