"""Jobs that ran on an H100 through `fab deploy`, judged from their telemetry and curves in recorded/.

Each job.json has the command and its values. Most are of the workload in planted_gpu/. In nccl-wait, two local nodes
share the card, and one sleeps for six seconds before each all-reduce.
"""

import shutil
from pathlib import Path

import pytest

from gpuherd.provision.report import bottleneck, page, summary
from gpuherd.provision.report.analysis import analyse
from gpuherd.provision.report.run import load
from gpuherd.provision.tasks.views.report import show

RECORDED = Path(__file__).with_name("recorded")
VERDICTS = {
    "healthy": ("gpu", "add GPUs"),
    "healthy-timed": ("gpu", "add GPUs"),
    "train-nmt-base": ("gpu", "add GPUs"),
    "starved": ("input", "num_workers"),
    "starved-large-batch": ("input", "num_workers"),
    "one-loader": ("input", "num_workers"),
    "two-loaders": ("input", "num_workers"),
    "distant-store-timed": ("input", "num_workers"),
    "tiny-batches": ("input", "a larger batch"),
    "on-the-cpu": ("unused", "Move the model"),
    "distant-store": ("unknown", "Log time/step"),
    "nccl-wait": ("unknown", "Log time/step"),
    "train-nmt-small": ("unknown", "Let it run"),
}


def analysed(name):
    return analyse(load(RECORDED / name))


@pytest.mark.parametrize("name", sorted(folder.name for folder in RECORDED.iterdir()))
def test_the_verdict_and_its_advice(name):
    found, (verdict, advice) = analysed(name).bottleneck, VERDICTS[name]
    assert found.verdict == verdict and advice in found.advice, found


def test_a_gpu_that_flickers_is_steady_for_most_of_its_thirty_seconds():
    assert 25 < analysed("starved").phases.steady < 30


def test_a_gpu_that_waits_inside_nccl_is_busy_but_cool():
    for gpu in analysed("nccl-wait").usage.gpus:
        assert gpu.utilisation == 100 and gpu.power_share < bottleneck.SPINNING / 2


def test_points_logged_by_the_clock_give_the_mean_step():
    """The script counted 85 steps in 22 seconds."""
    assert analysed("distant-store-timed").usage.step_seconds == pytest.approx(22 / 85, rel=0.15)


def test_training_is_judged():
    assert analysed("train-nmt-small").training.verdict == "converged"
    doubted = analysed("train-nmt-base").training
    assert doubted.verdict == "unknown" and "may be overfitting" in doubted.advice


@pytest.mark.parametrize(
    ("content", "expected"), [('{"version": 1, "summary": "local steps."}', "local steps."), ("[1]", ""), ("{", "")]
)
def test_the_gradient_exchange_is_named_where_the_job_recorded_one(tmp_path, capsys, content, expected):
    folder = shutil.copytree(RECORDED / "train-nmt-base", tmp_path / "job")
    (folder / "node0" / "outputs").mkdir(exist_ok=True)
    (folder / "node0" / "outputs" / "exchange.json").write_text(content)
    found = analyse(load(folder))
    written = page.write(found, [found], folder)
    show(found, written)
    assert summary.as_json(found, written)["gradient_exchange"] == (expected or None)
    assert ("Exchange    local steps." in capsys.readouterr().out) == bool(expected)
    assert ("Gradient exchange: local steps." in written.read_text()) == bool(expected)
