"""benchmarks/gpu.py gathers what other scripts print."""

import json
import subprocess
import sys

import pytest

from tests.rig import REPO


def printing(name, ours):
    result = {"name": name, "ratio": ours / 1000, "target": 2, "unit": "GB/s", "ours": ours, "peer": 1000}
    result |= {"public": 5000} if name == "add" else {}
    return f"print('warming up'); print(5); print({json.dumps(result)!r})\n"


def run(tmp_path, **scripts):
    for name, code in scripts.items():
        (tmp_path / name).write_text(code)
    command = [sys.executable, REPO / "benchmarks/gpu.py", *scripts]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    return done.returncode, [" ".join(line.split()) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(("ours", "status", "end"), [(2000, 0, "2.00x | | 2.00x | met |"), (1500, 1, "| MISSED |")])
def test_each_ratio_stands_beside_its_target(tmp_path, ours, status, end):
    actual, (_, _, first, second) = run(tmp_path, both=printing("add", 2500) + printing("copy", ours))
    assert first == "| add | GB/s | 2,500 | 1,000 | 2.50x | 50% | 2.00x | met |"
    assert second.endswith(end) and actual == status


def test_a_benchmark_that_fails_is_named_and_the_others_still_run(tmp_path):
    status, lines = run(tmp_path, broken="raise SystemExit(3)", silent="", fine=printing("add", 2500))
    assert lines[2].startswith("| add |")
    assert lines[3:] == ["broken FAILED: exit status 3", "silent FAILED: no result"] and status == 1
