"""Commands that cannot span several nodes."""

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.workload import launchers
from gpuherd.provision.workload.definition import Workload


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("torchrun --standalone --nproc_per_node=4 train.py", "Take --standalone out"),
        ("cd a && A=1 uv run torchrun \\\n  --nproc-per-node 2 --standalone train.py", "Take --standalone out"),
        ("python -m torch.distributed.run --nnodes 1 --node_rank=0 train.py", "--nnodes=1 and --node_rank=0"),
        ("deepspeed --num_gpus 2 train.py", "Write `torchrun` in its place"),
        ("bash scripts/train.sh", "scripts/train.sh: .*--standalone"),
    ],
)
def test_it_is_refused_on_two_nodes_and_not_on_one(tmp_path, run, expected):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/train.sh").write_bytes(b"torchrun \\\r\n --standalone train.py\r\n")
    launchers.check(Workload("w", tmp_path, run), 1)
    with pytest.raises(HerdError, match=expected):
        launchers.check(Workload("w", tmp_path, run), 2)


def test_what_spans_them_or_minds_its_place_is_let_through(tmp_path):
    for run in (
        "torchrun --nnodes=2 train.py --standalone",
        "torchrun --standalone --nnodes=1 train.py",
        "# torchrun --standalone train.py\npip install deepspeed ninja",
        '[ "$NODE_RANK" != 0 ] || torchrun --standalone evaluate.py',
        "deepspeed --hostfile hosts train.py",
    ):
        assert launchers.check(Workload("w", tmp_path, run), 2) is None
