"""Projects in the shapes of well-known ones train on two nodes, by their README's command, with the real libraries."""

import os
import re
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.heavy
slow = pytest.mark.skipif(not os.environ.get("ALL_REPOSITORIES"), reason="minutes long; set ALL_REPOSITORIES=1")


def train(cluster, folder):
    """Returns a weight. Ranks that trained together end with the same."""
    (command,) = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    done = cluster.fab("deploy", folder, "--command", command)
    first, second = (re.search("RESULT (.*)", cluster.log(node))[1].split() for node in ("node0", "node1"))
    assert (first[0], second[0], first[3]) == ("2", "2", second[3])
    assert float(first[2]) < float(first[1]) / 2
    assert "never talked" not in done.stderr
    return float(first[3])


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        pytest.param("char_gpt", "out/ckpt.pt", marks=slow),
        ("trainer", "out/model.safetensors"),
        pytest.param("lightning_hydra", "outputs/**/*.ckpt", marks=slow),
    ],
)
def test_it_trains_as_one_job_and_its_model_comes_home(cluster, tmp_path, name, saved):
    folder = shutil.copytree(HERE / name, tmp_path / name)
    shutil.copy(HERE / "requirements.txt", folder)
    train(cluster, folder)
    assert list((cluster.last_run() / "node0/files").glob(saved))


@slow
def test_an_extension_is_compiled_against_torch_and_again_after_an_edit(cluster, tmp_path):
    folder = shutil.copytree(HERE / "extension", tmp_path / "extension")
    assert train(cluster, folder) == pytest.approx(3, abs=0.01)
    source = folder / "csrc/target.cpp"
    source.write_text(source.read_text().replace("3.0", "5.0"))
    assert train(cluster, folder) == pytest.approx(5, abs=0.01)
