"""What finetune-llm reads, and which of its tokens it learns."""

import json
import re
from collections import Counter
from itertools import pairwise

import pytest

from tests.workloads.llm_rig import TEMPLATE, new_tokenizer, questions, write_rows
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM

PAIRS = [("Größe, bitte?", 'Say "M";\nor L'), ("2 + 2", "4")]
CHATS = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in PAIRS]
CSV = 'prompt,completion\n"Größe, bitte?","Say ""M"";\nor L"\n2 + 2,4\n'
SEMICOLONS = 'prompt;completion\nGröße, bitte?;"Say ""M"";\nor L"\n2 + 2;4\n'
LONG_CHAT = [{"role": "system", "content": "Be brief"}, *CHATS[0], *CHATS[1], {"role": "user", "content": "Thanks"}]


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


@pytest.fixture
def tokenizer():
    return new_tokenizer()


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
        ("a.jsonl", '{"messages": [{"role": "human", "content": "Hi"}]}', "Line 1 of FILE has the role 'human'"),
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
        ("a.parquet", b"PAR1", "FILE is not JSON lines or CSV"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(llm, tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SystemExit, match=re.escape(complaint.replace("FILE", str(tmp_path / name)))):
        llm.examples.read_examples(str(tmp_path / name))


def test_data_past_the_limit_is_refused_unread(llm, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(SystemExit, match=r"holds 2\.0 GiB, and the limit is 1 GiB"):
        llm.examples.read_examples(str(tmp_path))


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
        write_rows(tmp_path / name, questions(count))
    train, val = llm.examples.read_examples(str(tmp_path))
    assert (len(train), len(val)) == counts
    assert not {example.place for example in train} & {example.place for example in val}


def learnt(llm, tokenizer, *rows, max_length=200, counts=None):
    """Each example, with brackets around the runs of tokens that have a loss."""
    examples = [llm.examples.parse(f"Line {number}", row) for number, row in enumerate(rows, start=1)]
    tokens = llm.tokens.encode(examples, tokenizer, max_length, Counter() if counts is None else counts)
    texts = []
    for ids, is_answer in map(tokens.__getitem__, range(len(tokens))):
        ends = [0, *(at for at in range(1, len(ids)) if is_answer[at] != is_answer[at - 1]), len(ids)]
        runs = [tokenizer.decode(ids[start:end].tolist()) for start, end in pairwise(ends)]
        texts.append("".join(f"[{run}]" if number % 2 else run for number, run in enumerate(runs)))
    return texts


def test_only_the_answers_have_a_loss(llm, tokenizer):
    with_context = {"instruction": "Add", "input": "2, 2", "output": {"sum": 4}}
    assert learnt(llm, tokenizer, {"messages": LONG_CHAT}, with_context, {"text": "Zinc"}) == [
        '<system>Be brief<end><user>Größe, bitte?<end><assistant>[Say "M";\nor L<end>]'
        "<user>2 + 2<end><assistant>[4<end>]",
        '<user>Add\n\n2, 2<end><assistant>[{"sum": 4}<end>]',
        "Z[inc<end>]",
    ]


def test_an_answer_that_the_template_later_rewrites_is_learnt_as_it_is_first_written(llm, tokenizer):
    tokenizer.chat_template = TEMPLATE.replace(
        "{{ m.content", "{{ 'Hm. ' * (loop.last and m.role[0] == 'a') + m.content"
    )
    assert learnt(llm, tokenizer, {"messages": CHATS[1] * 2}) == [
        "<user>2 + 2<end><assistant>[Hm. 4<end>]",
        "<user>2 + 2<end><assistant>4<end><user>2 + 2<end><assistant>[Hm. 4<end>]",
    ]


def test_a_chat_that_the_template_refuses_is_named(llm, tokenizer):
    tokenizer.chat_template = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + TEMPLATE
    with pytest.raises(SystemExit, match="Line 2 does not fit the model's chat template: No system role"):
        learnt(llm, tokenizer, {"messages": CHATS[0]}, {"messages": LONG_CHAT})


def test_a_model_with_no_template_takes_pairs_but_no_longer_chats(llm, tokenizer):
    tokenizer.chat_template = None
    assert learnt(llm, tokenizer, {"prompt": "2 + 2", "completion": "4"}) == ["2 + 2\n[4<end>]"]
    with pytest.raises(SystemExit, match="Line 1 is a chat, and the model has no chat template"):
        learnt(llm, tokenizer, {"messages": LONG_CHAT})


def test_long_examples_are_cut_or_left_out_and_counted(llm, tokenizer):
    counts, rows = (
        Counter(),
        [{"prompt": "1" * ask, "completion": "2" * answer} for ask, answer in ((1, 3), (1, 9), (9, 1))],
    )
    texts = learnt(llm, tokenizer, *rows, max_length=8, counts=counts)
    assert texts == ["<user>1<end><assistant>[222<end>]", "<user>1<end><assistant>[2222]"]
    assert counts == {"truncated": 1, "left_out": 1}
    with pytest.raises(SystemExit, match=r"No answer begins within 8 tokens.*Raise MAX_LENGTH"):
        learnt(llm, tokenizer, rows[2], max_length=8)
