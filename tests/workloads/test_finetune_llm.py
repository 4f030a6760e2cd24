"""finetune-llm as users run it, and its packed, tuned step against one example at a time."""

import copy
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.workloads.llm_rig import COLOURS, PUBLIC_MODEL, questions, write_model, write_rows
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

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
WIDE = {**SHAPE, "intermediate_size": 64, "num_key_value_heads": 1, "pad_token_id": 0}
GPT2 = {**SHAPE, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def architecture(kind, **shape):
    return lambda size: AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=size, **shape)
    )


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def given_values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my things")
    data = write_rows(folder / "colours.jsonl", questions())
    return {"MODEL": write_model(folder / "model"), "DATA": data, "MAX_LENGTH": 64, "LR": 0.02, "BATCH_TOKENS": 128}


def answer(model, tokenizer, prompt):
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**chat, do_sample=False, max_new_tokens=40)[0, chat["input_ids"].size(1) :]
    return tokenizer.decode(written, skip_special_tokens=True)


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
    assert {thing: answer(model, tokenizer, f"What colour is the {thing}?") for thing in COLOURS} == COLOURS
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


def loss_one_at_a_time(model, tokens, indices):
    """With transformers' own loss."""
    total = 0
    for ids, is_answer in map(tokens.__getitem__, indices):
        ids, is_answer = torch.tensor(ids[None]).long(), torch.tensor(is_answer[None])
        total += model(input_ids=ids, labels=ids.where(is_answer, -100)).loss * is_answer.sum()
    return total


def check_a_packed_step(llm, base, tokenizer, values, recompute=False, passes=1, packed=True):
    examples = llm.examples.read_examples("demo")[1][:5]
    tokens = llm.tokens.encode(examples, tokenizer, 256, llm.tokens.Counter())
    model = llm.model.Lora(base, 4, 8, recompute)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    plain = copy.deepcopy(model.peft)
    assert model.keeps_examples_apart() == packed
    rows = llm.batches.Rows(tokens, 256, packed)
    assert (len(rows.examples[0]) > 1) == packed
    trainer = new_trainer(llm, model, llm.model.OPTIMIZER, values, fewest_passes=passes)
    trainer.loss_scale = min(trainer.loss_scale, 8)  # this loss is a sum over tokens
    outcome = step(trainer, rows.batch([0, 1])[0], lr=0)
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
    ],
    ids=["two passes", "recomputed", "fp16", "learnt positions", "a window, capped logits", "no graph", "no packing"],
)
def test_a_packed_step_has_the_loss_and_gradient_of_one_example_at_a_time(llm, given_values, make, precision, more):
    tokenizer = AutoTokenizer.from_pretrained(given_values["MODEL"])
    torch.manual_seed(0)
    check_a_packed_step(llm, make(len(tokenizer)), tokenizer, {"PRECISION": precision}, **more)


@pytest.mark.heavy
def test_so_has_a_public_model(llm):
    pretrained = llm.pretrained.Pretrained(PUBLIC_MODEL, 256)
    check_a_packed_step(llm, pretrained.load(torch.float32, "cpu"), pretrained.tokenizer, {"PRECISION": "fp32"})


@pytest.mark.heavy
def test_the_default_model_learns_the_demo(llm, tmp_path):
    metrics = train(llm, tmp_path / "out", STEPS=4, MAX_LENGTH=160, LR=2e-3, SAMPLES=0)
    assert (metrics["model"], metrics["truncated_examples"]) == (PUBLIC_MODEL, 0)
    assert metrics["val_loss"] < metrics["val_loss_before"] - 0.5
    assert all(100 < row["tokens"] < 160 for row in iterations(tmp_path / "out"))


def test_the_loss_that_is_compiled_is_cross_entropy(llm):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 5, 9, requires_grad=True), torch.randint(9, (2, 5)).triu(1)
    losses = [
        each(logits, labels.where(labels > 0, -100)) for each in (llm.model.summed_loss, llm.model.plain_summed_loss)
    ]
    assert losses[0].item() == pytest.approx(losses[1].item())
    assert distance(*(torch.autograd.grad(loss, logits) for loss in losses)) < 1e-6


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_places_each_example_once_and_wastes_under_half(llm, lengths):
    rows = llm.batches.pack(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    used = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(count <= 20 for count in used) and all(count > 10 for count in used[1:])


def test_a_model_that_is_too_large_is_refused_before_any_weights_are_read(llm, given_values, tmp_path, monkeypatch):
    AutoTokenizer.from_pretrained(given_values["MODEL"]).save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)  # the shape of Llama 2 7B
    pretrained = llm.pretrained.Pretrained(str(tmp_path), 1024)

    def must_recompute(gib):
        monkeypatch.setattr(llm.pretrained, "free_gpu_memory", lambda: gib * 2**30)
        return pretrained.must_recompute(1024, torch.bfloat16, torch.device("cuda"))

    assert (must_recompute(44), must_recompute(22)) == (False, True)
    with pytest.raises(SystemExit, match=r"12\.6 for its 6,738,415,616 parameters.*GPU has 11\.0.*smaller MODEL"):
        must_recompute(11)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no folder on this node.*--input MODEL=FOLDER"),
        ({}, "Could not load.*causal language model"),
        ({"model_type": "t5"}, "a t5 model, which does not write from left to right"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "a bert model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"model_type": "gpt2"}, "Could not load.*tokenizer"),
    ],
)
def test_a_folder_with_no_usable_model_is_refused(llm, tmp_path, content, complaint):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=complaint):
        llm.pretrained.Pretrained(str(tmp_path / ("absent" if content is None else "")), 64)


class Hub(BaseHTTPRequestHandler):
    """A stand-in for the Hugging Face Hub, with the answers that it gives for a gated and for an unknown model."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("name", "token", "complaint"),
    [
        ("lab/gated", "", r"gated, and HF_TOKEN is not set.*secrets: \[HF_TOKEN\]"),
        ("lab/gated", "made-up", "your token has no access"),
        ("lab/typo", "", "no public model lab/typo"),
    ],
)
def test_a_model_that_the_hub_withholds_is_explained(llm, monkeypatch, name, token, complaint):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setenv("HF_TOKEN", token)
        try:
            with pytest.raises(SystemExit, match=complaint):
                llm.pretrained.Pretrained(name, 64)
        finally:
            server.shutdown()


def test_a_bad_row_is_one_message_before_the_model_is_looked_for(tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [*questions(2), {"prompt": "And the sea?"}])
    values = {"DATA": str(data), "MODEL": "/no/such/model"}
    done = subprocess.run([sys.executable, LLM / "prepare.py"], env=os.environ | values, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Line 3 of {data} has values for prompt only.")


def test_by_hand_it_has_the_defaults_of_workload_yaml(llm):
    listed = yaml.safe_load((LLM / "workload.yaml").read_text())["vars"]
    assert vars(settings(llm, **listed)) == vars(settings(llm))
