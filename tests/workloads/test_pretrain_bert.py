"""pretrain-bert as users run it, and the harness that it has in common with train-resnet."""

import csv
import json

import numpy as np
import pytest
import torch
import yaml

from tests.rig import SHARED
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import (
    BERT,
    Nodes,
    curves,
    distance,
    iterations,
    settings,
    train,
    train_with_a_break,
    write_text,
)

TIMES = {"time/step", "time/data_wait", "time/comm_wait"}


@pytest.fixture(scope="module")
def bert():
    with modules(BERT) as loaded:
        yield loaded


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "my text")


@pytest.mark.heavy
def test_two_nodes_save_when_the_second_is_stopped_mid_period_and_resume_by_another_exchange(tmp_path, text):
    with Nodes(BERT, tmp_path, DATA=text) as nodes:
        saved = nodes.interrupt(ranks=[1], EXCHANGE="local", EXCHANGE_STEPS=1000)
        assert f"saved at step {saved}" in nodes.log(0)
        assert "Gradient exchange: local steps, with the weights averaged after every 1000, as" in nodes.log(1)
        metrics = nodes.finish(STEPS=saved + 30, PROFILE=1, EXCHANGE="auto")

    exchange = json.loads((nodes.output(1) / "exchange.json").read_text())
    assert exchange["method"] == metrics["exchange"] and exchange["link_mbit_per_s"] > 0
    assert "chosen for the link" in exchange["summary"] and exchange["summary"] in nodes.log(0)
    assert f"Resuming from step {saved}" in nodes.log(1)
    assert (metrics["processes"], metrics["steps"]) == (2, saved + 30)
    assert metrics["val_loss"] < metrics["first_loss"] - 0.3
    assert metrics["weights_norm"] == nodes.metrics(1)["weights_norm"]
    assert curves(nodes.output(1)) == TIMES
    assert curves(nodes.output(0)) == TIMES | {
        *("loss/train", "loss/eval", "accuracy/eval", "lr", "grad_norm", "loss_scale", "rate/sequences_per_s")
    }
    for rank in (0, 1):
        rows = iterations(nodes.output(rank))
        assert [row["step"] for row in rows] == list(range(1, saved + 31))
        assert all(row["seconds"] > row["data_wait"] + row["comm_wait"] > row["data_wait"] > 0 for row in rows)
        with (nodes.output(rank) / f"kernels-rank{rank}.csv").open() as file:
            kernels = {row["kernel"]: float(row["percent"]) for row in csv.DictReader(file)}
        assert "aten::addmm" in kernels
        assert sum(kernels.values()) == pytest.approx(100, abs=3)


@pytest.mark.heavy
def test_on_wikitext_it_learns_more_than_how_common_each_piece_is(bert, tmp_path):
    if not (folder := SHARED / "data" / "wikitext-2").exists():
        pytest.skip(f"{folder} is absent")
    metrics = train(bert, tmp_path / "out", DATA=folder, SIZE="tiny", STEPS=500, PHASE2=0)
    corpus = bert.corpus.open_corpus(settings(bert, DATA=folder, CACHE_DIR=tmp_path / "cache"))
    counts = 1 + np.bincount(corpus.train[0], minlength=corpus.pieces)
    guessing = -np.log(counts / counts.sum())[corpus.val[0]].mean() + np.log(2)
    assert metrics["val_loss"] < guessing - 0.2


def test_a_resumed_run_repeats_an_unbroken_one_through_both_phases(bert, tmp_path, text):
    values = {"DATA": text, "STEPS": 8, "PHASE2": 0.25, "BATCH": 8, "ACCUMULATE": 2}
    train(bert, tmp_path / "whole", **values)
    train_with_a_break(bert, tmp_path / "broken", after=3, **values)

    assert [row["sequences"] for row in iterations(tmp_path / "broken")] == [16] * 6 + [4] * 2
    whole, broken = (torch.load(tmp_path / name / "model.pt") for name in ("whole", "broken"))
    assert distance(broken["weights"].values(), whole["weights"].values()) <= 1e-3 * torch.cuda.is_available()
    model = bert.model.Bert(bert.settings.SIZES[whole["size"]], whole["pieces"])
    model.load_state_dict(whole["weights"])


def test_minutes_ends_a_run_and_its_schedule(bert, tmp_path, text):
    metrics = train(bert, tmp_path / "out", DATA=text, STEPS=10**6, MINUTES=0.002)
    assert metrics["train_seconds"] >= 0.12
    assert metrics["steps"] < 1000


@pytest.mark.parametrize(
    ("done", "phase2", "phase", "share"),
    [
        (0.045, 0.1, 1, 0.5),
        (0.09, 0.1, 1, 1),
        (0.9, 0.1, 2, 0),
        (0.91, 0.1, 2, 0.5),
        (0.991, 0, 1, 0.01),
        (0, 1, 2, 0),
    ],
)
def test_each_phase_warms_up_and_decays(bert, done, phase2, phase, share):
    assert bert.train.schedule(done, phase2) == (phase, pytest.approx(share))


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(bert, tmp_path, text):
    output, path = tmp_path / "out", tmp_path / "out" / "checkpoint.pt"
    train(bert, output, DATA=text, STEPS=1)
    saved = path.read_bytes()
    with pytest.raises(SystemExit, match="trained with SIZE debug, not tiny"):
        train(bert, output, DATA=text, SIZE="tiny")
    assert path.read_bytes() == saved

    for content in (saved[: len(saved) // 2], b"", b"not a checkpoint"):
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=r"damaged.*start afresh"):
            train(bert, output, DATA=text)


def test_a_save_that_fails_halfway_leaves_the_last_one(bert, tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(b"whole")
    with pytest.raises(SystemExit, match="disk has room"), bert.files.whole_file(path) as file:
        file.write(b"ha")
        raise OSError("No space left on device")
    assert path.read_bytes() == b"whole"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"SIZE": "huge"}, "Use one of: auto, debug, tiny, small, base, large"),
        ({"STEPS": "1.5"}, "STEPS is '1.5'. Set it to a whole number of 1 or more"),
        ({"MINUTES": "5m"}, "MINUTES is '5m'"),
        ({"LR": "inf"}, "LR is 'inf'"),
        ({"PHASE2": "2"}, "from 0 to 1"),
        ({"DATA": "wikitext2"}, "Use wikitext-2, wikitext-103 or a folder"),
        ({"LR": "1e30"}, "diverged at step.*lower LR"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(bert, tmp_path, text, values, complaint):
    with pytest.raises(SystemExit, match=complaint):
        train(bert, tmp_path / "out", **{"DATA": text, **values})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_node_never_trains_on_its_cpu(bert, tmp_path, text):
    with pytest.raises(SystemExit, match="would train on its CPU"):
        train(bert, tmp_path / "out", DATA=text, GPUS_PER_NODE=1)


def test_by_hand_it_has_the_defaults_of_workload_yaml(bert):
    listed = yaml.safe_load((BERT / "workload.yaml").read_text())["vars"]
    assert vars(settings(bert, **listed)) == vars(settings(bert))
