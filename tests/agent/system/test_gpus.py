"""Choosing cards and builds. nvidia-smi is a stand-in that prints what real ones print."""

import os

import pytest

from gpuherd.agent import facts
from gpuherd.agent.environments import cuda, rapids
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.system import gpus

FOUR = "".join(f"{number}, GPU-{number}, 595.58.03, 15360, 7.5, Tesla T4\n" for number in range(4))
BUSY = f"GPU-0, {os.getpid()}, 900, /usr/bin/python3\nGPU-1, 1, [N/A], /usr/lib/xorg/Xorg\n"


def stand_in(folder, cards=FOUR, processes=BUSY, status=0):
    (folder / "nvidia-smi").write_text(
        f'#!/bin/sh\ncase "$1" in --query-gpu*) printf "{cards}";; --query-compute*) printf "{processes}";; esac\n'
        f"exit {status}\n"
    )
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("asked", "share", "numbers", "warned"),
    [
        ("all", (0, 1), [1, 2, 3], False),
        (2, (0, 1), [1, 2], False),
        ([3, 1], (0, 1), [3, 1], False),
        ("all", (1, 2), [2, 3], False),
        ("all", (0, 5), [], True),
        (0, (0, 1), [], False),
    ],
)
def test_a_job_gets_the_cards_that_it_asks_for_and_free_ones_first(
    tmp_path, monkeypatch, capsys, asked, share, numbers, warned
):
    monkeypatch.setenv("PATH", stand_in(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [card.number for card in gpus.choose(asked, *share)] == numbers
    assert ("Warning" in capsys.readouterr().out) == warned


def test_too_few_cards_a_broken_driver_and_no_card_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in(tmp_path))
    with pytest.raises(HerdError, match=r"gpus: \[4\].*3 \(Tesla T4\)"):
        gpus.choose([4], 0, 1)
    stand_in(tmp_path, "Failed to initialize NVML: Driver/library version mismatch", status=18)
    with pytest.raises(HerdError, match=r"driver is broken: .*mismatch"):
        gpus.choose("all", 0, 1)
    stand_in(tmp_path, "No devices were found", status=6)
    assert gpus.choose("all", 0, 1) == []
    stand_in(tmp_path, "0, GPU-0, 580.1, [N/A], 12.1, NVIDIA GB10")
    assert gpus.installed()[0].memory_mib is None


def test_a_dead_card_is_left_out_and_the_others_are_named_by_uuid(tmp_path, monkeypatch, capsys):
    """As drivers do that list nothing when one card is off the bus."""
    monkeypatch.setenv("PATH", stand_in(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncase $3 in --id=[02]) echo "${3#*=}, GPU-${3#*=}, 595.58, 15360, 7.5, T4" ;; --id=3) exit 6 ;;\n'
        "*) echo Unable to determine the device handle for GPU0000:02:00.0: Unknown Error; exit 255 ;; esac\n"
    )
    assert gpus.as_visible(gpus.choose("all", 0, 1)) == "GPU-0,GPU-2"
    assert "A GPU is dead" in capsys.readouterr().out
    with pytest.raises(HerdError, match=r"gpus: \[1\]"):
        gpus.choose([1], 0, 1)


def test_wsl_a_damaged_inforom_and_a_newer_banner_do_not_hide_the_cards(tmp_path, monkeypatch):
    stand_in(tmp_path, status=14)
    script = (tmp_path / "nvidia-smi").read_text()
    (tmp_path / "nvidia-smi").write_text(script.replace("esac", '"") echo CUDA UMD Version: 13.3;; esac'))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(gpus, "WSL_FOLDER", str(tmp_path))
    found = facts.gather(tmp_path)
    assert (len(found["gpus"]), found["cuda"]) == (4, "13.3")


@pytest.mark.parametrize(
    ("visible", "expected", "warned"),
    [
        (None, "GPU-bb22", False),
        ("MIG-2", "MIG-2", False),
        ("0", "MIG-1", True),
        ("GPU-b", "GPU-bb22", False),
        ("7", "", True),
    ],
)
def test_mig_slices_and_the_nodes_own_choice_of_cards(tmp_path, monkeypatch, capsys, visible, expected, warned):
    cards = "0, GPU-aa11, 595.58, [Insufficient Permissions], 9.0, H100\n1, GPU-bb22, 595.58, 15360, 7.5, T4\n"
    slices = "".join(f"  MIG 1g.10gb     Device  {number}: (UUID: MIG-{number + 1})\n" for number in range(2))
    listing = f"GPU 0: H100 (UUID: GPU-aa11)\n{slices}GPU 1: T4 (UUID: GPU-bb22)\n"
    monkeypatch.setenv("PATH", stand_in(tmp_path, cards, ""))
    script = (tmp_path / "nvidia-smi").read_text()
    (tmp_path / "nvidia-smi").write_text(script.replace("esac", f'-L) printf "{listing}";; esac'))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    assert gpus.as_visible(gpus.choose("all", 0, 1)) == expected
    assert ("Warning" in capsys.readouterr().out) == warned


def card(driver, capability):
    return [gpus.Gpu(0, "GPU-0", "card", driver, 16000, capability)]


@pytest.mark.parametrize(
    ("cards", "backend"),
    [
        ([], "cpu"),
        (card("595.58", 7.5), None),
        (card("580.65", 7.0), "cu126"),
        (card("550.54", 8.6), "cu126"),
        (card("570.1", 12.0), "cu128"),
        (card("470.2", None), "cu118"),
    ],
)
def test_the_torch_build_fits_the_driver_and_the_card(cards, backend):
    assert cuda.torch_backend(cards) == backend


def test_rapids_gets_the_cuda_that_fits_or_is_refused_before_any_download():
    def recipe(version, cards):
        return rapids.resolve({"kind": "rapids", "version": version}, cards)

    newest = recipe("26.10", card("595.58", 7.5))
    assert newest["kind"] == "pip" and {"cugraph-cu13==26.10.*", "dask-cuda==26.10.*"} <= {*newest["lines"]}
    for cards in card("595.58", 7.0), card("550.1", 9.0):
        assert "cudf-cu12==26.08.*" in recipe("26.08", cards)["lines"]
    assert recipe("26.06", card("595.58", 7.5))["packages"][:2] == ["rapids=26.06", "cuda-version>=13.0,<14"]
    assert recipe("25.08", card("595.58", 9.0))["packages"][1] == "cuda-version>=12.0,<13"
    for cards, reason in ((card("525.1", 8.0), "driver 535"), (card("550.1", 6.1), "capability 7.0")):
        with pytest.raises(HerdError, match=reason):
            recipe("26.10", cards)


@pytest.mark.heavy
def test_a_job_sees_only_its_cards_and_a_torch_that_cannot_use_them_is_refused(lab, hosts):
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("needs a PyTorch that sees no GPU")
    host = hosts.sshd("lab", variables={"PATH": stand_in(hosts.folder)})
    project = lab(host.entry("lab"))
    folder = project.workload("w", "gpus: [0, 2]\nrun: echo $CUDA_VISIBLE_DEVICES $GPUS_PER_NODE $PET_NPROC_PER_NODE")
    done = project.fab("deploy", folder)
    assert (done.stdout, "GPU 0 is in use by" in done.stderr) == ("0,2 2 2\n", True)
    (folder / "train.py").write_text("import torch")
    done = project.fab("deploy", folder, status=1)
    assert (done.stdout, "PyTorch cannot use the node's Tesla T4" in done.stderr) == ("", True)
    assert "Tesla T4, 15.0 GiB" in project.fab("doctor").stdout
