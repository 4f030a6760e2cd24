"""finetune-llm as users run it, and its packed, tuned step against one example at a time."""

import copy
import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.workloads.llm_rig import (
    COLOURS,
    GPT2,
    PUBLIC_MODEL,
    SHAPE,
    WIDE,
    answer,
    architecture,
    hub,
    loss_one_at_a_time,
    questions,
    write_model,
    write_rows,
)
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import (
    LLM,
    TOLERANCE,
    Nodes,
    curves,
    distance,
    gradients,
    iterations,
    new_trainer,
    settings,
    small_llama,
    step,
    train,
    train_with_a_break,
)


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def given_values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my things")
    data = write_rows(folder / "colours.jsonl", questions())
    return {"MODEL": write_model(folder / "model"), "DATA": data, "MAX_LENGTH": 64, "LR": 0.01, "BATCH_TOKENS": 256}


def test_a_resumed_run_repeats_an_unbroken_one_and_plain_peft_loads_its_adapter(llm, given_values, tmp_path):
    metrics = train(llm, tmp_path / "whole", STEPS=60, **given_values)
    resumed = train_with_a_break(llm, tmp_path / "broken", after=7, STEPS=60, **given_values)
    whole, broken = (load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("whole", "broken"))
    assert distance(broken.values(), whole.values()) <= 0.1 * torch.cuda.is_available()
    assert resumed["val_loss_before"] == metrics["val_loss_before"] > 3 * metrics["val_loss"]
    assert (metrics["train_examples"], metrics["val_examples"], metrics["packed"]) == (88, 12, True)
    assert {"loss/train", "loss/eval", "lr", "rate/tokens_per_s", "time/step"} < curves(tmp_path / "whole")

    adapter = tmp_path / "whole" / "adapter"
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(given_values["MODEL"]), adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    assert {thing: answer(model, tokenizer, f"0007. What colour is the {thing}?") for thing in COLOURS} == COLOURS
    samples = json.loads((tmp_path / "whole" / "samples.json").read_text())["samples"]
    assert [each["before"] != each["after"] == each["expected"] for each in samples] == [True] * 3

    with pytest.raises(SystemExit, match="trained with LORA_RANK 16, not 8"):
        train(llm, tmp_path / "whole", LORA_RANK=8, **given_values)


@pytest.mark.heavy
def test_two_nodes_train_one_adapter(given_values, tmp_path):
    with Nodes(LLM, tmp_path, **given_values) as nodes:
        metrics = nodes.finish(EPOCHS=8)
    assert metrics["weights_norm"] == nodes.metrics(1)["weights_norm"]
    assert metrics["val_loss"] < metrics["val_loss_before"] / 2
    assert [(nodes.output(rank) / "adapter").exists() for rank in (0, 1)] == [True, False]


def check_a_packed_step(llm, base, tokenizer, values, recompute=False, passes=1, packed=True, width=256):
    examples = llm.splits.for_training("demo").val[:5]
    tokens = llm.tokens.encode(examples, tokenizer, llm.tokens.Limit(256), Counter())
    model = llm.model.Lora(llm.model.new_adapter(base, 4, 8))
    model.row_width, model.budget = width, llm.memory.Budget(model.budget.footprint, 0 if recompute else math.inf)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    plain = copy.deepcopy(model.peft)
    plain.gradient_checkpointing_disable()
    assert model.packs == packed
    rows = llm.batches.Rows(tokens, width, packed)
    assert (len(rows.examples[0]) > 1) == (packed and rows.widest == width)
    trainer = new_trainer(llm, model, llm.model.OPTIMIZER, values, fewest_passes=passes)
    trainer.loss_scale = min(trainer.loss_scale, 8)  # this loss is a sum over tokens
    outcome = step(trainer, rows.batch([0, 1])[0], lr=0)
    assert {layer.gradient_checkpointing for layer in model.layers} == {recompute}
    loss = loss_one_at_a_time(plain, tokens, rows.examples[0] + rows.examples[1]) / 2
    loss.backward()
    assert outcome.loss == pytest.approx(loss.item(), rel=TOLERANCE[trainer.precision] / 10)
    expected = [parameter.grad for parameter in plain.parameters() if parameter.requires_grad]
    assert distance(gradients(trainer), expected) < TOLERANCE[trainer.precision]


@pytest.mark.parametrize(
    ("make", "precision", "more"),
    [
        (small_llama, "fp32", {"passes": 2}),
        (small_llama, "bf16", {"recompute": True}),
        (small_llama, "fp16", {}),
        (architecture("gpt2", **GPT2), "fp32", {}),
        (architecture("gemma2", **WIDE, head_dim=16, sliding_window=8, final_logit_softcapping=2.0), "fp32", {}),
        (architecture("llama", **WIDE, rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "fp32", {}),
        (architecture("bloom", **SHAPE), "fp32", {"packed": False}),
        (architecture("granite", **WIDE, logits_scaling=4.0), "fp32", {"width": 32}),
    ],
    ids=[
        "two passes",
        "recomputed",
        "fp16",
        "learnt positions",
        "a window, capped logits",
        "dynamic positions",
        "no packing",
        "long examples, scaled logits",
    ],
)
def test_a_packed_step_has_the_loss_and_gradient_of_one_example_at_a_time(llm, given_values, make, precision, more):
    tokenizer = AutoTokenizer.from_pretrained(given_values["MODEL"])
    torch.manual_seed(0)
    check_a_packed_step(llm, make(len(tokenizer)), tokenizer, {"PRECISION": precision}, **more)


@pytest.mark.heavy
def test_so_has_a_public_model(llm):
    pretrained = llm.pretrained.Pretrained(PUBLIC_MODEL)
    check_a_packed_step(llm, pretrained.load(torch.float32, "cpu"), pretrained.tokenizer, {"PRECISION": "fp32"})


@pytest.mark.heavy
def test_the_default_model_learns_the_demo(llm, tmp_path):
    metrics = train(llm, tmp_path / "out", STEPS=4, MAX_LENGTH=160, LR=2e-3, SAMPLES=0)
    assert (metrics["model"], metrics["truncated_examples"]) == (PUBLIC_MODEL, 0)
    assert metrics["val_loss"] < metrics["val_loss_before"] - 0.5
    assert all(100 < row["tokens"] < 160 for row in iterations(tmp_path / "out"))


def test_the_loss_holds_the_logits_of_a_few_tokens_at_a_time(llm):
    torch.manual_seed(0)
    model, sizes = small_llama(50), []
    states, labels = torch.randn(23, 32, requires_grad=True), torch.randint(50, (23,))
    whole = 3 * torch.nn.functional.cross_entropy(model.lm_head(states), labels, reduction="sum")
    model.lm_head.register_forward_hook(lambda _, inputs, logits: sizes.append(len(logits)))
    chunked = 3 * llm.loss.ChunkedLoss.apply(states, labels, partial(llm.loss.plain_score, model), 10)
    assert sizes == [8, 8, 7] and chunked.item() == pytest.approx(whole.item())
    assert distance(*(torch.autograd.grad(loss, states) for loss in (chunked, whole))) < 1e-6


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_places_each_example_once_and_wastes_under_half(llm, lengths):
    rows = llm.batches.pack(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    used = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(count <= 20 for count in used) and all(count > 10 for count in used[1:])


@pytest.fixture(scope="module")
def shape_of_8b(given_values, tmp_path_factory):
    """A folder with no weights."""
    folder = tmp_path_factory.mktemp("8b")
    AutoTokenizer.from_pretrained(given_values["MODEL"]).save_pretrained(folder)
    shape = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
    transformers.LlamaConfig(**shape, max_position_embeddings=131_072).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("gib", "longest", "asked", "outcome"),
    [
        (21.5, 1024, "auto", False),
        (21.5, 1024, "4bit", True),
        (21.5, 12_000, "auto", True),
        (14, 1024, "auto", True),
        (7.5, 1024, "auto", True),
        (14, 1024, "none", r"15\.0 for its 8,030,261,248 parameters.*node has 14\.0.*QUANTIZE=auto"),
        (14, 30_000, "auto", r"examples of 30,000 tokens.*in 4 bits.*MAX_LENGTH=\d+"),
        (5, 1024, "auto", "use a smaller MODEL or"),
    ],
)
def test_memory_decides_on_4_bits_before_any_weights_are_read(
    llm, shape_of_8b, monkeypatch, gib, longest, asked, outcome
):
    monkeypatch.setattr(llm.loading, "free_memory", lambda _: gib * 2**30)
    monkeypatch.setattr(llm.loading, "runs_triton", lambda _: False)
    source = llm.loading.Source.of(settings(llm, MODEL=shape_of_8b, QUANTIZE=asked))
    decide = partial(source.must_quantize, torch.float16, torch.device("cpu"))
    if isinstance(outcome, bool):
        assert decide(longest) == outcome
        return
    with pytest.raises(SystemExit, match=outcome) as refusal:
        decide(longest)
    if advice := re.search(r"MAX_LENGTH=(\d+)", str(refusal.value)):
        assert decide(int(advice[1]))


def test_a_pass_recomputes_only_as_many_layers_as_it_must(llm, shape_of_8b):
    footprint = llm.memory.Footprint.of(transformers.AutoConfig.from_pretrained(shape_of_8b), 2, fused=True)
    roomy, tight = llm.memory.Budget(footprint, 60 * 2**30), llm.memory.Budget(footprint, 4 * 2**30)
    assert (roomy.rows_per_pass(8, [1024] * 9), roomy.recomputed(8192, 1024)) == (8, 0)
    assert roomy.rows_per_pass(8, [1024] * 8 + [30_000]) < 8
    assert tight.rows_per_pass(8, [1024] * 9) == 1
    assert 0 == tight.recomputed(256, 256) < tight.recomputed(1024, 1024) < tight.recomputed(4096, 4096) < 32


def test_long_examples_are_trained_on_whole(llm, given_values, tmp_path):
    rows = [{"prompt": f"{number} " + "x" * (1100 if number % 2 else 20), "completion": "yes"} for number in range(10)]
    values = {"MODEL": given_values["MODEL"], "DATA": write_rows(tmp_path / "rows.jsonl", rows), "SAMPLES": 0}
    metrics = train(llm, tmp_path / "out", **values)
    assert (metrics["train_examples"], metrics["truncated_examples"], metrics["left_out_examples"]) == (8, 0, 0)
    assert max(row["tokens"] for row in iterations(tmp_path / "out")) > 1100


def test_the_adapter_is_saved_before_the_last_validation(llm, given_values, tmp_path, monkeypatch):
    losses = iter([5.0])
    monkeypatch.setattr(llm.training, "validation_loss", lambda *_: next(losses))
    with pytest.raises(StopIteration):
        train(llm, tmp_path / "out", STEPS=1, **given_values)
    assert load_file(tmp_path / "out/adapter/adapter_model.safetensors")


def test_a_model_that_overflows_fp16_trains_in_fp32(llm, given_values, tmp_path, monkeypatch):
    def overflowing(size):
        model = small_llama(size)
        model.model.layers[0].mlp.down_proj.weight.data *= 50_000
        return model

    values = given_values | {"MODEL": write_model(tmp_path / "model", overflowing), "STEPS": 1, "SAMPLES": 0}
    with pytest.raises(SystemExit, match=r"too large for fp16.*PRECISION=fp32"):
        train(llm, tmp_path / "asked", PRECISION="fp16", **values)
    for module in llm.loading, llm.trainer:  # as on a T4
        monkeypatch.setattr(module, "pick_precision", lambda asked, *_: "fp16" if asked == "auto" else asked)
    metrics = train(llm, tmp_path / "chosen", **values)
    assert metrics["precision"] == "fp32" and math.isfinite(metrics["val_loss"])


def test_gemma_2_keeps_the_soft_cap_on_its_attention(llm, tmp_path):
    folder = write_model(tmp_path, architecture("gemma2", **WIDE, head_dim=16, attn_logit_softcapping=0.1))
    ours = llm.pretrained.Pretrained(str(folder)).load(torch.float32, torch.device("cpu"))
    capped, uncapped = (AutoModelForCausalLM.from_pretrained(folder, attn_implementation=a) for a in ("eager", "sdpa"))
    ours, capped, uncapped = (model(torch.arange(5, 15)[None]).logits for model in (ours, capped, uncapped))
    assert distance([ours], [capped]) < 1e-6 < 1e-3 < distance([uncapped], [capped])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no folder on this node.*--input MODEL=FOLDER"),
        ({}, "Could not load.*causal language model"),
        ({"model_type": "t5"}, "a t5 model, which does not write from left to right"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "a bert model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"model_type": "gpt2"}, "Could not load.*tokenizer"),
    ],
)
def test_a_folder_with_no_usable_model_is_refused(llm, tmp_path, content, complaint):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=complaint):
        llm.pretrained.Pretrained(str(tmp_path / ("absent" if content is None else "")))


@pytest.mark.parametrize(
    ("name", "token", "complaint"),
    [
        ("lab/gated", "", r"gated, and HF_TOKEN is not set.*--secret HF_TOKEN"),
        ("lab/gated", "made-up", "your token has no access"),
        ("lab/typo", "", "no public model lab/typo"),
    ],
)
def test_a_model_that_the_hub_withholds_is_explained(llm, monkeypatch, name, token, complaint):
    monkeypatch.setenv("HF_TOKEN", token)
    with hub(monkeypatch), pytest.raises(SystemExit, match=complaint):
        llm.pretrained.Pretrained(name)


def test_a_bad_row_is_one_message_before_the_model_is_looked_for(tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [*questions(2), {"prompt": "And the sea?"}])
    values = {"DATA": str(data), "MODEL": "/no/such/model"}
    done = subprocess.run([sys.executable, LLM / "prepare.py"], env=os.environ | values, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Line 3 of {data} has values for prompt only.")


def test_by_hand_it_has_the_defaults_of_workload_yaml(llm):
    listed = yaml.safe_load((LLM / "workload.yaml").read_text())["vars"]
    assert vars(settings(llm, **listed)) == vars(settings(llm))
