"""What finetune-llm does with an adapter: evaluate it, answer with it, merge it and train it further."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.workloads.llm_rig import COLOURS, GPT2, answer, architecture, questions, write_model, write_rows
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM, Nodes, distance, small_llama, train

CLOSE = 0.05 if torch.cuda.is_available() else 1e-3
PROMPTS = [
    next(row["prompt"] for row in questions()[5 * n :] if thing in row["prompt"]) for n, thing in enumerate(COLOURS)
]


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


@pytest.fixture(scope="module", params=["none", "4bit"])
def trained(llm, tmp_path_factory, request):
    """The outputs of a run, with its model and data beside them."""
    folder = tmp_path_factory.mktemp("a run")
    values = {"MODEL": write_model(folder / "model"), "DATA": write_rows(folder / "colours.jsonl", questions())}
    values |= {"STEPS": 60, "BATCH_TOKENS": 256, "LR": 0.01, "MAX_LENGTH": 128, "SAMPLES": 1}
    with pytest.MonkeyPatch.context() as patch:  # so that a GPU keeps its graph, however short or disturbed the run
        patch.setattr(llm.trainer, "FEWEST_REPLAYS", 0)
        patch.setattr(llm.training.LoraTrainer, "pass_seconds", lambda _: 0)
        train(llm, folder / "out", **values, QUANTIZE=request.param)
    return folder / "out"


def metrics_of(output):
    return json.loads((output / "metrics.json").read_text())


def answers_in(output):
    return [json.loads(line) for line in (output / "answers.jsonl").read_text().splitlines()]


def test_evaluating_on_the_training_file_repeats_the_runs_own_validation(llm, trained, tmp_path):
    found = train(llm, tmp_path / "out", TASK="evaluate", ADAPTER=trained, DATA=trained.parent / "colours.jsonl")
    own = metrics_of(trained)
    assert own["cuda_graph"] == own["fused"]
    assert (found["val_examples"], found["leaked_examples"], found["quantized"]) == (12, 88, own["quantized"])
    assert found["val_loss"] == pytest.approx(own["val_loss"], abs=CLOSE)
    assert found["val_loss_before"] == pytest.approx(own["val_loss_before"], abs=CLOSE)


def test_a_merged_model_answers_in_plain_transformers_as_the_adapter_does(llm, trained, tmp_path, monkeypatch):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    train(llm, tmp_path / "answers", TASK="generate", ADAPTER=trained / "adapter", DATA=prompts, MAX_NEW_TOKENS=9)
    rows = zip(PROMPTS, COLOURS.values(), strict=True)
    assert answers_in(tmp_path / "answers") == [
        {"prompt": ask, "answer": said, "expected": None, "finished": True} for ask, said in rows
    ]

    monkeypatch.setattr(llm.merge, "SHARD_BYTES", 50_000)
    train(llm, tmp_path / "merged", TASK="merge", ADAPTER=trained / "adapter")
    folder = tmp_path / "merged" / "model"
    assert len(list(folder.glob("*.safetensors"))) > 1
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert [answer(model, tokenizer, prompt) for prompt in PROMPTS] == list(COLOURS.values())
    data = write_rows(tmp_path / "new.jsonl", questions(9, first=500))
    merged = train(llm, tmp_path / "a", TASK="evaluate", MODEL=folder, DATA=data)
    adapted = train(llm, tmp_path / "b", TASK="evaluate", ADAPTER=trained, DATA=data)
    assert merged["val_loss"] == pytest.approx(adapted["val_loss"], abs=CLOSE) and not merged["quantized"]


def test_training_goes_on_from_an_adapter(llm, trained, tmp_path):
    values = {"ADAPTER": trained, "DATA": trained.parent / "colours.jsonl", "STEPS": 2, "SAMPLES": 1}
    further = train(llm, tmp_path / "out", **values)
    assert further["val_loss_before"] == pytest.approx(metrics_of(trained)["val_loss"], abs=CLOSE)
    again = train(llm, tmp_path / "out", **values)  # a resume, whose checkpoint holds later weights
    assert (again["val_loss_before"], again["val_loss"]) == (further["val_loss_before"], further["val_loss"])
    with pytest.raises(SystemExit, match="LORA_RANK is 8, and the adapter has 16"):
        train(llm, tmp_path / "other", LORA_RANK=8, **values)


def test_a_model_that_comes_quantised_trains_as_one_that_is_quantised_here(llm, tmp_path):
    original = write_model(tmp_path / "original")
    shutil.copytree(original, tmp_path / "packed", ignore=shutil.ignore_patterns("*.safetensors"))
    packing = llm.weights.four_bits(torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(original, quantization_config=packing).save_pretrained(tmp_path / "packed")
    values = {"DATA": write_rows(tmp_path / "colours.jsonl", questions(20)), "STEPS": 2, "SAMPLES": 0}
    packed = train(llm, tmp_path / "a", MODEL=tmp_path / "packed", **values)
    here = train(llm, tmp_path / "b", MODEL=original, QUANTIZE="4bit", **values)
    assert packed["quantized"] and packed["val_loss"] == pytest.approx(here["val_loss"], abs=CLOSE)


@pytest.mark.parametrize(
    ("make", "kind", "quantize"),
    [
        (architecture("gpt2", **GPT2), {"target_modules": "all-linear", "fan_in_fan_out": True}, "none"),
        (architecture("gpt2", **GPT2), {"target_modules": "all-linear", "fan_in_fan_out": True}, "4bit"),
        (lambda size: small_llama(size).bfloat16(), {"target_modules": "all-linear"}, "4bit"),
        (small_llama, {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}, "none"),
    ],
    ids=["tied and transposed", "the same in 4 bits", "stored in bf16", "DoRA and a head"],
)
def test_an_adapter_from_plain_peft_merges(llm, tmp_path, make, kind, quantize):
    folder = write_model(tmp_path / "model", make)
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(task_type="CAUSAL_LM", **kind))
    for parameter in peft.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    peft.save_pretrained(tmp_path / "adapter")
    train(llm, tmp_path / "out", TASK="merge", ADAPTER=tmp_path / "adapter", QUANTIZE=quantize)
    base = llm.pretrained.Pretrained(str(folder)).load(torch.float32, torch.device("cpu"), quantize == "4bit")
    models = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out/model"),
        PeftModel.from_pretrained(base, tmp_path / "adapter"),
    )
    assert distance(*([model(torch.arange(5, 15)[None]).logits] for model in models)) < CLOSE


@pytest.mark.parametrize("trained", ["none"], indirect=True)
def test_an_adapter_that_cannot_be_used_is_explained(llm, trained, tmp_path):
    def refused(complaint, **values):
        with pytest.raises(SystemExit, match=complaint):
            train(llm, tmp_path / "out", TASK="merge", **values)

    refused("needs an adapter")
    foreign = shutil.copytree(trained / "adapter", tmp_path / "foreign", ignore=shutil.ignore_patterns("training.json"))
    refused("no folder with an adapter_config.json", ADAPTER=tmp_path)
    others = [(trained, {"num_hidden_layers": 3}), (foreign, {"num_hidden_layers": 1}), (foreign, {"hidden_size": 64})]
    for number, (adapter, shape) in enumerate(others):
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2} | shape
        refused(
            "does not fit", ADAPTER=adapter, MODEL=write_model(tmp_path / str(number), architecture("llama", **shape))
        )
    copy = shutil.copytree(trained / "adapter", tmp_path / "copy")
    (copy / "adapter_model.safetensors").write_bytes(b"cut short")
    refused("is damaged", ADAPTER=copy)
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/gone"}))
    refused("is not on this node. Add: --input MODEL=FOLDER", ADAPTER=copy)


@pytest.mark.heavy
@pytest.mark.parametrize("trained", ["none"], indirect=True)
def test_two_nodes_share_the_prompts_and_keep_their_order(trained, tmp_path):
    rows = [{"prompt": ask, "completion": said} for ask, said in zip(PROMPTS[:3], COLOURS.values(), strict=False)]
    with Nodes(LLM, tmp_path, TASK="generate", ADAPTER=trained, DATA=write_rows(tmp_path / "a.jsonl", rows)) as nodes:
        assert nodes.finish()["answers"] == 3
    found = [(row["prompt"], row["answer"], row["expected"]) for row in answers_in(nodes.output(0))]
    assert found == [(row["prompt"], row["completion"], row["completion"]) for row in rows]
