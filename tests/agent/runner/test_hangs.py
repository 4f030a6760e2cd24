"""Telling a job that is stuck from one that computes in silence."""

import os
import subprocess
import sys
import uuid

import pytest

from gpuherd.agent.runner import hangs
from gpuherd.agent.runner.hangs import Card, Patience
from gpuherd.agent.system import load, sockets
from tests.rig import until

RESTING, SPINNING, TRAINING = Card(0, 0, 120, 700), Card(100, 0, 130, 700), Card(100, 40, 300, 700)
HOUR = 3600


@pytest.mark.parametrize(
    ("cards", "cores", "traffic", "works"),
    [
        pytest.param([SPINNING] * 4, [1, 1, 2, 1, 0.02], 300, False, id="all ranks wait in a collective"),
        pytest.param([SPINNING, RESTING], [1, 0, 0.02], 0, False, id="a rank waits for one that sleeps"),
        pytest.param([], [0.01], 0, False, id="a deadlock with no GPU"),
        pytest.param([SPINNING, RESTING], [1, 1], 0, True, id="a rank waits for one that computes"),
        pytest.param([SPINNING, TRAINING], [1, 1], 0, True, id="one card trains"),
        pytest.param([Card(28, 0, 128, 700)], [0], 0, True, id="small kernels"),
        pytest.param([Card(100, 0, 256, 700)], [1], 0, True, id="arithmetic in registers"),
        pytest.param([Card(None, None, 130, 700)], [0], 0, True, id="a card that does not tell"),
        pytest.param([SPINNING], [1], 1e6, True, id="a download"),
        pytest.param([], [1], 0, True, id="CPU only"),
    ],
)
def test_what_counts_as_work(cards, cores, traffic, works):
    assert hangs.is_work(cards, cores, traffic) == works


@pytest.mark.parametrize(
    ("hourly_usd", "hang_timeout", "silent", "idle", "ended"),
    [
        (1, None, HOUR, HOUR, True),
        (1, None, HOUR - 1, 2 * HOUR, False),
        (1, None, 100 * HOUR, 60, False),
        (0, None, 100 * HOUR, 100 * HOUR, False),
        (1, 0, 100 * HOUR, 100 * HOUR, False),
        (1, 3 * HOUR, 2 * HOUR, 2 * HOUR, False),
        (0, 600, 600, 0, True),
    ],
)
def test_by_default_only_a_stuck_job_that_costs_money_is_ended(hourly_usd, hang_timeout, silent, idle, ended):
    patience = Patience.of({"hourly_usd": hourly_usd, "hang_timeout": hang_timeout})
    assert bool(patience.verdict(silent, idle)) == ended


def test_our_own_lines_in_the_log_are_no_sign_of_life(tmp_path):
    log = hangs.Log(tmp_path / "log.txt")
    for text, grown in [
        ("step 1", True),
        ("gpuherd: warning: over 80%\n", False),
        ("", False),
        ("gpuherd: a\n.", True),
    ]:
        with log.path.open("a") as file:
            file.write(text)
        assert log.has_grown() == grown, text


SENDER = """
import socket, sys
with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
    far = server.accept()[0]
    while print(flush=True) or sys.stdin.readline():
        near.sendall(bytes(10_000))
        far.recv(10_000, socket.MSG_WAITALL)
"""


def test_a_real_process_is_at_work_only_while_it_uses_the_network(monkeypatch):
    monkeypatch.setattr(load, "CORES", 1000)  # So that only its traffic counts, however long this machine takes.
    monkeypatch.setattr(load, "BYTES_A_SECOND", 100)
    name = uuid.uuid4().hex
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-ISc", SENDER], env={**os.environ, "MARK": name}, **pipes) as sender:
        work = hangs.Work(f"MARK={name}", [])
        sender.stdout.readline()
        until(lambda: not work.has_gone_on())
        sender.stdin.write(b"\n")
        sender.stdout.readline()
        assert work.has_gone_on()
        carried = sockets.bytes_carried()
        assert sum(carried.get(inode, 0) for inode in sockets.held_by([sender.pid])) >= 10_000
