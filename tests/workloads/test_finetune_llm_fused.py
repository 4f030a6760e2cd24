"""finetune-llm's own pass through Llama and its relatives, against transformers' and peft's."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests.workloads.llm_rig import loss_one_at_a_time
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM, distance

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
SHAPE = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 3, "vocab_size": 9001}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}


@pytest.fixture(scope="module")
def llm():
    with modules(LLM) as loaded:
        yield loaded


def add_and_norm(stream, update, gain, epsilon):
    return stream + update, functional.rms_norm(stream + update, gain.shape, gain, epsilon)


def rotate(x, cosines, sines):
    first, second = x.chunk(2, dim=-1)
    return x * cosines[:, None] + torch.cat([-second, first], dim=-1) * sines[:, None]


def attention(query, key, value, firsts, ends, scale):
    lengths = firsts.unique(return_counts=True)[1].tolist()
    assert (ends - firsts).tolist() == np.repeat(lengths, lengths).tolist()
    examples = zip(*(each.transpose(0, 1).split(lengths, dim=1) for each in (query, key, value)), strict=True)
    options = {"is_causal": True, "scale": scale, "enable_gqa": True}
    return torch.cat([functional.scaled_dot_product_attention(*each, **options) for each in examples], 1).transpose(
        0, 1
    )


def cross_entropy(logits, labels):
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    logits.copy_((logits.softmax(-1) - functional.one_hot(labels.relu(), logits.size(1))) * (labels >= 0)[:, None])
    return loss


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Triton's kernels need a GPU. Without one, plain forms of them still test the pass that calls them."""
    if not ON_GPU:
        plain = {each.__name__: each for each in (add_and_norm, rotate, attention, cross_entropy)}
        gate = {"gate": lambda gate, up: functional.silu(gate) * up}
        monkeypatch.setitem(sys.modules, "fused", SimpleNamespace(**plain, **gate))
    yield
    if ON_GPU:
        sys.modules.pop("fused", None)  # another workload has one too


def new_base(kind, **more):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SHAPE, **HEADS, initializer_range=0.05, **more)
    )
    for parameter in base.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return base


@pytest.mark.parametrize(
    ("kind", "quantized", "room"),
    [
        ("llama", False, np.inf),
        ("mistral", False, 0),
        ("qwen2", False, np.inf),
        ("qwen3", False, 0),
        ("llama", True, 0),
    ],
)
def test_it_has_the_loss_and_gradient_of_the_models_own_layers(llm, tmp_path, kind, quantized, room):
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    new_base(kind).save_pretrained(tmp_path)
    options = {"quantization_config": llm.weights.four_bits(dtype)} if quantized else {}
    base = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, device_map=device, **options)
    llm.weights.compute_in(base, dtype)
    assert llm.llama.suits(base.config, 200)
    model = llm.model.Lora(llm.model.new_adapter(base, 8, 24), fused=True)
    assert model.kernels
    model.budget = llm.memory.Budget(model.budget.footprint, room)  # with none: recomputed, with a long row
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    plain = copy.deepcopy(model.peft)

    random, lengths = np.random.default_rng(0), np.array([9, 30, 150, 2, 41, 17])
    is_answer = np.concatenate([np.arange(length) >= max(1, length // 3) for length in lengths])
    tokens = llm.tokens.Tokens(random.integers(9001, size=len(is_answer), dtype=np.int32), is_answer, lengths.cumsum())
    rows = llm.batches.Rows(tokens, 170 if room else 64, packed=True)
    if room:
        model.fix_shapes(rows.most_answers())
    batch = [tensor.to(device) for tensor in rows.batch(range(len(rows)))[0]]
    loss, expected = model(*batch), loss_one_at_a_time(plain, tokens, range(len(tokens)))
    assert loss.item() == pytest.approx(expected.item(), rel=2e-3 if ON_GPU else 1e-5)
    gradients = [
        torch.autograd.grad(total, [parameter for parameter in owner.parameters() if parameter.requires_grad])
        for total, owner in ((loss, model), (expected, plain))
    ]
    assert distance(*gradients) < (0.04 if ON_GPU else 1e-4)

    with torch.no_grad(), model.peft.disable_adapter(), plain.disable_adapter():
        without = loss_one_at_a_time(plain, tokens, range(len(tokens))).item()
        assert model(*batch).item() == pytest.approx(without, rel=2e-3 if ON_GPU else 1e-5)


@pytest.mark.parametrize(
    ("kind", "more"),
    [("gemma2", {}), ("mistral", {"sliding_window": 100}), ("llama", {"hidden_act": "gelu"})],
)
def test_a_model_that_it_would_compute_wrongly_keeps_its_own_layers(llm, kind, more):
    assert not llm.llama.suits(AutoConfig.for_model(kind, **more), 200)


@pytest.mark.parametrize(
    "more",
    [{"target_modules": ["q_proj"]}, {"lora_dropout": 0.1}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
)
def test_so_does_an_adapter_of_another_kind(llm, more):
    peft = get_peft_model(new_base("llama"), LoraConfig(**{"target_modules": "all-linear", **more}))
    assert not llm.model.Lora(peft, fused=True).kernels
