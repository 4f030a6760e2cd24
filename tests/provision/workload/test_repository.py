"""What git says in a job's folder, beside what it says at home."""

import itertools
import os
import shutil
import subprocess

import pytest

from gpuherd.provision.workload.scan import scan_code

CLOCK = itertools.count(1_700_000_000)
"""`git describe` miscounts commits of one second."""
QUESTIONS = [
    "rev-parse HEAD",
    "rev-parse --abbrev-ref HEAD",
    "describe --always --dirty",
    "describe --tags --long --always",
    "tag",
    "log -1 --format=%H%an%ad%s",
    "status --porcelain --untracked-files=no",
    "diff HEAD",
]


def git(folder, words):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.invalid", "-c", "protocol.file.allow=always"]
    env = {**os.environ, "GIT_COMMITTER_DATE": f"{next(CLOCK)} +0000"}
    done = subprocess.run(["git", *settings, *words.split()], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit(folder, **files):
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add .")
    git(folder, f"commit -m {'-'.join(files)}")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    git(tmp_path / "home", "init -b main")
    commit(tmp_path / "home", train="an old password")
    commit(tmp_path / "home", train="print(1)")
    return tmp_path / "home"


def on_node(folder, node, leave_out=()):
    tree = scan_code(folder, leave_out)
    shutil.rmtree(node, ignore_errors=True)
    node.mkdir()
    for entry in tree.entries:
        shutil.copy(tree.source(entry.path), node / entry.path) if entry.is_file else (node / entry.path).mkdir()
    return node


def test_the_answers_are_the_same_through_tags_merges_edits_and_a_detached_head(home, tmp_path):
    def compare():
        node = on_node(home, tmp_path / "node")
        assert {words: git(node, words) for words in QUESTIONS} == {words: git(home, words) for words in QUESTIONS}

    compare()
    git(home, "tag v0.1")
    git(home, "branch side")
    commit(home, a="1")
    commit(home, a="2")
    git(home, "tag -a v1.0 -m release")
    compare()
    git(home, "checkout side")
    commit(home, b="1")
    git(home, "checkout main")
    commit(home, a="3")
    git(home, "tag nightly")
    git(home, "merge side -m merge")
    compare()
    (home / "a").write_text("edited")
    (home / "b").unlink()
    (home / "c").write_text("new")
    git(home, "add c")
    git(home, "checkout --detach")
    compare()
    assert git(tmp_path / "node", "describe --dirty").startswith("v1.0-3-g")


def test_old_files_old_commits_and_credentials_stay_home(home, tmp_path):
    git(home, "remote add origin https://me:hunter2@example.invalid/lab/model.git")
    git(home, "config http.extraHeader hunter2")
    node = on_node(home, tmp_path / "node")
    assert git(node, "remote get-url origin") == "https://example.invalid/lab/model.git\n"
    assert [path for path in node.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
    assert git(node, "cat-file --batch-all-objects --batch-check=%(objecttype)").split() in (
        ["commit", "tree"],
        ["tree", "commit"],
    )


def test_a_folder_below_the_top_a_submodule_and_a_file_that_travels_as_an_input_are_clean(home, tmp_path):
    (home / "w").mkdir()
    commit(home / "w", run="", data="")
    git(tmp_path, "init vendor")
    commit(tmp_path / "vendor", code="")
    git(home / "w", f"submodule add {tmp_path}/vendor")
    git(home, "commit -m vendor")
    node = on_node(home / "w", tmp_path / "node", leave_out=["data"])
    for place in (".", "vendor"):
        assert git(node / place, "describe --always --dirty") == git(home / "w" / place, "describe --always --dirty")
    assert git(node, "status --porcelain") == ""


def test_a_folder_of_ignored_files_arrives_empty_and_an_ignored_folder_not_at_all(home):
    for path in ("checkpoints/best/a.pt", "logs/a", "out/a"):
        (home / path).parent.mkdir(parents=True)
        (home / path).touch()
    commit(home, **{".gitignore": "*.pt\nlogs/*\nout/\n"})
    sent = [entry.path for entry in scan_code(home).entries if not entry.path.startswith(".git")]
    assert sent == ["checkpoints", "checkpoints/best", "logs", "train"]
