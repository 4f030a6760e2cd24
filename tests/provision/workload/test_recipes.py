"""Environment files as people write them, and what makes a node build anew."""

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from tests.rig import SHARED

REQUIREMENTS = "# tools\nnumpy==2.3.1  # why\n\n-r more/extra.txt\n-c limits.txt\nrich \\\n  >=13\n"
CONDA = """name: mine
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.10
  - pip:
      - -r extra.txt
      - -e .
variables: {SEED: 1.10}
prefix: /Users/someone/miniforge3/envs/mine
"""


@pytest.fixture
def recipe(tmp_path):
    def recipe(files):
        for path, content in {"workload.yaml": "run: x", **files}.items():
            (tmp_path / "w" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "w" / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        return pack(load(str(tmp_path / "w"))).environment

    return recipe


def test_requirements_are_flattened_and_read_the_same_from_powershell(recipe):
    clean = recipe({"requirements.txt": REQUIREMENTS, "more/extra.txt": "tqdm", "limits.txt": "tqdm<5\n"})
    assert (clean["lines"], clean["constraints"]) == (["numpy==2.3.1", "tqdm", "rich >=13"], ["tqdm<5"])
    assert recipe({"requirements.txt": REQUIREMENTS.replace("\n", "\r\n").encode("utf-16")}) == clean
    assert recipe({"more/extra.txt": "tqdm==4"}) != clean


def test_a_conda_file_keeps_its_relative_paths_and_ignores_its_name_and_prefix(recipe):
    clean = recipe({"environment.yml": CONDA, "extra.txt": "tqdm", "setup.py": "", "model.py": ""})
    assert (clean["channels"], clean["packages"]) == (["conda-forge"], ["python=3.10"])
    assert (clean["lines"], clean["variables"]) == (["tqdm", "-e ."], {"SEED": "1.10"})
    assert recipe({"environment.yml": CONDA.replace("mine", "yours").replace("\n", "\r\n").encode("utf-16")}) == clean
    assert recipe({"model.py": "edited"}) == clean
    assert recipe({"setup.py": "edited"}) != clean


def test_only_what_can_change_a_packages_dependencies_makes_a_new_environment(recipe):
    before = recipe({"requirements.txt": "./lib[fast]", "lib/a.py": "", "lib/setup.py": "", "train.py": ""})
    assert recipe({"train.py": "edited", "lib/a.py": "edited"}) == before
    assert recipe({"lib/setup.py": "edited"}) != before


def test_an_image_is_rebuilt_for_its_dockerfile_and_what_that_copies(recipe):
    files = {"workload.yaml": "run: x\nenvironment: {dockerfile: Dockerfile}"}
    before = recipe({**files, "Dockerfile": "FROM x\nCOPY --chown=1 ./req*.txt /\n", "req.txt": "", "train.py": ""})
    assert recipe({**files, "train.py": "edited"}) == before
    assert recipe({**files, "req.txt": "edited"}) != before


def test_so_is_one_of_apptainer_for_its_definition_base_and_files_but_not_its_line_endings(recipe):
    text = 'Bootstrap: localimage\nFrom: base.sif\n%files\n  # train.py\n  "a b" /a\n  lib/* /lib\n%post\n  train.py\n'
    files = {"workload.yaml": "run: x\nenvironment: {apptainer: ./my.def}", "my.def": text}
    before = recipe({**files, "base.sif": "", "a b": "", "lib/c": "", "train.py": ""})
    assert recipe({**files, "my.def": "\ufeff" + text.replace("\n", "\r\n"), "train.py": "edited"}) == before
    edited = [recipe({**files, name: "edited"})["local"] for name in ("base.sif", "a b", "lib/c")]
    assert len({before["local"], *edited}) == 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("oras://host/a:1", {"image": "oras://host/a:1"}),
        ("node:/data/a.sif", {"path": "/data/a.sif"}),
        ("~/a.sif", {"path": "~/a.sif"}),
        ("images/a", {"path": "images/a"}),
    ],
)
def test_an_apptainer_image_is_an_address_a_path_on_the_node_or_a_file(recipe, name, expected):
    files = {"workload.yaml": f"run: x\nenvironment: {{apptainer: '{name}'}}", "images/a": bytes(32) + b"SIF_MAGIC\xff"}
    assert expected.items() <= recipe(files).items()


def test_a_pyproject_with_only_tool_settings_is_no_environment(recipe):
    assert recipe({"pyproject.toml": "[tool.ruff]"})["kind"] == "host"
    assert recipe({"pyproject.toml": "\ufeff[project]\nname = 'x'"})["kind"] == "project"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"requirements.txt": "a\nnumpy=2.3"}, "line 2: pip cannot read 'numpy=2.3'"),
        ({"requirements.txt": "numpy=2.3=py311_0"}, "conda env export"),
        ({"requirements.txt": "a @ file:///croot/a_1/work"}, "pip list --format=freeze"),
        ({"requirements.txt": "a (>=1, <2) --hash=sha256:0\nsix===nope=="}, "line 2: pip cannot read"),
        ({"requirements.txt": "-r gone.txt"}, "line 1: there is no gone.txt"),
        ({"requirements.txt": "-r requirements.txt"}, "includes itself"),
        ({"requirements.txt": "-e .."}, "not in the workload's folder"),
        ({"requirements.txt": "./lib", "lib/a": "", ".gitignore": "lib"}, "which git ignores"),
        ({"environment.yml": "dependencies:\n- a\n- libcxx=14.0.6=h848a8c0_0"}, "line 3: .*macOS.*\n.*--from-history"),
        ({"environment.yml": "dependecies: [a]"}, "Did you mean dependencies"),
        ({"environment.yml": "dependencies:\n- python: 3.10"}, "line 2: expected a package"),
        ({"pyproject.toml": "[project\n"}, "line 1"),
        ({"workload.yaml": "run: x\nenvironment: requirement.txt", "requirements.txt": ""}, "mean requirements.txt"),
        ({"workload.yaml": "run: x\nenvironment: {rapids: 26.1}"}, "no release 26.1"),
        ({"workload.yaml": "run: x\nenvironment: {docker: --privileged}"}, "not the name of a Docker image"),
        ({"workload.yaml": "run: x\nenvironment: {apptainer: 's3://a/b.sif'}"}, "cannot fetch s3"),
        ({"workload.yaml": "run: x\nenvironment: {apptainer: a.sif}", "a.sif": "version lfs"}, "git lfs pull"),
        ({"workload.yaml": "run: x\nenvironment: {apptainer: a.df}", "a.def": ""}, "Did you mean a.def"),
        ({"workload.yaml": "run: x\nenvironment: {apptainer: a.sif}", "a.sif": "", ".gitignore": "*.sif"}, "not reach"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(recipe, files, expected):
    with pytest.raises(HerdError, match=expected):
        recipe(files)


@pytest.mark.skipif(not (SHARED / "samples").exists(), reason="the shared samples are not here")
def test_real_conda_files_parse(recipe):
    found = {path.name: recipe({"environment.yml": path.read_bytes()}) for path in (SHARED / "samples").glob("conda-*")}
    diffusion = found.pop("conda-latent-diffusion.yaml")
    assert (diffusion["packages"][0], diffusion["lines"][-1]) == ("python=3.8.5", "-e .")
    assert found
    assert all("conda-forge" in each["channels"] and len(each["packages"]) > 20 for each in found.values())
