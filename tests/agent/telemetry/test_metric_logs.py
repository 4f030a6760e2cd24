"""Curves from text. The files in written_by/ come from the real libraries."""

import json
import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.agent.jobs import log_tail
from gpuherd.agent.telemetry import metric_logs
from gpuherd.agent.telemetry.run_reader import Reader

REAL = Path(__file__).with_name("written_by")
TOLD = {name.split()[0]: value for name, value in json.loads((REAL / "told.json").read_text()).items()}


def found_by(reader):
    curves = reader.runs()[-1].curves
    return {name: (list(each.series.steps), list(each.series.values)) for name, each in curves.items()}, reader.problems


def read(folder, files, succeeded=False, **options):
    for number, (path, content) in enumerate(files.items()):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(folder / path, (number, number))
    reader = Reader({}, **options)
    reader.update({f"outputs/{path}": str(folder / path) for path in files}, "", [], succeeded)
    return found_by(reader)


def printed(folder, text, **patterns):
    (folder / "log.txt").write_text(text)
    reader = Reader(patterns)
    reader.update({}, str(folder / "log.txt"), [], False)
    return found_by(reader)


@pytest.mark.parametrize(
    ("library", "file", "train", "held_out"),
    [
        ("lightning", "metrics.csv", ("train_loss", range(1, 36, 2)), ("val_loss", range(5, 36, 6))),
        ("keras", "training.log", ("loss", range(20)), ("val_loss", range(20))),
        ("transformers", "trainer_state.json", ("loss", range(2, 37, 2)), ("eval_loss", (12, 24, 36))),
    ],
)
def test_what_the_real_libraries_wrote(tmp_path, library, file, train, held_out):
    found, problems = read(tmp_path, {file: (REAL / file).read_bytes()})
    assert [found[tag][0] for tag, _ in (train, held_out)] == [list(train[1]), list(held_out[1])]
    assert (found[held_out[0]][1][-1], problems) == (pytest.approx(TOLD[library]), [])


@pytest.mark.parametrize(
    "content",
    [
        "step,loss\n1,2.5\n2,1.25\n",
        "\ufeffStep, loss \r\n1, 2.5\r\n\r\n2, 1.25\r\n,\r\n",
        "sep=;\nstep;loss\n1;2,5\n2;1,25E+00\n",
        "step\tloss\r\n1\t2.5\r\n2\t1.25\r\n".encode("utf-16"),
        'My run\n\n"step","loss",""\n"1","2.5",\n"2","1.25",\n',
        "step,loss,rank\n1,2.5,0\n2,1.25,0\n1,2.5,1\n2,1.25,1\n",
        "step,loss\n1,2.5\n2,9\nstep,loss\n2,1.25\n",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved_and_a_step_counts_once(tmp_path, content):
    assert read(tmp_path, {"log.csv": content}) == ({"loss": ([1, 2], [2.5, 1.25])}, [])


def test_half_written_lines_are_named_and_nan_is_kept(tmp_path):
    found, problems = read(
        tmp_path, {"a.csv": "step,a\n1,nan\n2,0.1", "b.jsonl": '{"step": 1, "b": NaN}\n{"step": 2, "b": 0.'}
    )
    assert all(steps == [1] and math.isnan(values[0]) for steps, values in found.values()) and len(found) == 2
    assert "last line of outputs/a.csv" in problems[0] and "last line of outputs/b.jsonl" in problems[1]
    assert "no whole JSON object" in read(tmp_path, {"b.jsonl": '{"step": 1, "b": 1}\n{"st\n'})[1][0]
    assert "trainer_state.json cannot be read" in read(tmp_path, {"trainer_state.json": '{"log_history": [{'})[1][0]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "step,loss\n1,2\n2,0.1"), ("a.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "loss": 0.1}')],
)
def test_a_job_that_succeeded_has_written_its_last_row_whole(tmp_path, name, text):
    assert read(tmp_path, {name: text}, succeeded=True) == ({"loss": ([1, 2], [2, 0.1])}, [])


@pytest.mark.parametrize(
    "content",
    [
        "epoch,phase,loss\n1,train,3\n1,val,4\n2,train,2\n2,val,5\n",
        "step,metric,value\n1,train/loss,3\n1,val/loss,4\n2,train/loss,2\n2,val/loss,5\n",
        "".join(
            json.dumps({"mode": mode, "epoch": epoch, "iter": 20, "loss": loss, "best": True}) + "\n"
            for epoch, mode, loss in [(1, "train", 3), (1, "val", 4), (2, "train", 2), (2, "val", 5)]
        ),
    ],
)
def test_a_column_can_say_which_data_a_row_is_of(tmp_path, content):
    assert read(tmp_path, {"run.log": "", "train.log": content}) == (
        {"train/loss": ([1, 2], [3, 2]), "val/loss": ([1, 2], [4, 5])},
        [],
    )


def test_nested_values_and_the_head_of_cocos_list_are_read_but_not_a_list_by_class(tmp_path):
    row = {"epoch": 3, "val": {"f1": 0.5}, "test_coco_eval_bbox": [0.4, 0.6], "val_iou": [0.9, 0.1]}
    found, _ = read(tmp_path, {"log.txt": json.dumps(row) + "\n"})
    assert found == {"val.f1": ([3], [0.5]), "test_coco_eval_bbox": ([3], [0.4])}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("0,10,1 0,20,2 0,30,3 0,10,4 0,20,5", ([10, 20], [4, 5])),
        ("0,10,1 1,20,2 2,30,3 1,20,4", ([10, 20], [1, 4])),
        ("0,1,1 0,2,2 1,1,3 1,2,4 2,1,5 1,1,6", ([1, 2, 3], [1, 2, 6])),
        ("0,1,1 0,2,2 1,1,3 1,2,4 0,2,5", ([1, 2], [1, 5])),
        ("0,1,1 0,2,2 ,,1.5", ([1, 2], [1, 2])),
    ],
)
def test_a_new_attempt_replaces_the_steps_from_where_it_began(tmp_path, rows, expected):
    assert read(tmp_path, {"log.csv": "\n".join(["epoch,step,loss", *rows.split(), ""])})[0] == {"loss": expected}


GROWING = {
    "log.csv": "Run\r\nstep;loss;näme\r\n1;3;\r\n2;2;7\r\n3;1;\r\n2;5;\r\n".encode("utf-16"),
    "log.jsonl": b'{"env": "x"}\n' + b"".join(b'{"step": %d, "loss": %d}\n' % pair for pair in [(1, 3), (2, 5)]),
}


@given(st.sampled_from(list(GROWING)), st.lists(st.integers(4, 110)))
def test_a_file_that_is_read_as_it_grows_gives_what_it_gives_at_once(tmp_path_factory, name, sizes):
    path, reader = tmp_path_factory.getbasetemp() / name, Reader({})
    for size in [*sorted(sizes), None]:
        path.write_bytes(GROWING[name][:size])
        reader.update({f"outputs/{name}": str(path)}, "", [], False)
    found, problems = found_by(reader)
    assert (found["loss"], problems) == (([1, 2], [3, 5]), [])


def test_a_look_reads_only_what_is_new_unless_the_file_was_written_anew(tmp_path):
    path, reader = tmp_path / "metrics.csv", Reader({})

    def look(text):
        path.write_text(text)
        reader.update({"outputs/metrics.csv": str(path)}, "", [], False)
        return found_by(reader)[0]

    rows = "".join(f"{step},1\n" for step in range(1000))
    look(f"step,loss\n{rows}")
    changed = rows.replace("\n500,1", "\n500,9")
    assert look(f"step,loss\n{changed}1000,2\n")["loss"][1] == [1] * 1000 + [2]
    assert look("step,loss,val_loss\n" + changed.replace("\n", ",4\n"))["loss"][1][499:502] == [1, 9, 1]


def test_thousands_in_a_step_a_json_list_and_a_cell_that_is_no_number(tmp_path):
    files = {
        "a.csv": 'step,a\n"1,200",1\n',
        "b.csv": "step;b\n1.200;1\n",
        "history.json": '[\n {"step": 1200, "c": 1}]',
    }
    assert read(tmp_path, files) == (dict.fromkeys("abc", ([1200], [1])), [])
    assert "'#DIV/0!' under loss" in read(tmp_path, {"a.csv": "step,loss\n1,2\n2,#DIV/0!\n"})[1][0]


def test_only_logs_are_read_and_only_the_trainers_last_state(tmp_path):
    def state(last):
        return json.dumps({"log_history": [{"step": step, "loss": 1 / step} for step in range(1, last + 1)]})

    files = {"predictions.csv": "id,score\n1,0.5\n", "data.jsonl": '{"text": "a", "id": 1}\n' * 2}
    files |= {"out/checkpoint-9/trainer_state.json": state(1), "out/checkpoint-10/trainer_state.json": state(2)}
    assert read(tmp_path, files) == ({"loss": ([1, 2], [1, 0.5])}, [])


def test_steps_that_begin_anew_in_each_epoch_and_the_end_of_a_long_file(tmp_path):
    assert read(tmp_path, {"log.csv": "epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n"})[0] == {"loss": ([1, 2, 3], [4, 3, 2])}
    found, problems = read(tmp_path, {"log.csv": "step,loss\n" + "".join(f"{n},1\n" for n in range(1000))}, limit=100)
    assert found["loss"][0] == list(range(984, 1000)) and "Only the last" in problems[0]


def test_printed_lines_of_many_ranks(tmp_path):
    text = (
        "step 0: train loss 4.28, val loss 4.27\n"
        + "iter 10: loss 2.31, time 5ms\n" * 4
        + "iter 1,020: loss nan\riter 1030: loss 2."
    )
    found, problems = printed(tmp_path, text, loss=r"iter \S+ loss (\S+)", val_loss=r"val loss ([\d.]+)")
    assert (found["loss"][0], found["loss"][1][0], found["val_loss"], problems) == ([10, 1020], 2.31, ([0], [4.27]), [])
    assert printed(tmp_path, "loss=3\nloss=3\nloss=2\n", loss=r"=(\d)")[0] == {"loss": ([1, 2], [3, 2])}


def test_a_simple_pattern_misses_no_nan_or_exponent_and_takes_no_validation_loss(tmp_path):
    text = "iter 1: loss 1.852e-05\niter 1: val loss 3\niter 2: loss nan, information\n"
    (steps, values), held_out = printed(tmp_path, text, loss="loss ([0-9.]+)", val_loss="val loss ([0-9.]+)")[
        0
    ].values()
    assert (steps, values[0], math.isnan(values[1]), held_out) == ([1, 2], 1.852e-05, True, ([1], [3]))


def test_a_slow_invalid_or_fruitless_pattern_is_named_and_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(metric_logs, "_PATTERN_SECONDS", 0.2)
    found, problems = printed(
        tmp_path, "a" * 60 + "!\nloss 2\n", slow=r"(a+)+$", bad="(", none="x(y)", loss=r"loss (\d)"
    )
    assert found == {"loss": ([1], [2])}
    assert ["too slow" in problems[0], "for bad" in problems[1], "finds no number" in problems[2]] == [True] * 3


@given(
    st.sampled_from(["log.csv", "log.jsonl", "trainer_state.json"]),
    st.lists(st.sampled_from([*'{}[]",;:\n\r\t\0e-9', "step", "loss", "log_history", "nan", "1e999"])),
)
def test_any_text_gives_curves_or_a_named_problem(tmp_path_factory, name, pieces):
    found, _ = read(tmp_path_factory.getbasetemp(), {name: "".join(pieces)})
    assert all(len(steps) == len(values) > 0 for steps, values in found.values())


@given(st.lists(st.sampled_from([b"\n", b"ab", b"x" * 9000]), max_size=40).map(b"".join), st.integers(0, 12))
def test_a_logs_tail_is_its_last_lines(data, lines):
    wanted = b"".join(data.splitlines(keepends=True)[-lines:] if lines else [])[-(lines << 16) :]
    assert data[log_tail.offset(len(data), lines, lambda at, length: data[at : at + length]) :] == wanted
