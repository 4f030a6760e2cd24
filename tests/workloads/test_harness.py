"""The harness that the training workloads share: how it is shipped, and how ranks keep one model."""

import math
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from uv import find_uv_bin

from tests.rig import REPO
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import BERT, LLM, NMT, RESNET, TOLERANCE, distance, new_trainer, train, write_text

WORKLOADS = [NMT, BERT, RESNET, LLM]


@pytest.fixture(scope="module")
def bert():
    with modules(BERT) as loaded:
        yield loaded


@pytest.mark.heavy
def test_a_wheel_holds_the_harness_in_each_workload(tmp_path):
    source = tmp_path / "source"
    for name in "gpuherd", "infra", "provision", "workloads":
        shutil.copytree(REPO / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(REPO / name, source)
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--python", sys.executable], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        for workload in WORKLOADS:
            packed = wheel.read(f"gpuherd/workloads/{workload.name}/harness/trainer.py")
            assert packed == (REPO / "workloads/harness/trainer.py").read_bytes()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.workloads.two_ranks", folder, *(each.name for each in WORKLOADS)]
    environment = {**os.environ, **place, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(command, cwd=REPO, env=environment | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    ends = [(process.communicate()[0].splitlines()[-1:], process.returncode) for process in processes]
    return SimpleNamespace(ends=ends, results=[torch.load(folder / f"{rank}.pt") for rank in (0, 1)])


@pytest.mark.heavy
def test_every_rank_exits_with_its_status_and_its_log(ranks):
    assert ranks.ends == [(["last words"], 7)] * 2


@pytest.mark.parametrize(
    ("workload", "method", "tolerance"),
    [
        *((each.name, "fp32", TOLERANCE["fp32"]) for each in WORKLOADS),
        (BERT.name, "two passes", TOLERANCE["fp32"]),
        (BERT.name, "bf16", 0.01),
    ],
)
def test_two_ranks_get_the_gradient_of_one_process_with_the_whole_batch(ranks, workload, method, tolerance):
    first, second = (rank[workload][method] for rank in ranks.results)
    assert first["captured"] == torch.cuda.is_available()
    whole = ranks.results[0][workload]["whole"]["gradients"]
    for one, other, expected in zip(first["gradients"], second["gradients"], whole, strict=True):
        assert torch.equal(one, other)
        assert distance([one / 2], [expected]) < tolerance
        assert torch.equal(one, one.bfloat16().float()) == (method == "bf16")


def test_powersgd_gives_both_ranks_one_approximation_and_makes_up_its_error_later(ranks):
    first, second = (rank[BERT.name]["powersgd"]["gradients"] for rank in ranks.results)
    whole = ranks.results[0][BERT.name]["whole"]["gradients"]
    assert all(map(torch.equal, first, second))
    assert distance(first[:2], whole[:2]) < TOLERANCE["fp32"]  # PyTorch's hook begins uncompressed
    assert 0.02 < distance([first[2]], [whole[2]]) < 0.8
    assert ((first[3] - whole[3]) * (whole[2] - first[2])).sum() > 0


def test_accumulation_updates_once_a_period_and_spends_what_is_left_at_the_end(ranks):
    first, second = (rank[BERT.name]["accumulate"] for rank in ranks.results)
    whole = ranks.results[0][BERT.name]["whole"]["gradients"]
    assert distance([first["gradients"][2] / 2], [sum(whole[:3])]) < 0.01
    history = [first["start"], *first["weights"], first["end"]]
    assert list(map(torch.equal, history, history[1:])) == [True, True, False, True, False]
    assert torch.equal(first["end"], second["end"])


def test_local_steps_part_and_then_meet_at_the_mean(ranks):
    first, second = (rank[BERT.name]["local"] for rank in ranks.results)
    assert list(map(torch.equal, first["weights"], second["weights"])) == [False, False, True, False]
    mean = sum(rank[BERT.name]["alone"]["end"] for rank in ranks.results) / 2
    assert distance([first["weights"][2] - first["start"]], [mean - first["start"]]) < 0.02
    assert torch.equal(first["end"], second["end"])


def test_the_last_layers_are_sent_before_the_first_have_their_gradient(bert):
    model, events = bert.model.Bert(bert.settings.SIZES["debug"], 128), []
    trainer = new_trainer(bert, model, bert.lamb.Lamb, {"COMPILE": 0})
    batch = bert.batches.sample([torch.randint(4, 128, [500]).numpy()], 128, 2, 32, [0])
    trainer.prepare(batch)
    model.layers[0].contract.weight.register_hook(lambda _: events.append(0))
    trainer.backward(batch, lambda bucket, _: events.append(bucket.numel()))
    assert sum(events) == trainer.optimizer.gradient.numel()
    assert sum(events[: events.index(0)]) >= sum(events) / 4


@pytest.mark.parametrize(
    ("load", "run_steps", "powersgd_share", "plan"),
    [
        (0.3, 1e5, 0.005, ("fp32", 1)),
        (0.6, 1e5, 0.005, ("bf16", 1)),
        (1.5, 1e5, 0.005, ("accumulate", 3)),
        (1.5, 2e3, 0.005, ("local", 15)),
        (4, 1e5, 0.005, ("local", 40)),
        (50, 1e5, 0.005, ("powersgd", 1)),
        (50, 1e5, 0.25, ("local", 64)),
    ],
)
def test_a_slower_link_gets_a_thriftier_method(bert, load, run_steps, powersgd_share, plan):
    assert bert.link.choose("auto", 0, load, run_steps, powersgd_share) == bert.link.Plan(*plan)


@given(st.sampled_from(["fp32", "bf16", "powersgd", "accumulate", "local"]), st.floats(0, 1e4), st.integers(0, 9))
def test_a_setting_overrides_the_link(bert, method, load, steps):
    plan = bert.link.choose(method, steps, load, 1e4, 0.01)
    assert plan.method == method
    assert plan.steps == 1 if method in ("fp32", "bf16", "powersgd") else plan.steps == steps or 2 <= plan.steps <= 64


@pytest.mark.parametrize(
    ("names", "bf16_on_cpu", "precision"),
    [
        (["A10G"], False, "bf16"),
        (["T4"], False, "fp16"),
        (["A10G", "T4"], False, "fp16"),
        (["A10G", "old CPU"], True, "fp32"),
        (["new CPU"], False, "fp32"),
        (["new CPU"], True, "bf16"),
    ],
)
def test_precision_suits_the_oldest_device(bert, names, bf16_on_cpu, precision):
    everyone = [bert.hardware.Hardware(name, name * ("CPU" not in name), name in ("A10G", "new CPU")) for name in names]
    assert bert.hardware.pick_precision("auto", everyone, bf16_on_cpu) == precision


@pytest.mark.parametrize(
    ("batch", "room", "rows"), [(64, 640, 64), (64, 639, 32), (48, 200, 16), (7, 60, 1), (8, -5, 1)]
)
def test_a_batch_is_cut_into_equal_passes_that_fit(bert, batch, room, rows):
    assert bert.trainer.rows_that_fit(batch, 10, room) == rows


@pytest.mark.parametrize(
    ("seconds", "waited", "steps_left", "minutes_left", "pays"),
    [
        (0.005, 0, 10_000, math.inf, False),
        (0.05, 0, 10_000, math.inf, True),
        (0.05, 0, 10_000, 1, False),
        (0.05, 0.02, 10**6, math.inf, False),
    ],
    ids=["a short run", "a long run", "a run that MINUTES ends", "a run that waits for its data"],
)
def test_compiling_waits_for_a_run_that_it_would_shorten(bert, seconds, waited, steps_left, minutes_left, pays):
    pace = bert.compiling.Pace()
    while not pace.due:
        pace.add(seconds if pace.steps else 30, waited)  # the first step loads libraries
    assert pace.repays(bert.trainer.Model(), steps_left, 60 * minutes_left) == pays


@pytest.mark.parametrize(("steps_left", "passes", "captures"), [(40, 1, False), (40, 4, True), (100, 1, True)])
def test_a_graph_is_captured_only_if_it_will_be_replayed_often(bert, steps_left, passes, captures):
    model, captured = bert.model.Bert(bert.settings.SIZES["debug"], 128), []
    trainer = new_trainer(bert, model, bert.lamb.Lamb, {"COMPILE": 0}, fewest_passes=passes)
    trainer.captures, trainer.capture = True, captured.append
    trainer.prepare(bert.batches.sample([torch.randint(4, 128, [500]).numpy()], 128, 4, 32, [0]), steps_left)
    assert bool(captured) == captures


@pytest.mark.heavy
def test_a_run_that_compiles_midway_goes_on_as_an_uncompiled_one(bert, tmp_path, monkeypatch, capsys):
    """A CPU is told that it may compile, and what would be compiled is only counted."""
    values = {"DATA": write_text(tmp_path / "text"), "STEPS": 20, "PHASE2": 0}
    plain = train(bert, tmp_path / "plain", **values)
    build = bert.trainer.Trainer.__init__

    def willing(trainer, *arguments, **more):
        build(trainer, *arguments, **more)
        trainer.may_compile = True

    monkeypatch.setattr(bert.trainer.Trainer, "__init__", willing)
    monkeypatch.setattr(bert.trainer.Model, "compile_seconds", 0)
    monkeypatch.setattr(bert.compiling, "MOST_WAITING", math.inf)
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda part, **_: compiled.append(part))
    late = train(bert, tmp_path / "late", **values)
    assert len(compiled) == 5, "the embeddings, two layers, the tasks and the optimiser, once each"
    assert (plain["compiled"], late["compiled"], capsys.readouterr().out.count("Compiling")) == (False, True, 1)
    assert late["weights_norm"] == pytest.approx(plain["weights_norm"])


def test_a_model_that_overflows_fp16_is_stopped_at_once_with_the_remedy(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(bert.model.Layer, "attend", lambda _, qkv: 1e9 * qkv.chunk(3, -1)[0])
    with pytest.raises(SystemExit, match="Set PRECISION=fp32"):
        train(bert, tmp_path / "out", DATA=write_text(tmp_path / "text"), PRECISION="fp16")
