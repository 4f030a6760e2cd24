"""A clone of the user's repository does not give the hook away."""

import subprocess

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.stack_file import protect_notify
from gpuherd.provision.project import init
from gpuherd.provision.results.runs_folder import private_folder

ENCRYPTED = "encryptionsalt: v1:abc\nconfig:\n  thesis:notify:\n    secure: v1:def\n"


def added(folder):
    """What `git add -A` takes."""
    return subprocess.check_output("git add -A && git ls-files", shell=True, cwd=folder, text=True).split()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "")
    monkeypatch.setenv("PULUMI_BACKEND_URL", tmp_path.as_uri())
    monkeypatch.delenv("PULUMI_CONFIG_PASSPHRASE_FILE", raising=False)
    (folder := tmp_path / "repository/gpus[1]").mkdir(parents=True)
    subprocess.run(["git", "init", "-q"], cwd=folder.parent, check=True)
    (folder / "Pulumi.dev.yaml").write_text(ENCRYPTED)
    return folder


@pytest.mark.parametrize("has_rules", [False, True])
def test_a_new_project_keeps_its_stacks_and_results_out_of_git(repository, has_rules):
    if has_rules:
        (repository / ".gitignore").write_text("*.pt")
    init(repository)
    private_folder(repository / "runs", "20270101-120000-ab12")
    (repository / "runs/compare.html").touch()
    assert {"Pulumi.yaml", "Pulumi.dev.yaml", "runs/compare.html"} & {*added(repository)} == {"Pulumi.yaml"}


def test_in_an_older_project_the_file_is_left_out_once_it_has_a_hook(repository):
    (repository / "Pulumi.yaml").touch()
    protect_notify(repository, "dev")
    assert added(repository) == ["Pulumi.yaml"]


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o2775, 0o2770)])
def test_only_those_who_share_the_state_can_read_it(repository, tmp_path, before, after):
    (repository / "Pulumi.yaml").touch()
    (tmp_path / ".pulumi").mkdir()
    (tmp_path / ".pulumi").chmod(before)
    protect_notify(repository, "dev")
    assert (tmp_path / ".pulumi").stat().st_mode & 0o7777 == after
    assert not (repository / "Pulumi.dev.yaml").stat().st_mode & 0o007


def test_a_tracked_file_needs_a_passphrase(repository, monkeypatch):
    (repository / "Pulumi.yaml").touch()
    added(repository)
    with pytest.raises(HerdError, match=r"git rm --cached Pulumi\.dev\.yaml"):
        protect_notify(repository, "dev")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "chosen")
    protect_notify(repository, "dev")
    (repository / "Pulumi.dev.yaml").write_text("config:\n  thesis:notify: https://hooks.example/a\n")
    with pytest.raises(HerdError, match="anyone with a clone"):
        protect_notify(repository, "dev")
