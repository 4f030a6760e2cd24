"""`fab compare`, on folders in runs/ with no cluster."""

import json
import math

import pytest

from gpuherd.provision.report import page
from gpuherd.provision.report.folders import read_job
from gpuherd.provision.report.ranking import Entrant, rank
from gpuherd.provision.report.run import last_value
from gpuherd.provision.tasks.views import console
from tests.made_up_runs import MadeUpRun, concurrent


def save(project, number, values, files, state="succeeded", **more):
    job = {"version": 1, "id": f"20260101-0000{number:02}-0000", "workload": "w", "state": state, "nodes": ["node0"]}
    job |= {"attempts": [], "submitted": number, "seconds": 60, "hourly_usd": 6, "cost_usd": 0.1, "command": "go"}
    folder = project.folder / "runs" / job["id"]
    (folder / "node0/outputs").mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps({**job, "vars": {"SAME": "x", **values}, **more}))
    for path, text in files.items():
        (folder / "node0" / path).write_text(text)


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
    assert "better low or high" in project.refused("fab", "compare", "--metric", "odd")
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


ROWS = [(step, 1 / step) for step in range(1, 501)]
LOGS = {
    "csv": ("outputs/log.csv", "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in ROWS), 1 / 500),
    "json lines": ("outputs/log.jsonl", "".join(f'{{"step": {s}, "loss": {loss}}}\n' for s, loss in ROWS), 1 / 500),
    "printed": ("log.txt", "".join(f"step {step}: loss {loss}\n" for step, loss in ROWS), 1 / 500),
    "not logged near the end": (
        "outputs/log.jsonl",
        '{"step": 0, "loss": 9}\n{"step": 1, "loss": 8}\n' + '{"step": 2, "lr": 1}\n' * 500,
        None,
    ),
}


@pytest.mark.parametrize(("path", "text", "expected"), LOGS.values(), ids=LOGS)
def test_the_end_of_a_text_log_gives_its_last_value_or_none(tmp_path, path, text, expected):
    (tmp_path / "outputs").mkdir()
    (tmp_path / path).write_text(text)
    assert last_value(tmp_path, "loss", {"loss": "loss ([0-9.]+)"} if path == "log.txt" else {}) == expected


def test_the_end_of_an_event_file_gives_the_last_value_of_that_very_tag(tmp_path):
    run = MadeUpRun(tmp_path / "job").curve("loss", lambda share: 3 - share).curve("loss/other", 7)
    node = run.folder / "node0"
    assert [last_value(node, tag, {}) for tag in ("loss", "loss/other", "los")] == [2, 7, None]
    run.curve("loss", 1, folder="outputs/again", during=(1, 2))
    assert last_value(node, "loss", {}) is None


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


def test_a_long_table_is_aligned_like_a_short_one(capsys):
    rows = [["a", "日本", None, "[b]"], ["long", "x", 3, "y"]]
    console.print_table(["One", "Two", "Three", "Four"], rows)
    short = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    console.print_table(["One", "Two", "Three", "Four"], [*rows * 100, ["", "", "", "two\nlines\x1b"]])
    long = capsys.readouterr().out.splitlines()
    assert long[:3] == short and long[-1].endswith("two lines?")
