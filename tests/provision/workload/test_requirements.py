"""A line of requirements is refused here exactly if the installer on the node would refuse it."""

import subprocess

import pytest
from uv import find_uv_bin

from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.provision.workload.requirements import Requirements

LINES = {
    "a[b, c] (>=1, <2)": True,
    "a==1.*": True,
    "a==2.1.0+cu121 ; sys_platform == 'linux' and python_version < '3.13'": True,
    "a~=1.2 --hash=sha256:00": True,
    "a===1.0": True,
    "a; python_version<3.9": False,
    "a; platform == 'linux'": False,
    "a>=1.*": False,
    "a~=1": False,
    "a>=1 <2": False,
    "a=1": False,
    "a[b": False,
    "pip install a": False,
}


@pytest.mark.parametrize("line", LINES)
def test_uv_agrees_on_what_is_readable_and_a_second_deploy_does_too(tmp_path, line):
    (file := tmp_path / "requirements.txt").write_text(f"{line}\n")
    command = [find_uv_bin(), "pip", "compile", "--offline", "--no-index", "--no-cache", "--no-config", file]
    assert ("Couldn't parse" not in subprocess.run(command, capture_output=True, text=True).stderr) == LINES[line]
    for _ in range(2):
        requirements = Requirements(tmp_path, tmp_path)
        requirements.read(file)
        if LINES[line]:
            assert requirements.recipe([])["lines"] == [line]
        else:
            with pytest.raises(WorkloadError, match=r"requirements\.txt, line 1: pip cannot read"):
                requirements.recipe([])
