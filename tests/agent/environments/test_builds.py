"""A job gets what its files say: no older build of its own packages, and nothing that another job installed."""

import hashlib
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuherd.agent.environments import activation, branches, builders, copies, install
from gpuherd.agent.environments.installers import Installers
from gpuherd.agent.files import sharing
from gpuherd.agent.files.blobs import Blobs
from gpuherd.agent.files.checkout import Checkout
from gpuherd.agent.files.choices import Choices
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.system import scratch
from gpuherd.agent.system.gpus import Gpu
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from tests.agent.environments.test_builders import wheel
from tests.provision.workload.test_repository import commit, git
from tests.provision.workload.test_scan import write
from tests.rig import UV_CACHE

# A build back end with no dependencies, which "compiles" word.c into a module.
BACKEND = """
import zipfile
{imports}
def build_wheel(directory, *_, **__):
    with zipfile.ZipFile(directory + "/{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr("{name}.py", "print(%r)" % open("word.c").read())
        archive.writestr("{name}-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n")
        archive.writestr("{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        archive.writestr("{name}-1.dist-info/RECORD", "")
    return "{name}-1-py3-none-any.whl"
build_editable = build_wheel
"""


def package(name, imports="", declared=True):
    project = f"[project]\nname='{name}'\nversion='1'\n" * declared
    system = "[build-system]\nrequires=[]\nbuild-backend='backend'\nbackend-path=['.']"
    files = {"pyproject.toml": project + system, "backend.py": BACKEND.format(name=name, imports=imports)}
    return {f"{name}/{path}": text for path, text in {**files, "word.c": "old"}.items()}


@pytest.fixture
def job(tmp_path, monkeypatch, capsys):
    """Writes files into a workload, and runs a script in it as a node would, with no cluster in between."""
    monkeypatch.setenv("UV_CACHE_DIR", UV_CACHE)

    def job(files, script="true", name="w", cards=()):
        packed = pack(load(str(write(tmp_path / name, files)), command=script))
        root, entries = tmp_path / "the node", list(packed.code.entries)
        for entry in filter(lambda entry: entry.is_file, entries):
            with open(packed.code.source(entry.path), "rb") as file:
                Blobs(root).add(file.read())
        job.checkout = checkout = Checkout(root, packed.checkout)
        plan = activation.provide(packed.environment, checkout, entries, list(cards), packed.options["venvs"])
        job.said = capsys.readouterr().out
        command, variables = [*plan["wrapper"], "bash", "-ec", script], activation.variables_of(plan)
        done = subprocess.run(command, cwd=plan["folder"], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return job


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "./lib"},
        {"requirements.txt": "-e lib"},
        {"pyproject.toml": "[project]\nname='a'\nversion='1'\ndependencies=['lib']\n[tool.uv.sources]\nlib.path='lib'"},
    ],
    ids=["copied", "editable", "uv-source"],
)
@pytest.mark.heavy
def test_an_edited_package_is_built_again_and_nothing_else_is(job, files):
    script = "cd /; python -c 'import lib'"
    assert job({**files, **package("lib")}, script) == ["old"]
    assert (job({"train.py": "edited"}, script), job.said) == (["old"], "")
    assert job({"lib/word.c": "new"}, script) == ["new"]
    assert job.said.startswith("Rebuilding lib")
    # In a new environment too, where uv would take the build from its cache.
    assert job({".python-version": "3.11", "lib/word.c": "newer"}, script) == ["newer"]
    assert job.said.startswith("Building")


def test_a_wheel_that_is_replaced_under_its_name_is_installed_again(job, tmp_path):
    for word in ("old", "new"):
        wheel(tmp_path / "w", "greet", 1, f"print('{word}')")
        assert job({"requirements.txt": "-f wheels\ngreet"}, "python -c 'import greet'") == [word]


def test_what_a_job_installs_reaches_neither_a_job_beside_it_nor_the_next(job, tmp_path):
    files, show = {"requirements.txt": "-f wheels\ngreet==1"}, "python -c 'import greet'"
    for name in "ab":
        wheel(tmp_path / name, "greet", 1)
        wheel(tmp_path / name, "greet", 2)
    job(files, f'uv pip install -q -f wheels greet==2; ln -s "$VIRTUAL_ENV" {tmp_path}/changed', "a")
    assert (job(files, show, "b"), job.said) == (["greet", "1"], "")
    assert subprocess.check_output([tmp_path / "changed/bin/python", "-c", "import greet"]) == b"greet 2\n"
    assert (job(files, show, "a"), job.said) == (["greet", "1"], "")


def test_every_way_into_an_environment_leads_to_the_one_that_was_built(job):
    where = "python -c 'import sys, pkg_resources; print(sys.prefix)'"
    ways = ["uv run", "poetry run", "conda run -n x", "source .venv/bin/activate;", "source activate x;"]
    ways += ['eval "$(conda shell.bash hook)"; . "$(conda info --base)/etc/profile.d/conda.sh"; conda activate x;']
    script = "\n".join([*(f"{way} {where}" for way in ways), "echo $VIRTUAL_ENV"])
    found = job({"pyproject.toml": "[project]\nname='a'\nversion='1'", ".venv/pyvenv.cfg": ""}, script)
    assert found == found[-2:] * 7


@pytest.mark.heavy
def test_setup_runs_once_keeps_what_it_makes_and_runs_again_when_a_file_of_its_changes(job):
    files = {"workload.yaml": "setup: bash make.sh", "make.sh": "cp word.c made; uv pip install -q ./lib"}
    files |= {"requirements.txt": "", "word.c": "one ", **package("lib")}
    script = "cat made; cd /; python -c 'import lib'"
    assert job(files, script) == ["one", "old"]
    assert (job({"train.py": "edited"}, script), job.said) == (["one", "old"], "")
    assert job({"word.c": "two ", "lib/word.c": "new"}, script) == ["two", "new"]
    with pytest.raises(HerdError, match="`setup` script failed"):
        job({"make.sh": "false"})


@pytest.mark.heavy
@pytest.mark.parametrize("named", [True, False])
def test_a_package_that_imports_another_as_it_builds_is_built_after_it(job, tmp_path, named):
    wheel(tmp_path / "w", "framework", 1, "")
    files = package("kernels", "import framework", named) | package("plain", declared=named)
    files["requirements.txt"] = "-f wheels\n./kernels\nframework\n./plain"
    assert job(files, "cd /; python -c 'import kernels, plain'") == ["old", "old"]


@pytest.mark.heavy
def test_an_editable_git_address_is_checked_out_at_its_revision(job, tmp_path):
    origin = write(tmp_path, package("tame")) / "tame"
    git(origin, "init -b main")
    commit(origin, **{"word.c": "tagged"})
    git(origin, "tag v1")
    commit(origin, **{"word.c": "later"})
    script = "python -c 'import tame'; uv pip list -q --editable --format=freeze"
    assert job({"requirements.txt": f"-e git+{origin.as_uri()}@v1#egg=tame"}, script) == ["tagged", "tame==1"]


def test_a_branch_is_held_to_its_present_commit_and_one_deploy_keeps_its_own(tmp_path, capsys):
    (origin := tmp_path / "origin").mkdir()
    git(origin, "init -b main")
    address = f"git+{origin.as_uri()}"

    def push(word):
        commit(origin, word=word)
        return (origin / ".git/refs/heads/main").read_text().strip()

    def pinned(deploy):
        lines = [f"a @ {address}@main#subdirectory=a", f"-e {address}", f"c @ {address}@v1"]
        return branches.pin({"kind": "pip", "lines": lines}, Choices(tmp_path / "node", deploy))["lines"]

    def held_to(head):
        return [f"a @ {address}@{head}#subdirectory=a", f"-e {address}@{head}", f"c @ {address}@v1"]

    first = push("buggy")
    git(origin, "tag v1")
    assert pinned("1") == held_to(first)
    second = push("mended")
    assert (pinned("2"), pinned("1")) == (held_to(second), held_to(first))
    origin.rename(tmp_path / "away")
    assert pinned("3") == held_to(second) and f"so the job gets commit {second}" in capsys.readouterr().out


@pytest.mark.heavy
def test_a_pylocks_hashes_are_checked(job, indexes, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", indexes[0])
    monkeypatch.setattr(builders, "_seed", lambda *_: None)
    file = "word/wheels/word-1-py3-none-any.whl"

    def locked(digest):
        return {
            "pylock.toml": "lock-version='1.0'\ncreated-by='test'\n[[packages]]\nname='word'\nversion='1'\n"
            f"wheels=[{{url='{indexes[0]}/{file}', hashes={{sha256='{digest}'}}}}]"
        }

    right = hashlib.sha256((tmp_path / "public" / file).read_bytes()).hexdigest()
    assert job(locked(right), "python -c 'import word'") == ["public"]
    with pytest.raises(HerdError, match="could not be built"):
        job(locked("0" * 64))


def test_a_cpu_node_takes_the_cpu_wheel_on_offer_over_a_newer_default_build(job, tmp_path, monkeypatch):
    wheel(tmp_path, "torch", "1.0+cpu", "print('cpu')")
    wheel(tmp_path, "torch", "2.0", "print('cuda')")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    assert job({"requirements.txt": "--no-index\ntorch"}, "python -c 'import torch'") == ["cpu"]


def test_a_cuda_13_build_is_not_downloaded_for_a_driver_that_cannot_run_it(job, tmp_path):
    wheel(tmp_path / "w", "torch", "2.13.0", requires="nvidia-cudnn-cu13")
    wheel(tmp_path / "w", "nvidia_cudnn_cu13", 9)
    with pytest.raises(HerdError, match=r"cu128 build.*\n.*Allow torch 2\.11"):
        job({"requirements.txt": "--no-index\n-f wheels\ntorch"}, cards=[Gpu(0, "GPU-0", "B200", "570.1", 1, 10.0)])


def test_a_pin_to_one_build_picks_its_index_and_an_open_python_range_gets_a_top():
    assert install.pinned_build(["numpy", "torch==2.1.0+cu121"]) == "cu121"
    assert [builders.python_requests(asked) for asked in ("", "3.15")] == [[">=3.10,<3.14", ">=3.10"], ["3.15"]]


@pytest.mark.heavy
def test_a_lock_is_followed_with_its_extras_and_an_edit_beside_it_is_not_lost(job, tmp_path):
    project = "[project]\nname='x'\nversion='1'\nrequires-python='>=3.10'\ndependencies=[{}]\n"
    project += "optional-dependencies.gpu=['six{}']"
    for bound in ("==1.15.0", ""):
        write(tmp_path / "w", {"pyproject.toml": project.format("", bound)})
        subprocess.run(["uv", "lock", "--quiet"], cwd=tmp_path / "w", check=True)
    script = "python -c 'import six; print(six.__version__)'"
    assert job({"workload.yaml": "environment: {extras: [gpu]}", "src/x/__init__.py": ""}, script) == ["1.15.0"]
    assert job({"pyproject.toml": project.format("'idna'", "")}, f"python -c 'import idna, x'; {script}") == ["1.15.0"]


def test_a_locks_default_index_is_the_busiest_that_its_project_does_not_name():
    used = 3 * ["https://gpu.example/whl/"] + ["https://lab.example/simple"] + 2 * ["https://public.example/simple"]
    lock = "".join(f'source = {{ registry = "{index}" }}\n' for index in used)
    assert builders.index_options(lock, "[[tool.uv.index]]\nurl = 'https://gpu.example/whl'") == [
        "--extra-index-url https://gpu.example/whl/",
        "--extra-index-url https://lab.example/simple",
        "--index-url https://public.example/simple",
    ]


@pytest.fixture
def indexes(tmp_path):
    """Addresses of three indexes, whose packages print where they came from. Only `lab` has `secret`."""
    for index, names in {"public": ["word"], "mirror": ["word"], "lab": ["secret"]}.items():
        for name in names:
            wheel(tmp_path / index / name, name, 1, f"print('{index}')")
            file = f"{name}-1-py3-none-any.whl"
            (tmp_path / index / name / "index.html").write_text(f'<a href="wheels/{file}">{file}</a>')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield [f"http://127.0.0.1:{server.server_port}/{index}" for index in ("public", "mirror", "lab")]
        server.shutdown()


@pytest.mark.parametrize("large", [False, True])
def test_an_edit_in_site_packages_reaches_no_later_job(job, indexes, tmp_path, monkeypatch, large):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_INDEX_URL", indexes[0])
    monkeypatch.setattr(builders, "_seed", lambda *_: None)
    monkeypatch.setattr(sharing, "COPIED_FILES", 0 if large else 10_000)
    monkeypatch.setattr(sharing, "clone", lambda *_: False)
    show = "python -c 'import word'"
    assert job({"requirements.txt": "word"}, show, "beside") == ["public"]
    beside = job.checkout
    assert copies.spoiled(beside) is None
    patch = 'cd "$VIRTUAL_ENV"/lib/*/site-packages; chmod u+w word.py; echo "print(0)" >word.py'
    assert job({"requirements.txt": "word"}, f"{patch}; {show}", "patching") == ["0"]
    assert job({"requirements.txt": "word==1"}, show, "with-another-recipe") == ["public"]
    assert job({}, show, "patching") == ["public"]
    assert (bool(copies.spoiled(beside)), copies.spoiled(job.checkout)) == (large, None)


@pytest.mark.heavy
@pytest.mark.parametrize("tool", ["pipenv", "uv"])
def test_a_nodes_mirror_replaces_a_projects_default_index_and_no_other(job, indexes, tmp_path, monkeypatch, tool):
    public, mirror, lab = indexes
    if tool == "pipenv":
        sources = f"[[source]]\nname='lab'\nurl='{lab}'\n[[source]]\nname='pypi'\nurl='{public}'\n"
        write(tmp_path / "w", {"Pipfile": sources + "[packages]\nword='*'\nsecret='*'"})
    else:
        project = "[project]\nname='x'\nversion='1'\nrequires-python='>=3.10'\ndependencies=['word', 'secret']\n"
        write(tmp_path / "w", {"pyproject.toml": f"{project}[[tool.uv.index]]\nurl='{lab}'"})
        subprocess.run(["uv", "lock", "--quiet", "--default-index", public], cwd=tmp_path / "w", check=True)
        # As on the machine that made it. This one has another default index, and would have the node lock again.
        monkeypatch.setattr("gpuherd.provision.workload.projects._lock_is_current", lambda *_: True)
    monkeypatch.setenv("PIP_INDEX_URL", mirror)
    assert job({}, "python -c 'import word, secret'") == ["mirror", "lab"]


@pytest.mark.heavy
def test_a_version_from_git_tags_follows_the_tags(job, tmp_path):
    project = "[project]\nname='x'\ndynamic=['version']\n[build-system]\nrequires=['setuptools', 'setuptools-scm']\n"
    folder = write(tmp_path / "w", {"pyproject.toml": project + "[tool.setuptools_scm]"})
    git(folder, "init -b main")
    for version in ("1.2", "1.3"):
        commit(folder, **{"x.py": f"# {version}"})
        git(folder, f"tag v{version}")
        assert job({}, "uv pip list -q --editable --format=freeze") == [f"x=={version}"]


@pytest.mark.heavy
def test_on_a_spot_node_an_environment_is_built_on_the_nvme_disk_and_again_once_that_is_erased(
    job, tmp_path, monkeypatch
):
    root, mount = tmp_path / "the node", tmp_path / "nvme"
    mount.mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == mount)
    scratch.offer(root, mount, for_environments=True)
    files = {**package("mine"), "requirements.txt": "./mine"}

    def place():
        return job(files, "python -c 'import mine, sys; print(sys.prefix)' | tail -1 | grep -o '[^/]*/envs/'")

    for _ in range(2):
        assert place() == ["gpuherd/envs/"] and "Building the environment" in job.said
        assert Installers(root).variables["XDG_CACHE_HOME"] == f"{mount}/gpuherd/downloads"
        shutil.rmtree(mount / "gpuherd")
    scratch.offer(root, mount, for_environments=False)
    assert place() == ["the", "node/envs/"]
    scratch.offer(root, mount, for_environments=True)
    assert place() == ["the", "node/envs/"] and "Building" not in job.said
