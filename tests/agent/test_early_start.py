"""The scheduler and worker that start while a client is still reading its folder."""

import subprocess
import sys

import pytest

from gpuherd.agent.dispatch import daemons
from gpuherd.agent.dispatch.lasting_queue import LastingQueue
from gpuherd.agent.jobs import batches
from gpuherd.agent.runner import peers
from gpuherd.agent.system import disk
from tests.lone_job import request_for
from tests.rig import until

_EXPECT = """
import pathlib, sys
from gpuherd.agent.dispatch.executor import Dispatch

seat = {"cluster": "c", "node": "node0", "machine": "m", "address": "", "limits": None}
with Dispatch(pathlib.Path(sys.argv[1]), print).expecting_jobs(seat):
    print(flush=True)
    sys.stdin.read()
"""


def expecting(root):
    client = subprocess.Popen([sys.executable, "-c", _EXPECT, root], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert client.stdout.readline()
    return client


def running(root):
    return [name for name in ("scheduler", "worker") if disk.is_locked(batches.folder(root) / f"{name}.lock")]


def queue_a_job(root):
    needs = {"nodes": 1, "gpus": 0, "cpus": 0, "memory": 0}
    request = request_for({"nodes": [], "queued": 1.0, "secrets": ["TOKEN"], "needs": needs})
    assert LastingQueue(root).add({"version": 2, "request": request, "jobs": [{"id": "j", "vars": {}}]})[0]


def test_they_judge_no_job_before_the_client_has_spoken_and_go_if_it_gives_up(tmp_path):
    def let_the_scheduler_take_a_turn():
        peers.dial(daemons.read_contacts(tmp_path)["here"], {})[0].close()

    with expecting(tmp_path):
        assert running(tmp_path) == ["scheduler", "worker"]
        let_the_scheduler_take_a_turn()
        queue_a_job(tmp_path)
        for _ in range(3):
            let_the_scheduler_take_a_turn()
        assert LastingQueue(tmp_path).records(["j"])[0]["reason"] == "", "its secrets are still to come"
    until(lambda: not running(tmp_path))


@pytest.mark.parametrize("before", [queue_a_job, lambda root: (batches.unpause(root), batches.pause(root))])
def test_they_do_not_start_where_jobs_wait_or_the_node_is_paused(tmp_path, before):
    before(tmp_path)
    with expecting(tmp_path):
        assert running(tmp_path) == []
