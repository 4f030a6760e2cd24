"""train-nmt under real torchrun, as two nodes that share no folder."""

import csv
import os
import shutil
import signal
import subprocess
import sys

import pytest
import sacrebleu
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.rig import SHARED, until
from tests.workloads.nmt_rig import WORKLOAD, Nodes, modules, write_numbers
from tests.workloads.training_rig import train

STEPS = 240


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return {"DATA": write_numbers(tmp_path_factory.mktemp("my text")), "STEPS": STEPS}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, settings):
    with Nodes(tmp_path_factory.mktemp("unbroken"), **settings) as nodes:
        nodes.finish(PROFILE=1)
        yield nodes


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def curves(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def saved_step(nodes):
    return torch.load(nodes.output(0) / "checkpoint.pt")["progress"]["step"]


def test_two_ranks_train_one_model_on_different_sentences(unbroken):
    first, second = unbroken.metrics(1)["weights_sha256"]
    assert first == second
    one, other = torch.load(unbroken.output(0) / "checkpoint.pt")["progress"]["places"]
    assert one != other


def test_the_model_learns_and_its_score_is_that_of_its_hypotheses(unbroken, settings):
    hypotheses = (unbroken.output(0) / "hypotheses.txt").read_text().splitlines()
    references = (settings["DATA"] / "test.de").read_text().splitlines()
    bleu = sacrebleu.corpus_bleu(hypotheses, [references]).score
    assert len(hypotheses) == len(references)
    assert bleu > 80
    assert unbroken.metrics(0)["test_bleu"] == round(bleu, 2)
    assert f"model:     {hypotheses[0]}" in unbroken.log(0)


def test_rank_0_draws_every_curve_and_each_node_its_own_times(unbroken):
    times = {"time/step", "time/data_wait", "time/comm_wait"}
    team = {"loss/train", "loss/eval", "bleu/eval", "lr", "grad_norm", "loss_scale", "rate/tokens_per_s"}
    drawn = curves(unbroken.output(0))
    assert set(drawn) == times | team
    assert set(curves(unbroken.output(1))) == times
    assert [point.step for point in drawn["bleu/eval"]] == [100, 200, STEPS]


@pytest.mark.parametrize("rank", [0, 1])
def test_each_node_writes_every_iterations_duration_and_a_profile(unbroken, rank):
    rows = table(unbroken.output(rank) / "iterations.csv")
    assert [int(row["step"]) for row in rows] == list(range(1, STEPS + 1))
    assert all(0 < float(row["data_wait"]) + float(row["comm_wait"]) < float(row["seconds"]) for row in rows)
    kernels = table(unbroken.output(rank) / f"kernels-rank{rank}.csv")
    assert "aten::mm" in {row["kernel"] for row in kernels}
    assert sum(float(row["percent"]) for row in kernels) == pytest.approx(100, abs=3)


def test_the_saved_model_translates_new_text(unbroken):
    command = [sys.executable, WORKLOAD / "translate.py", unbroken.output(0) / "model.pt"]
    text = "\ufeffone two five six\r\n\r\nthree four five eight".encode()
    lines = (
        subprocess.check_output(command, input=text, env=os.environ | {"PYTHONIOENCODING": "ascii"})
        .decode()
        .splitlines()
    )
    assert lines == ["eins zwei fünf sechs", "", "drei vier fünf acht"]


@pytest.mark.heavy
def test_a_run_that_is_stopped_and_then_killed_ends_with_the_same_weights(unbroken, settings, tmp_path):
    with Nodes(tmp_path, **settings) as nodes:
        # A spot notice reaches one node only, and not the one that writes checkpoints.
        nodes.start()
        until(lambda: nodes.steps_logged() > 10)
        nodes.signal(signal.SIGTERM, ranks=[1])
        assert 0 not in nodes.wait()
        stopped = saved_step(nodes)
        assert stopped == len(table(nodes.output(0) / "iterations.csv")) < STEPS
        assert f"Stopped and saved at step {stopped}" in nodes.log(0)
        assert not (nodes.output(0) / "metrics.json").exists()

        nodes.start(SAVE_MINUTES=0.002)
        until(lambda: nodes.steps_logged() > stopped + 30 and saved_step(nodes) > stopped)
        nodes.signal(signal.SIGKILL)
        nodes.wait()
        killed = saved_step(nodes)
        assert killed < STEPS
        whole = (nodes.output(0) / "checkpoint.pt").read_bytes()
        (nodes.output(0) / "checkpoint.pt.partial").write_bytes(whole[: len(whole) // 2])

        assert nodes.finish()["weights_sha256"] == unbroken.metrics(0)["weights_sha256"]
        assert f"Resuming from step {killed}" in nodes.log(0)
        losses = [[row["loss"] for row in table(run.output(1) / "iterations.csv")] for run in (nodes, unbroken)]
        assert losses[0] == losses[1]


def test_minutes_ends_a_run_on_another_language_pair_with_its_rate_decayed(tmp_path):
    data = write_numbers(tmp_path / "text", languages=("fr", "pt-BR"))
    limits = {"MINUTES": 0.03, "STEPS": 10**6, "WARMUP_STEPS": 10**5, "EVAL_STEPS": 10**6}
    with modules() as nmt:
        metrics = train(nmt, tmp_path / "out", DATA=data, SOURCE_LANG="fr", TARGET_LANG="pt-BR", **limits)
    assert metrics["languages"] == "fr-pt-BR"
    assert metrics["train_seconds"] >= 1.8
    assert metrics["steps"] < 10**6
    assert curves(tmp_path / "out")["lr"][-1].value < metrics["recipe"]["lr"] / 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"SIZE": "tinny"}, "Did you mean tiny?"),
        ({"DATA": "/no/such/folder"}, "--input DATA=FOLDER"),
        ({"GPUS_PER_NODE": 1}, "has a GPU but would train on its CPU"),
    ],
)
def test_a_mistake_is_one_message(settings, tmp_path, mistake, message):
    with Nodes(tmp_path, count=1, **settings) as nodes:
        nodes.start(**mistake)
        assert nodes.wait() == [2]
    assert message in nodes.log(0)
    assert "Traceback" not in nodes.log(0)


def test_one_node_resumes_what_two_began(unbroken, settings, tmp_path, capsys):
    shutil.copytree(unbroken.output(0), tmp_path / "out")
    with modules() as nmt:
        assert train(nmt, tmp_path / "out", **settings | {"STEPS": STEPS + 5})["test_bleu"] > 80
    assert f"Resuming from step {STEPS}\n" in capsys.readouterr().out


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_two_cpu_nodes_learn_multi30k_in_local_steps(tmp_path):
    if not (SHARED / "data" / "multi30k").is_dir():
        pytest.skip("Multi30k is not in ../shared")
    with Nodes(tmp_path, DATA=SHARED / "data" / "multi30k", SIZE="auto", EXCHANGE="local") as nodes:
        metrics = nodes.finish(STEPS=400, EXCHANGE_STEPS=9)
    assert metrics["test_bleu"] >= 19  # one node reaches 17 in as many steps
    assert len(set(metrics["weights_sha256"])) == 1
