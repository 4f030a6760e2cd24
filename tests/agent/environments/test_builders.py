"""Environments, built for real on local nodes. The packages are wheels made here, except in the heavy tests."""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from tests.rig import until


def wheel(folder, name, version, code=None, requires=""):
    (folder / "wheels").mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / "wheels" / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"print('{name}', {version})" if code is None else code)
        info = f"{name}-{version}.dist-info"
        needs = requires and f"Requires-Dist: {requires}\n"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


# A build back end with no dependencies. Like a compiled extension, `built.py` appears among the sources.
BACKEND = """
import os, time, zipfile
def build_editable(directory, *_, **__):
    if gate := os.environ.get("GATE"):
        open(gate + ".building", "w").write(str(os.getpid()))
        while not os.path.exists(gate):
            time.sleep(0.05)
    open("lib/built.py", "w").write("VALUE = 'compiled'")
    with zipfile.ZipFile(directory + "/mine-1-py3-none-any.whl", "w") as archive:
        archive.writestr("mine.pth", os.path.abspath("lib"))
        archive.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n")
        archive.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        archive.writestr("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""
PACKAGE = {
    "pyproject.toml": "[project]\nname='mine'\nversion='1'\n[build-system]\nrequires=[]\n"
    "build-backend='backend'\nbackend-path=['.']",
    "backend.py": BACKEND,
    "lib/mine.py": "import built; print('first', built.VALUE)",
}


def test_requirements_are_built_once_a_node_and_again_when_they_change(cluster):
    folder = cluster.workload("pip", "run: python -c 'import greet'", {"requirements.txt": "-f wheels\ngreet==1"})
    wheel(folder, "greet", 1)
    wheel(folder, "greet", 2)
    before = len(cluster.json("jobs"))
    assert cluster.fab("bootstrap", folder).stderr.count("Building the environment") == 2
    assert len(cluster.json("jobs")) == before
    (folder / "requirements.txt").write_bytes("# saved on Windows\r\n-f wheels\r\ngreet==1\r\n".encode("utf-16"))
    assert "Building" not in cluster.fab("deploy", folder).text
    assert cluster.log("node1") == "greet 1\n"
    (folder / "requirements.txt").write_text("-f wheels\ngreet==2")
    cluster.fab("deploy", folder)
    assert cluster.log("node1") == "greet 2\n"


def test_a_failed_build_fails_the_job_before_its_script_with_the_installers_words(cluster):
    folder = cluster.workload("unbuildable", "run: echo ran", {"requirements.txt": "--no-index\nabsent==1"})
    done = cluster.fab("deploy", folder, status=1)
    assert ("absent" in done.stderr, "could not be built" in done.stderr, done.stdout) == (True, True, "")


def test_an_editable_project_survives_an_interrupted_build_and_follows_edits(cluster, tmp_path):
    folder = cluster.workload("editable", "nodes: 1\nsecrets: [GATE]\nrun: cd / && python -c 'import mine'", PACKAGE)
    gate = {"GATE": str(tmp_path / "gate")}
    cluster.detach(folder, env=gate)
    builder = until(lambda: (tmp_path / "gate.building").exists() and (tmp_path / "gate.building").read_text())
    os.killpg(os.getpgid(int(builder)), signal.SIGKILL)
    cluster.fab("wait", status=137)
    (tmp_path / "gate").touch()
    assert cluster.fab("deploy", folder, env=gate).stdout == "first compiled\n"
    (folder / "lib/mine.py").write_text("import built; print('second', built.VALUE)")
    done = cluster.fab("deploy", folder, env=gate)
    assert (done.stdout, "Building" in done.stderr) == ("second compiled\n", False)
    assert not (cluster.last_run() / "node0/files").exists()


def test_two_builds_of_one_environment_at_once_make_it_once(cluster):
    folders = [cluster.workload(name, "nodes: 1\nrun: x", {"requirements.txt": "-f wheels\ntwin"}) for name in "ab"]
    wheel(folders[0], "twin", 1)
    shutil.copytree(folders[0] / "wheels", folders[1] / "wheels")
    clients = [cluster.spawn("fab", "bootstrap", folder) for folder in folders]
    assert "".join(client.communicate()[0] for client in clients).count("Building the environment") == 1
    assert [client.returncode for client in clients] == [0, 0]


def test_the_images_cuda_libraries_are_hidden_from_an_environment_but_not_from_the_host(lab, hosts):
    libraries = "/usr/local/cuda-13.2/lib64:/opt/amazon/efa/lib:/usr/lib"
    host = hosts.sshd("lab", variables={"LD_LIBRARY_PATH": libraries})
    project = lab(host.entry("lab"))
    folder = project.workload("w", "run: echo $LD_LIBRARY_PATH")
    assert project.fab("deploy", folder).stdout == f"{libraries}\n"
    (folder / "requirements.txt").write_text("")
    assert project.fab("deploy", folder).stdout == "/opt/amazon/efa/lib\n"
    assert [path.name for path in host.home.iterdir()] == [".gpuherd"]


@pytest.mark.heavy
def test_a_conda_environment_is_built_on_a_host_that_has_neither_micromamba_nor_uv(lab, hosts):
    (hosts.folder / "bin").mkdir()
    for name in ("bash", "env", "sh", "uname", "ldd"):
        (hosts.folder / "bin" / name).symlink_to(shutil.which(name))
    (hosts.folder / "bin/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (hosts.folder / "bin/python3").chmod(0o755)
    host = hosts.sshd("lab", variables={"PATH": hosts.folder / "bin"})
    project = lab(host.entry("lab"))
    conda = "channels: [conda-forge]\nvariables: {WORD: 1.10}\ndependencies: [python=3.10, pip: [-r more.txt, -e .]]"
    files = {"environment.yml": conda.encode("utf-16"), "more.txt": "six", **PACKAGE}
    script = "python -c 'import six, mine, sys; print(sys.version[:4])'; echo $WORD"
    done = project.fab("deploy", project.workload("w", f"run: {script}", files))
    assert ("Fetching uv" in done.stderr, "Fetching micromamba" in done.stderr) == (True, True)
    assert done.stdout == "first compiled\n3.10\n1.10\n"
    assert [path.name for path in host.home.iterdir()] == [".gpuherd"]


@pytest.mark.heavy
def test_a_project_with_a_lock_file_gets_the_locked_versions(cluster):
    project = "[project]\nname='x'\nversion='1'\nrequires-python='>=3.10'\ndependencies=['six{}']"
    folder = cluster.workload("locked", "run: python -c 'import six; print(six.__version__)'")
    for bound in ("==1.15.0", ""):
        (folder / "pyproject.toml").write_text(project.format(bound))
        cluster.run(Path(sys.prefix, "bin/uv"), "lock", cwd=folder)
    cluster.fab("deploy", folder)
    assert cluster.log() == "1.15.0\n"
