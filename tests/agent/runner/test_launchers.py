"""Launchers that cannot span several nodes."""

import pytest

from gpuherd.agent.runner import launchers


def refusals(line):
    """What each of two nodes makes of a command line."""
    variables = [{"PET_NNODES": "2", "PET_NODE_RANK": str(rank)} for rank in (0, 1)]
    return [str(launchers.fault(line.split(), given, rank, 2) or "") for rank, given in enumerate(variables)]


@pytest.mark.parametrize(
    ("line", "first", "second"),
    [
        ("/env/bin/python /env/bin/torchrun --nproc-per-node 2 --standalone a.py", "--standalone", "--standalone"),
        ("python3.11 -u -X dev -m torch.distributed.run --standalone a.py", "--standalone", "--standalone"),
        ("python -m torch.distributed.launch --nnodes 1 --node_rank=0 a.py", "", "--nnodes=1 and --node_rank=0"),
        ("python torchrun --nnodes=4 a.py", "--nnodes=4", "--nnodes=4"),
        ("python torchrun --node-rank 0 a.py", "", "--node_rank=0"),
        ("python /env/bin/deepspeed --num_gpus 2 a.py", "", "Write `torchrun` in its place"),
        ("python torchrun --nnodes=2 a.py --standalone", "", ""),
        ("python torchrun --standalone --nnodes=1 a.py", "", ""),
        ("python torchrun --nnodes=1:4 --rdzv_backend=c10d --node_rank=0 a.py", "", ""),
        ("python deepspeed --hostfile hosts a.py", "", ""),
        ("python -m pip install deepspeed", "", ""),
        ("grep torchrun --standalone", "", ""),
    ],
)
def test_each_node_judges_the_launcher_that_runs_on_it(line, first, second):
    for said, expected in zip(refusals(line), (first, second), strict=True):
        assert expected in said and bool(said) == bool(expected)
