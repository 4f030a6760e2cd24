"""An unchanged script that saves on SIGTERM gets its time, with its workers alive, however it was started."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuherd.agent.containers import engines
from gpuherd.agent.system import graceful_stop, process_runner
from tests.rig import mentioning, until

WITH_A_WORKER = """
import multiprocessing, pathlib, signal, time
worker, asked = multiprocessing.Process(target=time.sleep, args=[100]), []
worker.start()
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
pathlib.Path("ready0").touch()
while not asked:
    time.sleep(0.01)
time.sleep(0.3)
print("saving", flush=True)
pathlib.Path("saved").write_text(f"{worker.is_alive()} {len(asked)}")
worker.kill()
"""
WITH_A_LOADER = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist

rank, asked = int(os.environ.get("RANK", 0)), []
if "RANK" in os.environ:
    dist.init_process_group("gloo")
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
batches = iter(torch.utils.data.DataLoader(range(10**5), num_workers=1))
next(batches)
pathlib.Path(f"ready{rank}").touch()
while not asked:
    time.sleep(0.01)
if "RANK" in os.environ:
    dist.barrier(dist.new_group())  # A new group needs the store, which torchrun serves.
if rank:
    sys.exit(1)
time.sleep(4)
pathlib.Path("saved").write_text(f"{len([next(batches) for _ in range(20)]) == 20} {len(asked)}")
"""
# It plays Slurm too, and signals itself, its shell and the runner in turn.
COUNTS_SIGNALS = """
import os, signal, sys, time
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
for pid in (os.getpid(), os.getppid(), int(sys.argv[1])):
    os.kill(pid, signal.SIGTERM)
    time.sleep(0.3)
print(len(asked))
"""
# As `docker run --init`: the container is no child of the client, which passes SIGTERM on to its whole group.
# Everything in it ends with its first process.
ENGINE = 'until [ -e start ]; do sleep 0.02; done; setsid "$@" & echo $! >first; wait $!; kill -9 -$!; touch over'
CLIENT = """
import os, pathlib, signal, time
pathlib.Path("/proc/self/comm").write_text("docker")
signal.signal(signal.SIGTERM, lambda *_: os.killpg(int(pathlib.Path("first").read_text()), signal.SIGTERM))
pathlib.Path("start").touch()
while not os.path.exists("over"):
    time.sleep(0.02)
"""


def stopped(folder, script, program, ranks=1, container=False):
    """What the program saved: whether its workers were alive, and how many signals it got."""
    (folder / "train.py").write_text(program)
    (folder / "inner.sh").write_text("python train.py\ntouch went-on\n")
    (folder / "run.sh").write_text(script + "\ntouch went-on\n")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TEST_JOB": str(folder), "OMP_NUM_THREADS": "1"}
    variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"  # Stands in for the fixed 30 seconds before PyTorch 2.12.
    command, engine = ["bash", "-e", "-o", "pipefail", "run.sh"], None
    if container:
        inside = ["env", f"TEST_JOB={folder}", "bash", *engines.script_arguments(folder / "run.sh")]
        outside = {**variables, "TEST_JOB": ""}
        engine = subprocess.Popen(["bash", "-c", ENGINE, "engine", *inside], cwd=folder, env=outside)
        command = ["python", "-c", CLIENT]
    with (folder / "log").open("wb") as log:
        runner = process_runner.ProcessRunner(
            lambda: process_runner.become(command, variables, str(folder)), log.fileno(), (), f"TEST_JOB={folder}"
        )
    try:
        until(lambda: len(list(folder.glob("ready*"))) == ranks)
    finally:
        runner.stop(60)
    assert select.select([runner], [], [], 55)[0], "it ended long before its time was up"
    runner.result()
    if engine:
        engine.wait()
    assert (folder / "saved").exists(), (folder / "log").read_text()
    until(lambda: not mentioning(f"TEST_JOB={folder}"))
    assert not (folder / "went-on").exists()
    return (folder / "saved").read_text()


@pytest.mark.parametrize(
    "script",
    [
        "python train.py",
        "python train.py | tee copy",
        "bash inner.sh",
        "python train.py & wait",
        pytest.param(
            "timeout 1h python train.py", marks=pytest.mark.skipif(not shutil.which("timeout"), reason="no timeout")
        ),
    ],
)
def test_a_script_saves_with_its_workers_alive_and_the_next_command_does_not_run(tmp_path, script):
    assert stopped(tmp_path, script, WITH_A_WORKER) == "True 1"


@pytest.mark.parametrize("script", ["python train.py", "bash inner.sh", "python train.py & wait"])
def test_so_does_one_in_a_container(tmp_path, script):
    assert stopped(tmp_path, script, WITH_A_WORKER, container=True) == "True 1"


@pytest.mark.heavy
def test_under_torchrun_a_rank_outlasts_torchruns_patience_and_another_ranks_exit(tmp_path):
    script = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"
    assert stopped(tmp_path, f"GLOO_SOCKET_IFNAME=lo {script}", WITH_A_LOADER, ranks=2) == "True 1"


def test_a_launcher_that_cannot_be_traced_is_halted_when_its_first_rank_exits(tmp_path, monkeypatch):
    monkeypatch.setattr(graceful_stop, "_ptrace", lambda *_: False)
    launcher = """
import os, subprocess, time
ranks = [
    subprocess.Popen(["bash", "-c", command], env={**os.environ, "TORCHELASTIC_RUN_ID": "1"}, start_new_session=True)
    for command in ("touch ready1; exec sleep 600", "exec python train.py")
]
ranks[0].wait()
time.sleep(1)
os.killpg(ranks[1].pid, 9)
"""
    (tmp_path / "launcher.py").write_text(launcher)
    assert stopped(tmp_path, "python launcher.py", WITH_A_WORKER.replace("0.3", "1.5"), ranks=2) == "True 1"


def test_a_signal_from_outside_that_reaches_the_runner_last_is_not_repeated(tmp_path, monkeypatch):
    """Slurm signals the deepest process first, so the shell can be dead before the runner knows why."""
    monkeypatch.setattr(process_runner, "sigterm_spread", 60.0)
    monkeypatch.setattr(process_runner, "LEFTOVER_GRACE", 0.1)
    (tmp_path / "train.py").write_text(COUNTS_SIGNALS)
    command, variables = ["bash", "-c", f"{sys.executable} train.py $PPID; true"], {"PATH": os.defpath}
    with (tmp_path / "log").open("wb") as log:
        runner = process_runner.ProcessRunner(
            lambda: process_runner.become(command, variables, str(tmp_path)), log.fileno()
        )
    assert (runner.result(), (tmp_path / "log").read_text()) == (143, "1\n")
