"""A project that a release's `gpuherd init` made on another machine."""

import sys

import pytest
import yaml

from gpuherd.provision.project import init


@pytest.fixture
def clone(project, release):
    """Its Pulumi.yaml names an environment that is not on this machine, and has a line of the user's own."""
    release.init(project)
    file = project.folder / "Pulumi.yaml"
    if sys.prefix not in file.read_text():
        pytest.skip("the tests run in no virtual environment")
    file.write_text(file.read_text().replace(sys.prefix, str(project.root / "elsewhere")) + "# Ann's thesis\n")
    return project


@pytest.mark.heavy
def test_init_mends_the_runtime_and_nothing_else(clone):
    file = clone.folder / "Pulumi.yaml"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    before = yaml.safe_load(file.read_bytes())
    assert "Mended" in init(clone.folder)[0]
    assert yaml.safe_load(file.read_bytes()) == before | {
        "runtime": {"name": "python", "options": {"toolchain": "pip"}}
    }
    assert file.read_bytes().endswith(b"# Ann's thesis\r\n") and b"\n" not in file.read_bytes().replace(b"\r\n", b"")
    assert "Mended" not in init(clone.folder)[0]


@pytest.mark.heavy
def test_after_doctor_it_comes_up_and_the_training_requirements_are_not_installed(clone):
    (clone.folder / "requirements.txt").write_text("no-index-has-this-package-of-ours @ file:///nowhere\n")
    clone.configure(backend="local")
    assert "Mended" in clone.fab("doctor").stdout
    clone.up()
    assert len(clone.inventory()["nodes"]) == 1 and not (clone.root / "elsewhere").exists()
