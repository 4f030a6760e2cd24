"""Gloo's threads sometimes abort Python's shutdown. That must not fail a job that has finished."""

import os
import subprocess
import sys

import pytest

from tests.hosts import free_port
from tests.rig import REPO

# The abort is a race, so an object that always aborts at shutdown stands in for it.
SCRIPT = """
import os
from {module} import Team

class Trap:
    def __del__(self, abort=os.abort):
        abort()

trap, team = Trap(), Team()
print("last words")
team.leave(7)
"""


@pytest.mark.parametrize(("workload", "module"), [("train-nmt", "team"), ("pretrain-bert", "harness.team")])
def test_every_rank_exits_with_its_status_and_its_log(workload, module):
    team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(module=module)],
            cwd=REPO / "workloads" / workload,
            env={**os.environ, **team, "RANK": rank, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert [(rank.communicate()[0], rank.returncode) for rank in ranks] == [("last words\n", 7)] * 2
