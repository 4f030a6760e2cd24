"""`fab workloads --copy`."""

import subprocess
import sys


def test_a_copy_stands_alone_and_is_never_overwritten(project):
    assert "fab deploy ./pretrain-bert" in project.fab("workloads", "--copy", "pretrain-bert").stderr
    copy = project.folder / "pretrain-bert"
    assert [path for path in copy.rglob("*") if path.is_symlink()] == []
    script = "import os, settings, harness.options as o; print(os.path.realpath(o.__file__))"
    found = subprocess.run([sys.executable, "-c", script], cwd=copy, capture_output=True, text=True, check=True)
    assert found.stdout.strip() == str(copy.resolve() / "harness" / "options.py")

    (copy / "train.py").write_text("mine")
    assert "already exists" in project.refused("fab", "workloads", "--copy", "pretrain-bert")
    assert (copy / "train.py").read_text() == "mine"
    assert "train-nmt" in project.refused("fab", "workloads", "--copy", "train-mnt")
