"""`gpuherd init`, and gpuherd as a newcomer installs it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from pydantic.alias_generators import to_camel

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.spec import ClusterSpec
from gpuherd.provision.project import CONFIG_KEYS, init
from gpuherd.provision.project_file import render
from tests.hosts import STUDENT, private_mounts
from tests.rig import REPO, UV_CACHE, mentioning

OWN_FILES = {
    "infra/__init__.py": "raise SystemExit('mine')",
    "workloads/notes.txt": "mine",
    "runs/events.out": "mine",
    "__main__.py": "raise SystemExit('mine')",
    ".gitignore": "*.pt\n",
}


def plant(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def test_every_config_key_is_described_in_the_project_file():
    assert CONFIG_KEYS.keys() == set(map(to_camel, ClusterSpec.model_fields))
    assert (REPO / "Pulumi.yaml").read_text() == render("gpuherd", CONFIG_KEYS)


def test_init_overwrites_nothing_and_says_what_to_add(tmp_path):
    files = {**OWN_FILES, "fabfile.py": "# mine"}
    plant(tmp_path, files)
    report = "\n".join(init(tmp_path))
    assert "fabfile.py. Add this line to it yourself: from gpuherd.provision.tasks import *" in report
    assert {path: (tmp_path / path).read_text() for path in files} == files
    assert "Wrote" not in "\n".join(init(tmp_path))
    plant(tmp_path, {"Pulumi.yaml": "name: website"})
    with pytest.raises(HerdError, match="another Pulumi project"):
        init(tmp_path)


def test_two_folders_of_one_name_do_not_share_their_stacks(tmp_path):
    for parent in "ab":
        init(tmp_path / parent / "thesis")
    assert len({(tmp_path / parent / "thesis/Pulumi.yaml").read_text().split()[1] for parent in "ab"}) == 2


def newcomer(home, script, python=sys.base_prefix + "/bin", before=()):
    """Run a script with an empty home folder, and no program of ours on PATH."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("PIP_", "SSL_")) or "proxy" in name.lower()
    }
    offline = {"DATA_MIRROR": "http://127.0.0.1:9", "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true"}
    env = {**kept, **offline, "HOME": str(home), "PATH": f"{python}:/usr/bin:/bin", "PULUMI_SKIP_UPDATE_CHECK": "true"}
    command = [*before, "bash", "-ec", script]
    done = subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert mentioning(f"{home}/") == {}
    return done.stdout


def checkout(folder):
    """A repository with the working tree's files, so that what is tested is what is being edited."""
    listing = subprocess.run(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=REPO, capture_output=True, text=True
    )
    for path in filter(lambda path: (REPO / path).is_file() or (REPO / path).is_symlink(), listing.stdout.split("\0")):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / path, folder / path, follow_symlinks=False)
    script = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm copy"
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_the_tutorial_works_for_an_ordinary_user_with_an_empty_home(hosts):
    home, options = hosts.folder / "home", {}
    clone = checkout(home / "gpuherd")
    if os.getuid() == 0:
        if subprocess.run(["/usr/bin/python3", "-c", "import tomllib"]).returncode:
            pytest.skip("needs a system Python 3.11 that every user can run")
        subprocess.run(["chown", "-R", f"{STUDENT}:{STUDENT}", home], check=True)
        become = ["setpriv", f"--reuid={STUDENT}", f"--regid={STUDENT}", "--clear-groups"]
        options = {
            "python": "/usr/bin",
            "before": [*private_mounts(hosts.add_student(home)), *become],
        }
    # A second thread would only spin while other tests hold the cores.
    script = "MINUTES=0.1 gpuherd/scripts/quickstart --set SIZE=debug --set BEAM=1 --env OMP_NUM_THREADS=1"
    shown = newcomer(home, script, **options)
    commands = re.findall(r"^\$ (.*)", (REPO / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert [command for command in commands if f"$ {command}" not in shown] == []
    for words in "The $2 budget buys", "Test sacreBLEU", "report.html", "Nothing billable is left":
        assert words in shown
    assert len((clone / "runs/latest/node0/log.txt").read_text().splitlines()) == 1, "one sentence was translated"
    assert len(list(clone.glob("runs/20*/node0/outputs/hypotheses.txt"))) == 1


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_from_a_wheel_the_three_commands_train_in_the_users_own_repository(tmp_path):
    source, home = checkout(tmp_path / "source"), tmp_path / "home"
    plant(home / "mine", OWN_FILES)
    lines = [f"{number} cats sit on mat {number % 7}\n" for number in range(200)]
    plant(
        home / "corpus",
        {f"{part}.{side}": "".join(lines) for part in ("train", "val", "test") for side in ("en", "de")},
    )
    script = f"""
        export UV_CACHE_DIR='{UV_CACHE}'
        '{sys.executable}' -m pip wheel -q --no-deps git+{source.as_uri()}
        python3 -m venv --without-pip venv; . venv/bin/activate
        '{sys.prefix}/bin/uv' pip install -q gpuherd-*.whl
        python -c 'import torch' 2>/dev/null && exit 9
        cd mine; gpuherd init .
        pulumi stack init trial; pulumi config set backend local
        trap 'pulumi destroy --yes --skip-preview' EXIT
        pulumi up --yes --skip-preview
        fab deploy train-nmt --input DATA=../corpus --set STEPS=3; fab report
    """
    assert "Test sacreBLEU" in newcomer(home, script)
    assert len(list(home.glob("mine/runs/20*/report.html"))) == 1
    assert {path: (home / "mine" / path).read_text() for path in OWN_FILES} == OWN_FILES


def test_a_new_project_names_nothing_of_this_machine_and_no_lock_file_chooses_its_environment(tmp_path):
    plant(tmp_path, {"uv.lock": ""})
    assert "by hand" not in "\n".join(init(tmp_path))
    project = yaml.safe_load((tmp_path / "Pulumi.yaml").read_text())
    assert (project["runtime"]["options"], project["options"]) == ({"toolchain": "pip"}, {"refresh": "always"})
    assert not [path for path in tmp_path.iterdir() if path.is_file() and sys.prefix in path.read_text()]


def test_a_runtime_of_the_user_s_own_is_left_alone_and_what_it_lacks_is_said(tmp_path):
    own = "runtime: {name: python, options: {virtualenv: gone, typechecker: mypy}}\nconfig: {instanceType: x}\n"
    plant(tmp_path, {"Pulumi.yaml": own})
    report = "\n".join(init(tmp_path))
    assert (tmp_path / "Pulumi.yaml").read_text() == own
    assert all(words in report for words in ("`toolchain: pip`", "Remove `virtualenv`", "{refresh: always}"))


@pytest.mark.heavy
def test_fab_needs_no_active_environment_and_doctor_says_that_pulumi_does(project):
    project.configure(backend="local")
    tools = project.root / "tools"
    tools.mkdir()
    for name in ("pulumi", "ssh"):
        (tools / name).symlink_to(shutil.which(name, path=project.env["PATH"]))
    fab, env = f"{sys.prefix}/bin/fab", {"PATH": f"{tools}:/usr/bin:/bin", "PULUMI_PYTHON_CMD": "false"}
    assert f"Activate the environment in {sys.prefix}" in project.run(fab, "doctor", env=env).stdout
    project.run(fab, "up", "--yes", env=env)
    project.run(fab, "deploy", project.workload("w", "run: echo hello"), env=env)
    assert (project.folder / "runs/latest/node0/log.txt").read_text() == "hello\n"
