import pytest

from gpuherd.agent.selection import choose

PATHS = ["log.txt", "outputs/last.pt", "outputs/ckpt/1/model.bin", "outputs/metrics.json", "files/ckpt.yaml"]


@pytest.mark.parametrize(
    ("selection", "chosen", "left"),
    [
        ({}, PATHS, 0),
        ({"only": ["*.pt"]}, PATHS[1:2], 0),
        ({"only": ["model.bin", "log.txt"]}, [PATHS[0], PATHS[2]], 0),
        *(({"only": [glob]}, PATHS[2:3], 0) for glob in ("ckpt", "ckpt/", "./ckpt/*", "**/ckpt/**", "outputs/ckpt/1")),
        ({"only": ["ast.pt"]}, [], 0),
        ({"leave": ["*"]}, PATHS[:1], 3),
        ({"leave": ["*.pt", "ckpt"], "only": ["last.pt"]}, PATHS[1:2], 1),
        ({"leave": ["*"], "metrics": True}, [PATHS[0], PATHS[3]], 2),
    ],
)
def test_what_is_brought_and_what_is_left(selection, chosen, left):
    stamps, have = {path: [10, 1] for path in PATHS}, {"files/ckpt.yaml": [10, 1]}
    found, frame = choose(selection, stamps, have)
    assert (found, frame["left_behind"]) == (chosen, {"files": left, "bytes": 10 * left})
