"""The programs in a release's manual run with today's code."""

import os
import re
import sys

import pytest

from tests.release.releases import SINCE_SWEEPS

pytestmark = pytest.mark.heavy
RELEASES = SINCE_SWEEPS


def test_the_python_programs_and_the_fabfile_run(cluster, release, tmp_path):
    manual = (release.tree / "docs/python.md").read_text()
    (yaml,) = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    *programs, fabfile = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    # Today's manual is run in the same project, with a workload and a sweep of these names.
    folder = tmp_path / "my-model"
    folder.mkdir()
    (folder / "workload.yaml").write_text(yaml)
    programs = [each.replace('"my-model', f'"{folder}').replace('"rates"', '"released-rates"') for each in programs]

    printed = [cluster.run(sys.executable, "-c", program) for program in programs]
    assert [done.stderr for done in printed] == [""] * len(programs)
    said = "".join(done.stdout for done in printed)
    assert "0.01 loss 0.0\n" in said and "\nloss 0.09" in said
    (cluster.folder / "released_manual.py").write_text(fabfile)
    kernels = cluster.fab("-c", "released_manual", "-H", "node0,node1", "kernel").stdout
    assert kernels == f"{os.uname().release}\n" * 2
    assert cluster.fab("-c", "released_manual", "uptime").stdout.count("load average") == 2
