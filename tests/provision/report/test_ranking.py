"""`fab compare`, on folders in runs/ with no cluster."""

import json
import math

import pytest

from gpuherd.provision.report import entrants, page, ranking
from gpuherd.provision.report.entrants import Entrant
from gpuherd.provision.report.folders import read_job
from gpuherd.provision.report.ranking import rank
from tests.made_up_runs import MadeUpRun, concurrent
from tests.rig import SHARED


def save(project, number, values, files, state="succeeded", **more):
    job = {"version": 1, "id": f"20260101-0000{number:02}-0000", "workload": "w", "state": state, "nodes": ["node0"]}
    job |= {"attempts": [], "submitted": number, "seconds": 60, "hourly_usd": 6, "cost_usd": 0.1, "command": "go"}
    folder = project.folder / "runs" / job["id"]
    (folder / "node0/outputs").mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps({**job, "vars": {"SAME": "x", **values}, **more}))
    for path, text in files.items():
        (folder / "node0" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "node0" / path).write_text(text)
    return Entrant(read_job(folder), folder)


def curve(*losses):
    return {"outputs/log.csv": "step,val_loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(losses))}


def test_the_best_comes_first_and_failed_or_nan_runs_never_win(project):
    save(project, 0, {"LR": "old"}, curve(0.01), workload="other")
    for number, (rate, seed, loss) in enumerate([("1", 1, 3), ("1", 2, 5), ("<b>", 1, 2), ("9", 1, "nan")], 1):
        save(project, number, {"LR": rate, "SEED": str(seed)}, curve(9, loss), code_digest="same")
    save(project, 5, {"LR": "2", "SEED": "1"}, curve(9, 0.5), "failed")
    found = project.json("compare")
    assert (found["metric"], [job["value"] for job in found["jobs"]]) == ("val_loss", [2, 3, 5, 0.5, None])
    assert {"id", "state", "vars", "value", "seconds", "cost_usd"} <= found["jobs"][0].keys()
    table = project.fab("compare").stdout
    assert "Over 2 seeds: 4 ± 1.4 LR=1" in table and "SAME" not in table and "differ" not in table
    html = (project.folder / "runs/compare.html").read_text()
    assert html.count("<title>LR=2 SEED=1 (failed)</title>") == 1 and "LR=&lt;b&gt;" in html and "LR=<b>" not in html


def test_a_sweep_that_stopped_early_is_ranked_by_the_same_metric_and_a_page_says_why_it_has_no_curves(project):
    for number, (name, metric) in enumerate([("a", "val_loss"), ("a", "val_loss"), ("b", "misspelt")]):
        files = {"outputs/metrics.json": json.dumps({"val_loss": number, "val_bleu": number})}
        save(project, number, {}, files, name=name, stop_early={"metric": metric, "lower_is_better": True})
    found = [project.json("compare", "--name", name) for name in "ab"]
    assert [(each["metric"], each["jobs"][0]["value"]) for each in found] == [("val_loss", 0), ("val_bleu", 2)]
    project.fab("compare", "--name", "a")
    assert "No curves to draw" in (project.folder / "runs/compare.html").read_text()


def test_metrics_json_directions_and_what_else_differs(project):
    for number, (bleu, tool) in enumerate([(30, "a==1"), (35, "a==2")]):
        files = {"outputs/metrics.json": json.dumps({"odd": number, "test": {"bleu": -bleu}, "val": {"bleu": bleu}})}
        origin = {"code_digest": tool, "input_digests": {"DATA": tool, "VOCAB": "v"}, "name": "pair"}
        save(project, number, {}, {**files, "packages.txt": f"{tool}\nb==1\n"}, **origin)
    found = project.json("compare", "--name", "pair")
    assert (found["metric"], found["jobs"][0]["value"]) == ("val.bleu", 35)
    assert found["differences"] == [
        "The runs differ in code: there are 2 versions.",
        "The runs differ in data: DATA.",
        "The runs differ in packages: a==1, a==2.",
    ]
    assert project.json("compare", "--metric", "odd:min")["jobs"][0]["value"] == 0
    unsure = project.fab("compare", "--metric", "odd", status=1)
    assert "odd, in no order" in unsure.stdout and "better low or high" in unsure.stderr
    assert "Did you mean val.bleu" in project.refused("fab", "compare", "--metric", "val.blue")


def test_a_sweeps_unfinished_runs_are_listed_with_no_place_and_counted_among_the_seeds(project):
    ends = [{}, {}, {"state": "cancelled", "cause": "stopped-early"}, {"state": "running"}]
    for seed, end in enumerate(ends):
        job = concurrent(vars={"SEED": str(seed)}, submitted=seed, **end)
        MadeUpRun(project.folder / f"runs/job{seed}", **job).curve("loss/eval", 4 - seed, points=5)
    MadeUpRun(project.folder / "runs/job4", **concurrent(vars={"SEED": "4"}, on=[], state="queued", attempts=[]))
    found = project.json("compare")
    places = [(job["id"], job["place"], job["value"]) for job in found["jobs"]]
    assert places == [("job1", 1, 3), ("job0", 2, 4), ("job3", None, 1), ("job2", None, 2), ("job4", None, None)]
    assert [(group["finished"], group["tried"], group["mean"]) for group in found["seeds"]] == [(2, 5, 3.5)]
    table = project.fab("compare").stdout
    assert "stopped early" in table and "Over 2 of 5 seeds: 3.5 ± 0.71\n" in table


def entrant(run):
    return Entrant(read_job(run.folder), run.folder)


def test_neither_a_null_nor_a_missing_test_score_is_read_off_the_validation_curve(tmp_path):
    runs = [MadeUpRun(tmp_path / name).curve("bleu/eval", 50, points=2) for name in "ab"]
    for run, scores in zip(runs, ({"val_bleu": 30, "test_bleu": 29}, {"val_bleu": None}), strict=True):
        (run.folder / "node0/outputs/metrics.json").write_text(json.dumps(scores))
    for metric, best in (("val_bleu", 30), ("test_bleu", 29)):
        assert [value for _, value in rank(list(map(entrant, runs)), metric).runs] == [best, None]


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("outputs/log.csv", "{},{}"),
        ("outputs/log.jsonl", '{{"step": {}, "val_loss": {}}}'),
        ("log.txt", "step {}: val_loss {}"),
    ],
)
def test_a_long_log_of_a_large_sweep_is_ranked_by_its_end_or_whole_if_that_lacks_the_metric(
    project, monkeypatch, path, line
):
    monkeypatch.setattr(ranking, "_SAMPLE", 1)
    monkeypatch.setattr(entrants, "_END_BYTES", 200)
    runs = []
    for number, silent in enumerate((0, 100, 0)):
        losses = [number + 1 / step for step in range(1, 101)] + ['""'] * silent
        text = "\n".join(["step,val_loss", *(line.format(*row) for row in enumerate(losses)), ""])
        patterns = {"val_loss": "val_loss ([0-9.]+)"} if path == "log.txt" else {}
        runs.append(save(project, number, {}, {path: text}, metrics=patterns))
    assert [value for _, value in rank(runs).runs] == [0.01, 1.01, 2.01]


def test_best_takes_each_runs_best_point_and_a_pattern_reads_a_job_that_has_run(project):
    for number, losses in enumerate([(3, 1, "nan"), (3, 2, 2)]):
        save(project, number, {}, {"log.txt": "".join(f"Epoch {at}: dev {x}\n" for at, x in enumerate(losses))})
    pattern = ("--pattern", "val_loss=dev ([0-9.]+)")
    assert [job["value"] for job in project.json("compare", *pattern)["jobs"]] == [2, None]
    assert [job["value"] for job in project.json("compare", *pattern, "--metric", "loss:best")["jobs"]] == [1, 2]
    assert project.json("report", *pattern)["findings"]["training"]["evidence"]["eval_loss_last"] == 2
    assert "one pair of brackets" in project.refused("fab", "compare", "--pattern", "loss=dev .*")


def test_with_only_training_batches_the_last_tenth_decides_and_the_ranking_says_so(project):
    lucky, steady = [0.5] * 99 + [1], [0.8] * 100
    rows = ("".join(f"{step},1,{value}\n" for step, value in enumerate(each)) for each in (lucky, steady))
    found = rank([save(project, at, {}, {"files/log.csv": f"step,loss,acc\n{text}"}) for at, text in enumerate(rows)])
    assert [value for _, value in found.runs] == pytest.approx([0.8, 0.55])
    said = " ".join(found.basis())
    assert all(words in said for words in ("acc, highest first, on the training set", "last tenth", "--metric: loss"))


def test_a_test_score_or_a_top_5_is_never_shown_under_another_heading(project):
    headings = ("val_acc", "val_acc5", "test_acc")
    runs = [save(project, at, {}, {"files/log.csv": f"epoch,{name}\n1,{at}\n"}) for at, name in enumerate(headings)]
    found = rank(runs)
    assert (found.metric, [value for _, value in found.runs]) == ("val_acc", [0, None, None])


def test_a_multirun_is_ranked_as_its_runs(project):
    files = {}
    for number, loss in enumerate((2, 1, 3)):
        files[f"files/multirun/{number}/.hydra/overrides.yaml"] = f"- model.lr=0.{number}\n"
        files[f"files/multirun/{number}/csv/version_0/metrics.csv"] = f"step,val/loss\n1,{loss}\n"
    save(project, 0, {}, files)
    jobs = project.json("compare")["jobs"]
    assert [(job["run"], job["vars"]["model.lr"], job["value"]) for job in jobs[:2]] == [
        ("files/multirun/1", "0.1", 1),
        ("files/multirun/0", "0.0", 2),
    ]
    assert sum(job["cost_usd"] for job in jobs) == pytest.approx(0.1)


SAMPLES = SHARED / "samples/logs"


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public sample logs are not in ../shared")
@pytest.mark.parametrize(
    ("best_first", "metric", "value"),
    [
        (("timm-300", "timm-100"), "eval_top1", 80.212),
        (("mae-large", "mae-base"), "test_acc1", 85.8225),
        (("detr",), "test_coco_eval_bbox", 0.2566),
        (("hf-mt5",), "eval_rougeL", 0.3202),
    ],
)
def test_published_logs_are_ranked_by_their_headline_scores(project, best_first, metric, value):
    runs = []
    for number, name in enumerate(sorted(best_first)):
        files = {f"outputs/{path.name}": path.read_text() for path in (SAMPLES / name).iterdir()}
        runs.append(save(project, number, {"LOG": name}, files))
    found = rank(runs)
    assert tuple(run.job["vars"]["LOG"] for run, _ in found.runs) == best_first
    assert (found.metric, found.runs[0][1], found.problems) == (metric, pytest.approx(value, abs=1e-4), [])


def test_few_curves_are_read_and_drawn_and_a_diverged_one_does_not_flatten_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_DRAWN", 10)
    losses = [*(2 + index / 100 for index in range(28)), 1e6, math.nan]
    runs = [entrant(MadeUpRun(tmp_path / str(at)).curve("loss", loss, points=4)) for at, loss in enumerate(losses)]
    found = rank(runs)
    whole = page.comparison(found)["charts"][0]
    assert (len(whole.paths), len(whole.faint)) == (7, 3)
    assert sum("curves" in vars(run) for run in runs) < 20
    for some in (runs, runs[-4:]):
        monkeypatch.setattr(page, "MOST_DRAWN", 100)
        assert max(float(label) for _, label in page.comparison(rank(some))["charts"][0].y_ticks) < 3
