"""What a failed script is told about files that stayed home or arrived wrong."""

import pytest

from gpuherd.agent.jobs.failure_causes import diagnose
from gpuherd.agent.protocol.advice import addressed
from tests.provision.workload.test_scan import write

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
IGNORED = ["data", "outputs", "__pycache__", "pkg/_version.py"]


@pytest.mark.parametrize(
    ("log", "files", "expected"),
    [
        ("ValueError: num_samples=0", {"conf/a.yaml": "root: data/train"}, "--input NAME=data"),
        ("ModuleNotFoundError: No module named 'pkg._version'", {}, "pkg/_version.py was not sent"),
        ("UnpicklingError: invalid load key, 'v'.", {"w/model.pt": POINTER}, "w/model.pt is a Git LFS pointer"),
        ("KeyError: 'label'", {"a.csv": POINTER, "a.py": "read('a.csv')"}, "a.csv is a Git LFS pointer"),
        ("train.sh: line 2: set: pipefail\r: invalid option name", {}, "Windows line endings"),
        ("train.py: error: unrecognized arguments: ", {"train.sh": "python train.py \\\r\n"}, "train.sh has Windows"),
        ("ModuleNotFoundError: No module named 'pkg'", {"src/pkg/a.py": "", "setup.py": ""}, "setup: pip install -e ."),
        ("run.sh: line 1: /opt/conda/bin/activate: No such file or directory", {}, "Take that line out"),
        ("ValueError: coordinator_address should be defined.", {}, "Write: jax.distributed.initialize("),
        ("ModuleNotFoundError: No module named 'timm'", {"pyproject.toml": "[tool.ruff]"}, "Write a requirements.txt"),
        ("ModuleNotFoundError: No module named 'timm'", {"requirements.txt": "torch"}, "has timm to requirements.txt."),
        ("ModuleNotFoundError: No module named 'timm'", {"pyproject.toml": "[project]"}, "extras: [NAME]"),
    ],
)
def test_the_likely_cause_is_named(tmp_path, log, files, expected):
    why = diagnose(1, log.encode(), False, IGNORED, write(tmp_path, files), "bash train.sh")
    assert expected in f"{why.cause} {why.remedy}"


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("data/train/a.csv", "--input NAME=data"),
        ("src/b.pt", "--input NAME1=src/b.pt --input NAME2=src/a.pt"),
        ("my set.csv", "--input NAME='my set.csv'"),
    ],
)
def test_all_that_stayed_home_with_a_missing_file_is_named_at_once(tmp_path, missing, expected):
    ignored = [
        "my set.csv",
        "accessKeys.csv",
        "src/a.pt",
        "src/b.pt",
        "src/c.log",
        "data/val/a.csv",
        "data/train/a.csv",
    ]
    folder = write(tmp_path, {"data/README.md": "", "src/train.py": ""})
    why = diagnose(1, f"FileNotFoundError: No such file or directory: '{missing}'".encode(), False, ignored, folder)
    assert why.remedy.endswith(f"with: {expected}")


@pytest.mark.parametrize("log", ["(Pdb) \nTraceback (most recent call last):\nbdb.BdbQuit\n", "-> step()\n(Pdb) \n"])
def test_a_breakpoint_points_to_the_shell_of_that_job(log):
    remedy = addressed(diagnose(1, log.encode(), False, []).remedy, "dev", "20270102-091333-e275")
    assert remedy.endswith(": fab ssh --job 20270102-091333-e275 --stack dev")


@pytest.mark.parametrize("log", ["TypeError: bad operand", "AssertionError: the loss is nan"])
def test_an_ordinary_bug_gets_no_guess(tmp_path, log):
    files = {"train.py": "for data in loader: model(data)", "unused.pt": POINTER, "other.sh": "x\r\n"}
    assert diagnose(1, log.encode(), False, IGNORED, write(tmp_path, files), "python train.py").code == "script"


def test_a_command_that_a_container_lacks_points_to_its_entrypoint(tmp_path):
    assert "ENTRYPOINT" in diagnose(127, b"python: command not found", False, [], tmp_path, "python", True).remedy
