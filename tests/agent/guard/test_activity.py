"""What counts as something happening, measured on real processes."""

import os
import pty
import subprocess
import sys
import time

import pytest

from gpuherd.agent.guard import activity
from gpuherd.agent.guard.activity import Activity, Sample, is_active
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.runner import services
from gpuherd.agent.system import disk
from tests.rig import until

SPIN = [sys.executable, "-ISc", "while True: pass"]


class Node:
    def __init__(self, root):
        self.root, self.started = root, []
        self.activity = Activity(root, lambda: [process.pid for process in self.started])

    def start(self, *command, **options):
        self.started.append(subprocess.Popen(command, **options))

    def next_sample(self, seconds=0.3):
        time.sleep(seconds)
        return self.activity.sample()

    def is_calm(self):
        self.next_sample()
        found = self.next_sample()
        return not (found.touched or found.loaded)


@pytest.fixture
def node(tmp_path):
    made = Node(tmp_path)
    yield made
    for process in made.started:
        process.kill()
        process.wait()


def test_one_burst_of_load_is_not_activity_and_two_are():
    calm, loaded = Sample(False, 0.01, 100, [0.0]), Sample(False, 1, 0, [])
    assert [is_active(*pair) for pair in [(calm, loaded), (loaded, calm), (loaded, loaded)]] == [False, False, True]
    assert is_active(calm, calm._replace(touched=True))


def test_a_sleeper_is_idle_and_so_is_a_node_whose_neighbour_computes(node, tmp_path):
    node.start("sleep", "60")
    with subprocess.Popen(SPIN) as neighbour:
        try:
            assert node.is_calm()
        finally:
            neighbour.kill()


def test_a_run_started_by_hand_is_load(node):
    node.start(*SPIN)
    assert until(lambda: node.next_sample().cores >= 0.1, 20)


def test_a_slow_download_is_load(node):
    writer = "import time\nwhile True: print('x' * 20000, flush=True); time.sleep(0.05)"
    node.start(sys.executable, "-ISc", writer, stdout=subprocess.DEVNULL)
    assert until(lambda: node.next_sample().bytes_a_second >= 50_000, 20)


def test_tensorboard_and_the_agent_do_not_keep_a_node_running(node):
    node.start(*SPIN, env={services.MARKER: f"{node.root}/services/tensorboard"})
    node.start(*SPIN, "gpuherd-agent")
    assert node.is_calm()


def test_a_notebook_kernel_does(node):
    node.start(*SPIN, env={services.MARKER: f"{node.root}/services/jupyter-host"})
    assert until(lambda: node.next_sample().loaded, 20)


def test_a_transfer_and_a_saved_notebook_count_once(node):
    (node.root / "workspace").mkdir()
    for act in (lambda: disk.mark_busy(node.root), (node.root / "workspace" / "a.ipynb").touch):
        node.next_sample(0)
        act()
        assert [node.next_sample(0).touched, node.next_sample(0).touched] == [True, False]


def test_a_set_up_counts_until_it_has_printed_nothing_for_an_hour(tmp_path):
    job = JobFolder(tmp_path, "job")
    job.folder.mkdir(parents=True)
    state = {"phase": "setup", "attempts": [{"began": time.time() - 7200}]}
    assert not activity._sets_up(job, state)
    (job.folder / "setup.txt").write_text("Building wheels")
    assert activity._sets_up(job, state)


def test_typing_counts_and_a_forgotten_shell_does_not(node):
    keyboard, terminal = pty.openpty()
    os.utime(os.ttyname(terminal), (0, 0))  # The kernel notes a key press only every eight seconds.
    node.start("setsid", "--ctty", "cat", stdin=terminal, stdout=terminal)
    assert node.is_calm()
    os.write(terminal, b"a message on the screen\n")
    assert not node.next_sample().touched
    os.write(keyboard, b"ls\n")
    assert node.next_sample().touched
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("utilisation", "ours", "loaded"),
    [("97", True, True), ("[N/A]", True, True), ("0", True, False), ("97", False, False)],
)
def test_a_gpu_counts_when_our_process_uses_it_and_unknown_is_never_idle(node, monkeypatch, utilisation, ours, loaded):
    node.start("sleep", "60")
    smi = node.root / "nvidia-smi"
    smi.write_text(
        f"""#!/bin/sh
case "$1" in
  *compute-apps*) echo "GPU-1, {node.started[0].pid if ours else 1}";;
  *uuid*) echo "0, GPU-1, 580.1, 81559, 9.0, H100";;
  *) echo "0, {utilisation}, 979, 81559, 1320, 434.0, 700.0, 64, 0x4, H100";;
esac
"""
    )
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{node.root}{os.pathsep}{os.environ['PATH']}")
    node.next_sample(0)
    assert node.next_sample().loaded == loaded
