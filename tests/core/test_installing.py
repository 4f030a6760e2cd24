import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.installing import fetch

# rattler as it behaves at its worst: it writes the program, and then crashes the interpreter as that shuts down.
RATTLER = """
import atexit, os, pathlib, signal
atexit.register(os.kill, os.getpid(), signal.SIGSEGV)
class VirtualPackage:
    detect = list
async def solve(*_, **__):
    return []
async def install(records, prefix, **_):
    pathlib.Path(prefix).mkdir()
    pathlib.Path(prefix, "sshd").touch()
    if prefix.endswith("cut"):
        raise ValueError("connection reset")
"""


@pytest.fixture(autouse=True)
def crashing_rattler(tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text(RATTLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_a_crash_at_exit_does_not_fail_a_finished_download(tmp_path):
    fetch(("openssh",), tmp_path / "whole")
    assert (tmp_path / "whole" / "sshd").exists()


def test_a_failed_download_says_why_and_leaves_no_half_program(tmp_path):
    with pytest.raises(HerdError, match="Could not get openssh from conda-forge: connection reset"):
        fetch(("openssh",), tmp_path / "cut")
    assert not (tmp_path / "cut").exists()
