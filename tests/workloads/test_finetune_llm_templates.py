"""Which tokens finetune-llm learns: what the user wrote, all of it and no more, whatever the chat template does."""

import json
from collections import Counter

import pytest

from tests.rig import SHARED
from tests.workloads.llm_rig import TEMPLATE, learnt, new_tokenizer
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief"}
CHATS = [[user("Größe, bitte?"), assistant('Say "M";\nor L')], [user("2 + 2"), assistant("4")]]
LONG_CHAT = [SYSTEM, *CHATS[0], *CHATS[1], user("Thanks")]
ARGUMENTS = '{"place": "Köln \\"Hbf\\""}'
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
SAMPLES = SHARED / "samples" / "chats"


def with_calls(arguments):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} " + arguments + "{% endfor %}"
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}"
    return tools + TEMPLATE.replace("{{ m.content }}", "{{ m.content or '' }}" + calls)


# These do what the templates of Mistral and of DeepSeek-R1's distillations do.
SYSTEM_IN_THE_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}(INST)"
    "{{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' }}{{ m.content }}(/INST)"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
DROPS_REASONING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_REASONING = DROPS_REASONING.replace("<assistant>", "<assistant><think>{{ '\\n' }}")


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


@pytest.fixture
def tokenizer():
    return new_tokenizer()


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


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"training": "false"}, {"loss": False}, {"masked": True}],
)
def test_an_answer_that_is_marked_is_only_context(llm, tokenizer, mark):
    in_parts = assistant([{"type": "text", "text": "5", **mark}])
    rows = [
        {"messages": [user("2 + 2"), bad, user("No"), assistant("4")]} for bad in (assistant("5", **mark), in_parts)
    ]
    expected = "<user>2 + 2<end><assistant>5<end><user>No<end><assistant>[4<end>]"
    assert learnt(llm, tokenizer, *rows) == [expected] * 2


@pytest.mark.parametrize("mark", [{"weight": 0.5}, {"train_detail": [{"begin_offset": 0, "train": False}]}])
def test_an_answer_cannot_be_half_learnt(llm, tokenizer, mark):
    with pytest.raises(SystemExit, match=f"Line 1 has an answer with {next(iter(mark))}"):
        learnt(llm, tokenizer, {"messages": [user("2 + 2"), assistant("4", **mark)]})


def test_answers_within_a_prompt_are_context_and_an_alpaca_history_is_learnt(llm, tokenizer):
    halves = {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}
    alpaca = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    greeted = {"system": "s", "messages": [assistant("b"), user("c"), assistant("d")]}
    assert learnt(llm, tokenizer, halves, alpaca, greeted) == [
        "<user>a<end><assistant>b<end><user>c<end><assistant>[d<end>]",
        "<user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]",
        "<system>s<end><assistant>b<end><user>c<end><assistant>[d<end>]",
    ]


@pytest.mark.parametrize(
    "written",
    ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}", "{{ '' + c.function.arguments }}"],
    ids=["encoded", "printed", "joined"],
)
@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "function_call": CALL["function"]},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL["function"])}]},
        {"from": "function_call", "value": json.dumps({"name": "look", "arguments": json.loads(ARGUMENTS)})},
    ],
)
def test_the_arguments_of_a_call_are_learnt_as_json_once(llm, tokenizer, written, turn):
    tokenizer.chat_template = with_calls(written)
    expected = f"<user>Where?<end><assistant>[look {ARGUMENTS}<end>]"
    assert learnt(llm, tokenizer, {"messages": [user("Where?"), turn]}) == [expected]


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (TEMPLATE, {"messages": [user("Look"), assistant("", tool_calls=[CALL])]}, "the tool call of message 2"),
        (TEMPLATE, {"messages": CHATS[1], "tools": [{"name": "look"}]}, "the tools"),
        (with_calls(""), {"messages": [user("Go"), assistant("", tool_calls=[CALL])]}, "the arguments"),
        (TEMPLATE, {"messages": [user("2 + 2"), assistant("4", reasoning="Count")]}, "the reasoning of message 2"),
        (
            TEMPLATE.replace("messages", "messages if m.role != 'system'"),
            {"messages": LONG_CHAT},
            "the text of message 1",
        ),
    ],
)
def test_what_a_template_leaves_out_stops_the_run(llm, tokenizer, template, row, lost):
    tokenizer.chat_template = template
    with pytest.raises(SystemExit, match=f"Line 1 would not be learnt as it is written.*leaves out {lost}"):
        learnt(llm, tokenizer, row)


def test_a_system_message_that_only_a_prompt_gets_is_kept(llm, tokenizer):
    tokenizer.chat_template = SYSTEM_IN_THE_LAST_TURN
    assert learnt(llm, tokenizer, {"messages": [SYSTEM, user("a"), assistant("b"), user("c"), assistant("d")]}) == [
        "(INST)Be brief: a(/INST)[b<end>]",
        "(INST)a(/INST)b<end>(INST)Be brief: c(/INST)[d<end>]",
    ]


@pytest.mark.parametrize(
    "turn",
    [
        assistant("<think>\nCount.\n</think>\n\n4"),
        assistant("4", reasoning_content="Count."),
        assistant([{"type": "reasoning", "value": "Count."}, {"type": "text", "value": "4"}]),
    ],
)
@pytest.mark.parametrize(("template", "opening"), [(DROPS_REASONING, "[<think>\n"), (OPENS_REASONING, "<think>\n[")])
def test_reasoning_that_the_template_drops_is_learnt(llm, tokenizer, template, opening, turn):
    tokenizer.chat_template = template
    expected = f"<user>2 + 2<end><assistant>{opening}Count.\n</think>\n\n4<end>]"
    assert learnt(llm, tokenizer, {"messages": [user("2 + 2"), turn]}) == [expected]


def test_an_answer_with_no_reasoning_closes_what_the_prompt_opens(llm, tokenizer):
    tokenizer.chat_template = OPENS_REASONING
    assert learnt(llm, tokenizer, {"messages": [user("Bold"), assistant("<b>")]}) == [
        "<user>Bold<end><assistant><think>\n[\n</think>\n\n<b><end>]"
    ]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples of chats")
@pytest.mark.parametrize("name", ["content-parts.jsonl", "reasoning-tools.jsonl", "sharegpt-tools.json"])
def test_real_chats_have_a_loss_on_each_answer_and_on_nothing_else(llm, tokenizer, name):
    tokenizer.chat_template = with_calls("{{ c.function.arguments | tojson }}") + "{# </think> #}"
    for example in llm.examples.read_file(SAMPLES / name):
        answers = [text[start:end] for text, spans in llm.template.render(example, tokenizer) for start, end in spans]
        turns = [message for message in example.content if message["role"] == "assistant"]
        for answer, turn in zip(answers, turns, strict=True):
            assert answer.count("<end>") == 1 and "<user>" not in answer and '{\\"' not in answer
            assert turn["content"] in answer and turn.get("reasoning_content", "") in answer


def pairs(*lengths):
    return [{"prompt": "1" * ask, "completion": "2" * answer} for ask, answer in lengths]


def test_max_length_cuts_examples_but_leaves_out_only_a_trace(llm, tokenizer):
    counts, limit = Counter(), llm.tokens.Limit(8, asked=True)
    texts = learnt(llm, tokenizer, *pairs((1, 9), (9, 1), *[(1, 3)] * 98), limit=limit, counts=counts)
    assert texts[:2] == ["<user>1<end><assistant>[2222]", "<user>1<end><assistant>[222<end>]"]
    assert counts == {"truncated": 1, "left_out": 1}
    with pytest.raises(SystemExit, match=r"1 of 2 examples have no answer within the 8 tokens of MAX_LENGTH.*Line 2"):
        learnt(llm, tokenizer, *pairs((1, 3), (9, 1)), limit=limit)


def test_examples_that_the_model_cannot_take_are_refused(llm, tokenizer):
    with pytest.raises(SystemExit, match=r"1 of 2 examples are longer than the 8 tokens.*Line 2 has 14.*MAX_LENGTH=8"):
        learnt(llm, tokenizer, *pairs((1, 3), (1, 9)), limit=llm.tokens.Limit(8))


def test_plain_text_goes_on_in_further_pieces(llm, tokenizer):
    texts = learnt(llm, tokenizer, {"text": "0123456789"}, limit=llm.tokens.Limit(5))
    assert texts == ["0[1234]", "4[5678]", "8[9<end>]"]
