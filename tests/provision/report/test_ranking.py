"""`fab compare`, on folders in runs/ with no cluster."""

import json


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
    page = (project.folder / "runs/compare.html").read_text()
    assert page.count("<path") == 5 and "LR=&lt;b&gt;" in page and "LR=<b>" not in page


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
