"""Which of a job's files make up which runs."""

import os

import pytest

from gpuherd.agent.telemetry.run_reader import Reader
from tests.made_up_runs import scalar_record

RESUMED = "resumed"
"""In a list of files: a new attempt begins."""


def runs(folder, *files, printed=""):
    """Each file is a path with its text, or with a tag and its values from step 1. They are written in this order."""
    places, attempts = {}, [{"began": 0}]
    for time, file in enumerate(files, 1):
        if file == RESUMED:
            attempts.append({"began": time})
            continue
        path, content, *values = file
        points = [(step, value) for step, value in enumerate(values, 1) if value is not None]
        if path.endswith("/"):
            path += f"events.out.tfevents.{time}"
            data = b"".join(scalar_record(content, time, *point) for point in points)
        elif values:
            data = (f"step,{content}\n" + "".join(f"{step},{value}\n" for step, value in points)).encode()
        else:
            data = content.encode()
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
        os.utime(folder / path, (time, time))
        places[f"files/{path}"] = str(folder / path)
    (folder / "log.txt").write_text(printed)
    reader = Reader({"printed": r"loss (\d)"} if printed else {})
    reader.update(places, str(folder / "log.txt"), attempts, True)
    return reader.runs()


def curves(run):
    return {name: list(curve.series.values) for name, curve in run.curves.items()}


ONE_RUN = {
    "a folder for each split": (
        [("train/", "loss", 3, 2), ("val/", "loss", 4, 5)],
        {"train/loss": [3, 2], "val/loss": [4, 5]},
    ),
    "Keras": (
        [("train/", "epoch_loss", 3), ("validation/", "epoch_loss", 4), ("validation/", "evaluation_loss", 5)],
        {"train/epoch_loss": [3], "validation/epoch_loss": [4], "evaluation_loss": [5]},
    ),
    "settings beside the log": (
        [("train_args.json", '{"epochs": 9, "lr": 1}\n'), ("log.csv", "loss", 3)],
        {"loss": [3]},
    ),
    "add_scalars": (
        [("tb/Loss_train/", "Loss", 3), ("tb/Loss_test/", "Loss", 4), ("tb/", "lr", 1)],
        {"train/Loss": [3], "test/Loss": [4], "lr": [1]},
    ),
    "validation below training": ([("model/", "loss", 3), ("model/eval/", "loss", 4)], {"loss": [3], "eval/loss": [4]}),
    "a file for each split": ([("train.csv", "loss", 3), ("val.csv", "loss", 4)], {"train/loss": [3], "val/loss": [4]}),
    "an experiment that is called test": ([("runs/my_test/", "loss", 3)], {"loss": [3]}),
    "a file for each rank": ([("log_rank0.csv", "loss", 3), ("log_rank1.csv", "loss", 3)], {"loss": [3]}),
    "two loggers": ([("tb/version_0/", "loss", 3), ("csv/version_0/metrics.csv", "loss", 3.1)], {"loss": [3]}),
    "resumed in a new version": (
        [("logs/version_0/", "loss", 3, 2, 9, 9), RESUMED, ("logs/version_1/", "loss", None, None, 1)],
        {"loss": [3, 2, 1]},
    ),
    "begun again in a dated folder": (
        [("2026-01-01/10-00-00/log.csv", "loss", 3, 0), RESUMED, ("2026-01-02/09-00-00/log.csv", "loss", 4)],
        {"loss": [4]},
    ),
    "a loss in parts": (
        [("train/results.csv", "epoch,val/box_loss,val/cls_loss\n1,1,2\n")],
        {"val/box_loss": [1], "val/cls_loss": [2], "val/summed_loss": [3]},
    ),
}


@pytest.mark.parametrize(("files", "expected"), ONE_RUN.values(), ids=ONE_RUN)
def test_these_are_one_run(tmp_path, files, expected):
    assert list(map(curves, runs(tmp_path, *files))) == [expected]


def test_a_loop_over_seeds_is_several_runs_unless_the_job_sums_them_up(tmp_path):
    files = [(f"seed{seed}/{split}/", "loss", seed) for seed in (1, 2) for split in ("train", "val")]
    assert [(run.folder, curves(run)) for run in runs(tmp_path, *files)] == [
        (f"files/seed{seed}", {"train/loss": [seed], "val/loss": [seed]}) for seed in (1, 2)
    ]
    (whole,) = runs(tmp_path, *files, ("metrics.json", '{"val_loss": 1.5}'))
    assert whole.results == {"val_loss": 1.5}


def test_what_an_earlier_attempt_left_is_not_taken_for_the_result(tmp_path):
    first, second = runs(tmp_path, ("bold-sun/log.csv", "loss", 0), RESUMED, ("calm-sea/log.csv", "loss", 2))
    assert (first.superseded, second.superseded) == (True, False)
    (run,) = runs(tmp_path, ("metrics.json", '{"loss": 0}'), RESUMED, ("log.csv", "loss", 2))
    assert run.last_values() == {"loss": 2}


@pytest.mark.parametrize("where", ["multirun/{}/log.csv", "lightning_logs/version_{}/", "multirun/{}/metrics.json", ""])
def test_each_run_of_a_hydra_multirun_has_its_overrides_wherever_it_logs(tmp_path, where):
    files = []
    for number in (0, 1):
        files.append((f"multirun/{number}/.hydra/overrides.yaml", f"- lr={number}\n"))
        content = [f'{{"loss": {number}}}'] if where.endswith("json") else ["loss", number]
        files += [(where.format(number), *content)] if where else []
    printed = "".join(f"[2026-01-01 10:00:00,000][HYDRA] \t#{n} : lr={n}\nstep 1 loss {n}\n" for n in (0, 1))
    found = runs(tmp_path, *files, printed=printed)
    assert [(run.overrides, set(run.last_values().values())) for run in found] == [(["lr=0"], {0}), (["lr=1"], {1})]
