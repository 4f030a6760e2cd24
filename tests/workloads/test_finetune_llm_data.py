"""What finetune-llm reads, and which rows it holds out."""

import io
import json
import re

import pyarrow
import pytest
from pyarrow import parquet

from tests.workloads.llm_rig import hub, questions, write_rows
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM

PAIRS = [("Größe, bitte?", 'Say "M";\nor L'), ("2 + 2", "4")]
CHATS = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in PAIRS]
CSV = 'prompt,completion\n"Größe, bitte?","Say ""M"";\nor L"\n2 + 2,4\n'
SEMICOLONS = 'prompt;completion\nGröße, bitte?;"Say ""M"";\nor L"\n2 + 2;4\n'


def lines(*names):
    return "".join(json.dumps(dict(zip(names, pair, strict=True)), ensure_ascii=False) + "\n" for pair in PAIRS)


JSONL = lines("prompt", "completion")
SAVED_AS = {
    "clean.jsonl": JSONL,
    "mark, CRLF and blank lines.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined files.jsonl": JSONL.replace("{", "\ufeff{"),
    "a number.jsonl": JSONL.replace('"4"', "4"),
    "other names.JSONL": lines("Question", "Answer"),
    "alpaca.json": json.dumps([{"instruction": ask, "input": "", "output": answer} for ask, answer in PAIRS], indent=2),
    "chats.jsonl": "\n".join(json.dumps({"id": 7, "messages": chat}) for chat in CHATS),
    "halves of chats.jsonl": "\n".join(json.dumps({"prompt": chat[:1], "completion": chat[1:]}) for chat in CHATS),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]}
            for ask, answer in PAIRS
        ]
    ),
    "clean.csv": CSV,
    "excel.csv": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";\r\n;\r\n",
    "titled.csv": "Our questions, 2026\n\n" + CSV.replace("prompt,completion", " Prompt , COMPLETION ,"),
    "tabs.tsv": SEMICOLONS.replace("t;", "t\t").replace("?;", "?\t").replace("2;", "2\t"),
    "typed.csv": CSV.replace("t,c", "t, c").replace('","', '", "').replace("2,4", "2, 4"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "repeated header.csv": CSV.replace("2 + 2", "prompt,completion\n2 + 2"),
    "chats.csv": "messages\n" + "".join('"' + json.dumps(chat).replace('"', '""') + '"\n' for chat in CHATS),
}


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_like_a_clean_one(llm, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_AS[name].encode())
    assert [example.content for example in llm.examples.read_file(tmp_path / name)] == CHATS


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "cut', "Line 4 of FILE does not begin valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": "b"\n' + JSONL, "Line 3 of FILE does not begin valid JSON"),
        ("a.jsonl", JSONL + '"text"', "Line 3 of FILE is not a JSON object"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": " "}', "Line 3 of FILE has an empty completion"),
        ("a.jsonl", '{"prompt": "a", "completion": NaN}', "Line 1 of FILE has values for prompt only"),
        ("a.jsonl", r'{"text": "\ud83d"}', "Line 1 of FILE has half of a Unicode character"),
        ("a.jsonl", '{"messages": [{"role": "cook", "content": "Hi"}]}', "Line 1 of FILE has the role 'cook'"),
        ("a.jsonl", json.dumps({"messages": CHATS[0][:1]}), "Line 1 of FILE has no prompt with an answer"),
        ("a.jsonl", '{"messages": {"role": "user"}}', "Line 1 of FILE has messages that are not a list"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "more than text in message 1"),
        ("a.jsonl", "\n", "FILE holds no examples"),
        ("a.csv", CSV + "one, two,three\n", "Line 5 of FILE is not valid CSV: it has 3 cells under 2 headings"),
        ("a.csv", CSV + 'a,"never closed\nb,c\n', "Line 5 of FILE is not valid CSV"),
        ("a.csv", CSV + "alone\n", "Line 5 of FILE has values for prompt only"),
        ("a.csv", "english,german\nyes,ja\n", "FILE has no header with the columns of an example"),
        ("a.csv", "text,Text\na,b\n", "names the column text twice"),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "Line 2 of FILE has messages that are not JSON"),
        ("a.csv", CSV.encode("cp1252"), "Line 2 of FILE is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "Line 1 of FILE is not UTF-8"),
        ("a.parquet", b"PAR1", "FILE is not a whole Parquet file"),
        ("a.xlsx", b"PK", "FILE is not JSON lines, CSV or Parquet"),
        ("a.jsonl", JSONL.splitlines(keepends=True)[0] * 5, "FILE has one example"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(llm, tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit, match=re.escape(complaint.replace("FILE", str(tmp_path / name)))):
        llm.splits.for_training(str(tmp_path / name))


def test_data_past_the_limit_is_refused_unread(llm, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(SystemExit, match=r"holds 2\.0 GiB, and the limit is 1 GiB"):
        llm.splits.for_training(str(tmp_path))


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        ({"train.jsonl": 9, "val.jsonl": 2, "test.jsonl": 4, ".backup/train.jsonl": 1}, (9, 2)),
        ({"a.jsonl": 9, "b.jsonl": 3, "test/part-0.jsonl": 4}, (12, 4)),
        ({"medieval.jsonl": 400}, (380, 20)),
        ({"two.jsonl": 2}, (1, 1)),
    ],
)
def test_names_decide_what_is_held_out(llm, tmp_path, files, counts):
    for name, count in files.items():
        write_rows(tmp_path / name, questions(count, first=1000 * count))
    splits = llm.splits.for_training(str(tmp_path))
    train, val = splits.train, splits.val
    assert (len(train), len(val)) == counts
    assert not {example.place for example in train} & {example.place for example in val}


def test_the_copies_of_a_row_are_all_trained_on_or_all_held_out(llm, tmp_path):
    rows = questions(60) * 3
    rows[-60:] = [{"prompt": " " + row["prompt"].upper(), "completion": row["completion"]} for row in rows[-60:]]
    splits = llm.splits.for_training(str(write_rows(tmp_path / "a.jsonl", rows)))
    train, val = (
        {each.content[0]["content"].split(".")[0].strip() for each in part} for part in (splits.train, splits.val)
    )
    assert (len(splits.train), len(splits.val), train & val) == (168, 12, set())


def test_a_validation_file_loses_the_rows_that_are_trained_on(llm, tmp_path):
    write_rows(tmp_path / "train.jsonl", questions(20))
    write_rows(tmp_path / "val.jsonl", questions(25)[15:])
    splits = llm.splits.for_training(str(tmp_path))
    assert (len(splits.train), len(splits.val), splits.leaked) == (20, 5, 5)
    write_rows(tmp_path / "val.jsonl", questions(3))
    with pytest.raises(SystemExit, match=r"Line 1 of .*val\.jsonl is trained on"):
        llm.splits.for_training(str(tmp_path))


def test_the_demo_keeps_the_fingerprint_that_released_checkpoints_hold(llm):
    assert llm.splits.for_training("demo").fingerprint == "f4b7df392db1c83b"


@pytest.mark.parametrize("mark", [{"weight": 0}, {"label": False}, {"kto_tag": "False"}, {"train": False}])
def test_a_row_that_is_marked_is_neither_trained_nor_validated_on(llm, tmp_path, mark):
    rows = [row | mark for row in questions(5, first=100)] + [row | {"label": 0, "weight": 70} for row in questions(10)]
    splits = llm.splits.for_training(str(write_rows(tmp_path / "a.jsonl", rows)))
    assert (len(splits.train), len(splits.val), splits.marked) == (8, 2, 5)


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def test_parquet_reads_like_json(llm, tmp_path):
    def calling(arguments):
        call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
        return {"messages": [CHATS[1][0], {"role": "assistant", "tool_calls": [call]}]}

    rows = [{"messages": CHATS[0]}, calling({"up": 1}), calling({"down": "far"})]
    (tmp_path / "a.parquet").write_bytes(as_parquet(rows))
    ours, plain = map(llm.examples.read_file, (tmp_path / "a.parquet", write_rows(tmp_path / "a.jsonl", rows)))
    assert [each.content for each in ours] == [each.content for each in plain]
    assert ours[2].place == f"Row 3 of {tmp_path / 'a.parquet'}"


def test_a_packed_file_in_a_folder_is_not_passed_over(llm, tmp_path):
    write_rows(tmp_path / "a.jsonl", questions(9))
    (tmp_path / "b.jsonl.gz").touch()
    with pytest.raises(SystemExit, match=r"b\.jsonl\.gz in .* Unpack it"):
        llm.splits.for_training(str(tmp_path))


def subset(name):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "validation", "test")]
    return {"config_name": name, "data_files": files}


def test_a_data_set_on_the_hub_gives_the_splits_of_one_subset(llm, monkeypatch):
    counts = {"easy/train-0": 9, "easy/validation-0": 2, "easy/test-0": 3, "hard/train-0": 4}
    files = {f"{name}.parquet": as_parquet(questions(count, first=10 * count)) for name, count in counts.items()}
    data_sets = {
        "lab/both": ({"configs": [subset("easy"), subset("hard")]}, files),
        "lab/plain": ({}, {"README.md": b"Hello", "rows.parquet": as_parquet(questions(10))}),
    }
    with hub(monkeypatch, data_sets) as fetched:
        splits = llm.splits.for_training("lab/both:easy")
        assert (len(splits.train), len(splits.val)) == (9, 2)
        assert set(fetched) == {"easy/train-0.parquet", "easy/validation-0.parquet"}
        assert len(llm.splits.for_training("lab/plain").train) == 8
        for name, complaint in {
            "lab/both": "several subsets. Set DATA to: lab/both:easy, lab/both:hard",
            "lab/gated": "gated.*--secret HF_TOKEN",
            "lab/typo": "neither on this node nor a public data set",
            "lab/typo.jsonl": "which is not on this node",
        }.items():
            with pytest.raises(SystemExit, match=complaint):
                llm.splits.for_training(name)
