"""finetune-llm's own pass through Llama and its relatives, against transformers' and peft's."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests.workloads.llm_rig import loss_one_at_a_time
from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import LLM, distance, settings

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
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


class PlainInt8:
    """What the kernels for int8 compute, with the integers already scaled back."""

    def __init__(self, llm):
        self.dense_weight = llm.weights.dense_weight

    def rounded_rows(self, x, rotation, scales=None):
        x = (x.float().reshape(-1, 64) @ rotation.float()).view(x.shape)
        scales = (x.abs().amax(1).clamp(min=1e-30) / 127 if scales is None else scales)[:, None]
        return (x / scales).round().clamp(-127, 127) * scales

    def rounded_weight(self, layer, rotation, scales, transposed):
        weight = self.dense_weight(layer).to(rotation.dtype)
        return self.rounded_rows(weight.T if transposed else weight, rotation, scales)

    def product(self, x, weight, low, up, onto=None):
        return (x @ weight.T + low.float() @ up.float().T + (0 if onto is None else onto)).to(low.dtype)


@pytest.fixture(autouse=True)
def kernels(llm, monkeypatch):
    """Triton's kernels need a GPU. Without one, plain forms of them still test the pass that calls them."""
    if not ON_GPU:
        plain = {each.__name__: each for each in (add_and_norm, rotate, attention, cross_entropy)}
        gate = {"gate": lambda gate, up: functional.silu(gate) * up}
        monkeypatch.setitem(sys.modules, "fused", SimpleNamespace(**plain, **gate))
    if not ON_HOPPER:
        monkeypatch.setitem(sys.modules, "fused_int8", PlainInt8(llm))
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
    ("kind", "quantized", "int8", "room"),
    [
        ("llama", False, True, np.inf),
        ("mistral", False, False, 0),
        ("qwen2", False, False, np.inf),
        ("qwen3", False, False, 0),
        ("llama", True, False, 0),
        ("qwen2", True, True, 0),
    ],
)
def test_it_has_the_loss_and_gradient_of_the_models_own_layers(llm, tmp_path, kind, quantized, int8, room):
    new_base(kind).save_pretrained(tmp_path)
    options = {"quantization_config": llm.weights.four_bits(DTYPE)} if quantized else {}
    base = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=DTYPE, device_map=DEVICE, **options)
    llm.weights.compute_in(base, DTYPE)
    assert llm.llama.suits(base.config, 200)
    model = llm.model.Lora(llm.model.new_adapter(base, 8, 24), fused=True, int8=int8)
    assert model.kernels and bool(model.int8) == (int8 and quantized)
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
        model.most_answers = rows.most_answers()
    batch = [tensor.to(DEVICE) for tensor in rows.batch(range(len(rows)))[0]]
    loss, expected = model(*batch), loss_one_at_a_time(plain, tokens, range(len(tokens)))
    assert loss.item() == pytest.approx(expected.item(), rel=2e-3 if ON_GPU or model.int8 else 1e-5)
    gradients = [
        torch.autograd.grad(total, [parameter for parameter in owner.parameters() if parameter.requires_grad])
        for total, owner in ((loss, model), (expected, plain))
    ]
    assert distance(*gradients) < (0.08 if model.int8 else 0.04 if ON_GPU else 1e-4)

    model.eval()
    model.int8 = int8 and "which validating must not use"
    with torch.no_grad(), model.peft.disable_adapter(), plain.disable_adapter():
        without = loss_one_at_a_time(plain, tokens, range(len(tokens))).item()
        assert model(*batch).item() == pytest.approx(without, rel=2e-3 if ON_GPU else 1e-5)


@pytest.mark.parametrize(
    ("without", "replayed", "replays", "kept"),
    [(0.004, 0.002, 100, True), (0.004, 0.005, 100, False), (0.5, 0.49, 100, False), (0.5, 0.49, 5000, True)],
    ids=["the host holds it up", "fixed shapes cost more than they save", "too little to gain", "a long run"],
)
def test_a_graph_is_kept_only_if_it_is_faster(llm, without, replayed, replays, kept):
    options = settings(llm, COMPILE=0)
    world = llm.distributed.World(options)
    torch.set_flush_denormal(False)
    model = llm.model.Lora(llm.model.new_adapter(new_base("llama"), 8, 24), fused=True)
    tokens = llm.tokens.Tokens(np.arange(20, dtype=np.int32), np.arange(20) >= 15, np.array([20]))
    trainer = llm.training.LoraTrainer(model, llm.batches.Rows(tokens, 64, packed=True), 1, options, world)
    backward = trainer.backward = SimpleNamespace(graph=None, run=lambda: None)
    backward.capture = lambda: setattr(backward, "graph", "a graph")
    trainer.pass_seconds = lambda: replayed if backward.graph else without
    trainer.capture(replays)
    assert (backward.graph, model.most_answers) == (("a graph", 5) if kept else (None, None))


def four_bit_layer(inputs, outputs, device="cpu", **more):
    layer = Linear4bit(inputs, outputs, bias=False, **{"quant_type": "nf4", **more})
    layer.weight.data *= torch.rand(outputs, 1)
    return layer.to(device)


@pytest.mark.parametrize(
    ("inputs", "more", "usual"),
    [
        (128, {}, True),
        (96, {}, False),
        (128, {"quant_type": "fp4"}, False),
        (128, {"compress_statistics": False}, False),
        (128, {"quant_storage": torch.bfloat16}, False),
    ],
)
def test_int8_is_only_for_the_4_bits_that_its_kernel_reads(llm, inputs, more, usual):
    assert llm.weights.has_usual_4_bits(four_bit_layer(inputs, 64, **more)) == usual


def test_a_few_large_features_cost_a_product_in_int8_little(llm):
    torch.manual_seed(0)
    layer, x = four_bit_layer(1024, 64, DEVICE), torch.randn(16, 1024, device=DEVICE, dtype=DTYPE)
    x[:, [3, 700]] *= 50  # unrotated, they would give an error of about 4%
    low, up = x.new_zeros(16, 16), x.new_zeros(64, 16)
    outputs = llm.int8.Int8Products([layer], DTYPE).outputs(x, [layer], [low], [up])
    assert distance(outputs, [x.float() @ llm.weights.dense_weight(layer).T]) < 0.015


@pytest.mark.skipif(not ON_HOPPER, reason="needs an H100 or an H200")
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank"), [(1, 64, 64, 1), (333, 576, 192, 40), (2500, 4096, 14_336, 16)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_int8_is_that_of_the_rounded_operands(llm, tokens, inputs, outputs, rank, transposed):
    torch.manual_seed(0)
    layer = four_bit_layer(inputs, outputs, "cuda")
    products = llm.int8.Int8Products([layer], DTYPE)
    scales = (products.transposed_scales if transposed else products.scales)[layer]
    depth, width = (outputs, inputs) if transposed else (inputs, outputs)
    sizes = torch.logspace(-8, 3, tokens, device="cuda")[:, None]  # as far apart as tokens' gradients are
    x, low, before = ((sizes * torch.randn(tokens, n, device="cuda")).to(DTYPE) for n in (depth, rank, width))
    up = (0.05 * torch.randn(rank, width, device="cuda")).to(DTYPE).T
    x[1:2] = 0

    def result(kernels):
        weight = kernels.rounded_weight(layer, products.rotation, scales, transposed)
        onto = before.clone() if transposed else None
        return kernels.product(kernels.rounded_rows(x, products.rotation), weight, low, up, onto).float()

    actual, expected = result(products.kernels), result(PlainInt8(llm))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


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
