"""Which of a folder's files are secrets, and which stay home whatever the machine lacks."""

import subprocess

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.workload import secret_files
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from gpuherd.provision.workload.provenance import code_digest
from gpuherd.provision.workload.scan import scan_code, scan_input
from tests.agent.protocol.test_credentials import HF, KEY
from tests.provision.workload.test_scan import git, sent, write


def secrets_in(tree):
    return [entry.path for entry in tree.entries if entry.is_secret]


def test_a_file_is_a_secret_unless_it_is_committed_as_it_is(tmp_path):
    folder = write(tmp_path / "w", {"tests/fixture.pem": KEY, "as-is.env": "A=1", "filled-in.env": "A="})
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "a")
    write(folder, {"filled-in.env": "A=made-up", ".env": "A=staged", "keys/deploy": KEY + "\n"})
    git(folder, "add", ".env")
    tree = scan_code(folder)
    assert secrets_in(tree) == [".env", "filled-in.env", "keys/deploy"]
    assert not tree.entries.keepable() & {entry.content for entry in tree.entries if entry.is_secret}
    shown = subprocess.run(["git", "show", ":.env"], cwd=tree.repositories[".git/"], capture_output=True)
    assert shown.returncode and b"staged" not in shown.stdout
    assert secrets_in(scan_input(folder / "keys")) == ["deploy"]


def test_a_later_run_takes_the_secret_as_it_is_now_or_is_refused(tmp_path):
    before = scan_code(write(tmp_path / "w", {".env": "A=old", "train.py": ""}))
    write(tmp_path / "own", {".env": "A=changed"})
    after = secret_files.renewed(before, [tmp_path / "nowhere", tmp_path / "own"], "")
    assert after.source(".env") == str(tmp_path / "own/.env")
    assert [entry.size for entry in after.entries if entry.is_secret] == [len("A=changed")]
    assert code_digest(after.entries) == code_digest(before.entries)
    with pytest.raises(HerdError, match=r"had \.env, which holds secrets"):
        secret_files.renewed(before, [tmp_path / "nowhere"], "")


@pytest.mark.parametrize(
    ("value", "is_sent"), [(HF, False), ("https://a.example/b?X-Amz-Signature=0123456789", False), ("''", True)]
)
def test_a_workload_file_with_a_credential_in_it_stays_home(tmp_path, value, is_sent):
    folder = write(tmp_path / "w", {"workload.yaml": f"run: 'true'\nvars:\n  SOURCE: {value}\n"})
    assert any(entry.path == "workload.yaml" for entry in pack(load(str(folder))).code.entries) == is_sent


@pytest.mark.parametrize("broken_git", [None, "#!/bin/sh\nexit 1\n"])
def test_ignore_rules_count_where_git_is_missing_or_does_not_answer(tmp_path, monkeypatch, broken_git):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    write(tmp_path, {".gitconfig": "[core]\n\texcludesFile = ~/mine\n", "mine": "*.bak\n"})
    git(write(tmp_path / "repo", {".gitignore": b"\xef\xbb\xbf*.csv\r\n/w/notes/\r\n"}), "init")
    write(tmp_path / "repo", {".git/info/exclude": "draft*\n"})
    names = ["a.csv", "a.py", "a.bak", "draft.txt", "notes/a.py", "sub/b.csv", "sub/keep.csv", "sub/notes/a.py"]
    folder = write(tmp_path / "repo/w", {**dict.fromkeys(names, ""), "sub/.gitignore": "!keep.csv"})
    with_git = sent(folder)
    assert with_git == ["a.py", "sub/.gitignore", "sub/keep.csv", "sub/notes/a.py"]
    if broken_git:
        (write(tmp_path / "bin", {"git": broken_git}) / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert sent(folder) == with_git
