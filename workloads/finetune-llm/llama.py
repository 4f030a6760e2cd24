"""A faster pass through the models that are built like Llama, on their own modules and weights.

A pass's examples lie end to end. Nothing here waits for torch.compile.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from batches import NO_LABEL, Batch
from int8 import Int8Products
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from weights import dense_weight, has_usual_4_bits, is_4bit

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
HEAD_SIZES = (16, 32, 64, 128)
TOKENS_MULTIPLE = 64  # the attention's block


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def suits(config: Any, longest: int) -> bool:
    """Whether this pass computes a model with this configuration, for examples of up to `longest` tokens."""
    if config.model_type not in FAMILY:
        return False
    window = getattr(config, "sliding_window", None) or longest
    usual = config.hidden_act == "silu" and not config.attention_dropout
    return usual and head_size(config) in HEAD_SIZES and window >= longest


@contextmanager
def compiling_kernels(config: Any, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Run each kernel once in a thread of its own meanwhile, so that the first pass need not compile them in turn."""
    kernels, attention, tokens = import_module("fused"), import_module("fused_attention"), TOKENS_MULTIPLE
    size, heads, key_heads = head_size(config), config.num_attention_heads, config.num_key_value_heads

    def blank(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)

    def both_ways(function: Any, *inputs: Any) -> None:
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            outputs = function(*inputs)
            output = outputs[-1] if isinstance(outputs, tuple) else outputs
            if output.requires_grad:
                output.backward(torch.zeros_like(output))

    stream, inner = blank(tokens, config.hidden_size), config.intermediate_size
    queries, keys = blank(tokens, heads, size).detach(), blank(tokens, key_heads, size).detach()
    angles, figures = blank(tokens, size), torch.zeros(heads, tokens, device=device)
    firsts = torch.zeros(tokens, dtype=torch.int32, device=device)
    ends, known = firsts + tokens, (figures, queries, figures)
    calls = [
        (kernels.attention, queries, keys, keys, firsts, ends, 1.0),
        (partial(attention.gradient_of_queries, scale=1.0), queries, keys, keys, firsts, queries, *known),
        (partial(attention.gradients_of_keys, scale=1.0), queries, keys, keys, ends, *known),
        (kernels.add_and_norm, stream, stream, blank(config.hidden_size), 1e-6),
        (kernels.rotate, blank(tokens, heads, size), angles, angles),
        (kernels.gate, blank(tokens, inner), blank(tokens, inner)),
        (kernels.cross_entropy, blank(1, config.vocab_size), firsts[:1].long()),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        started = [pool.submit(both_ways, *call) for call in calls]
        yield
    for each in started:
        each.result()


def has_plain_lora(decoder: Any) -> bool:
    """Whether every projection has the same plain LoRA and nothing else learns. An ADAPTER may be of another kind."""
    projections = [module for name, module in decoder.layers.named_modules() if name.endswith("_proj")]
    for module in projections:
        if not isinstance(module, LoraLayer) or module.lora_variant:
            return False
        if type(module.base_layer) is not nn.Linear and not is_4bit(module.base_layer):
            return False
        if not isinstance(module.lora_dropout["default"], nn.Identity):
            return False
    learning = sum(parameter.requires_grad for parameter in decoder.parameters())
    kinds = {(module.r["default"], module.scaling["default"]) for module in projections}
    return learning == 2 * len(projections) and len(kinds) == 1


def int8_products(decoder: Any) -> Int8Products | None:
    """None unless every projection is in 4 bits, in the layout that their kernels read."""
    layers = [module.base_layer for module in decoder.layers.modules() if isinstance(module, LoraLayer)]
    return Int8Products(layers, decoder.dtype) if all(map(has_usual_4_bits, layers)) else None


class Projections(torch.autograd.Function):
    """LoRA layers that share their input. `matrices` are their A matrices, then their B matrices.

    Each frozen product adds itself to the adapter's output as it is written, which saves a pass over the result.
    Weights in 4 bits are unpacked for one product at a time.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bases: list[Any], scale: float, int8: Int8Products | None, *matrices: Tensor
    ) -> tuple[Tensor, ...]:
        down, ups = torch.cat(matrices[: len(bases)]).mul_(scale), matrices[len(bases) :]
        low, outputs = x @ down.T, []
        parts = low.chunk(len(bases), dim=1)
        if int8:
            outputs = int8.outputs(x, bases, parts, ups)
        else:
            for base, part, up in zip(bases, parts, ups, strict=True):
                outputs.append(nn.functional.linear(part, up, base.bias).addmm_(x, dense_weight(base).T))
        ctx.save_for_backward(x, low, down, *ups)
        ctx.bases, ctx.scale, ctx.int8 = bases, scale, int8
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, *ups = ctx.saved_tensors
        d_low, d_ups, d_x = torch.empty_like(low), [], None
        parts, d_parts = low.chunk(len(ups), dim=1), d_low.chunk(len(ups), dim=1)
        for d_output, up, part, d_part in zip(d_outputs, ups, parts, d_parts, strict=True):
            torch.mm(d_output, up, out=d_part)
            d_ups.append(d_output.T @ part)
        d_downs = (d_low.T @ x).mul_(ctx.scale).chunk(len(ups))
        if ctx.needs_input_grad[0] and ctx.int8:
            d_x = ctx.int8.input_gradient(d_outputs, ctx.bases, d_parts, down.chunk(len(ups)))
        elif ctx.needs_input_grad[0]:
            d_x = d_low @ down
            for d_output, base in zip(d_outputs, ctx.bases, strict=True):
                d_x.addmm_(d_output, dense_weight(base))
        return d_x, None, None, None, *d_downs, *d_ups


def adapted(int8: Int8Products | None, x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    scale = 0.0 if layers[0].disable_adapters else layers[0].scaling["default"]
    downs = [layer.lora_A["default"].weight.to(x.dtype) for layer in layers]
    ups = [layer.lora_B["default"].weight.to(x.dtype) for layer in layers]
    bases = [layer.base_layer for layer in layers]
    outputs: tuple[Tensor, ...] = Projections.apply(x, bases, scale, int8, *downs, *ups)  # type: ignore[no-untyped-call]
    return outputs


@dataclass(frozen=True)
class Sequence:
    """The examples of a pass, end to end."""

    ids: Tensor
    positions: Tensor
    firsts: Tensor  # for each token, where its example begins
    ends: Tensor  # and where the next one does
    answers: Tensor  # the places that have a label
    labels: Tensor  # of those places

    @classmethod
    def of(cls, batch: Batch, most_answers: int | None = None) -> "Sequence":
        """With `most_answers`, a bound for any row, the shapes are fixed and the host never waits, as a graph needs.

        Padding then stays, each cell as an example of its own, and some of the `answers` have no label.
        """
        cells, device = torch.stack(batch[:3]), batch.ids.device
        if most_answers is None:
            cells = cells[:, torch.arange(cells.size(2), device=device) < batch.lengths[:, None]]
        cells = cells.flatten(1)
        filler = 0, -cells.size(1) % TOKENS_MULTIPLE
        ids, positions = nn.functional.pad(cells[:2], filler)
        labels = nn.functional.pad(cells[2], filler, value=NO_LABEL)
        firsts = (torch.arange(len(ids), device=device) - positions).int()
        ends = torch.searchsorted(firsts, firsts, right=True, out_int32=True)
        count = int((labels != NO_LABEL).sum()) if most_answers is None else len(batch.ids) * most_answers
        answers = (labels == NO_LABEL).to(torch.uint8).argsort(stable=True)[:count]
        return cls(ids, positions, firsts, ends, answers, labels[answers])


def answer_states(
    kernels: ModuleType, int8: Int8Products | None, decoder: Any, sequence: Sequence, recomputed: int
) -> Tensor:
    """The final hidden states at the places that have a label. The first `recomputed` layers keep only their input."""
    project = partial(adapted, int8)

    def add_and_norm(stream: Tensor, update: Tensor, norm: Any) -> Any:
        return kernels.add_and_norm(stream, update, norm.weight, norm.variance_epsilon)

    def attend(attention: Any, x: Tensor) -> Tensor:
        projected = project(x, attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (each.view(len(x), -1, attention.head_dim) for each in projected)
        if hasattr(attention, "q_norm"):
            query, key = head_norm(query, attention.q_norm), head_norm(key, attention.k_norm)
        query, key = kernels.rotate(query, cosines, sines), kernels.rotate(key, cosines, sines)
        mixed: Tensor = kernels.attention(query, key, value, sequence.firsts, sequence.ends, attention.scaling)
        return mixed.flatten(1)

    def run_layer(layer: Any, stream: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        stream, x = add_and_norm(stream, update, layer.input_layernorm)
        x = attend(layer.self_attn, x)
        if layer is last:  # nothing reads the other places from here on
            stream, x = stream.index_select(0, sequence.answers), x.index_select(0, sequence.answers)
        stream, x = add_and_norm(stream, project(x, layer.self_attn.o_proj)[0], layer.post_attention_layernorm)
        x = kernels.gate(*project(x, layer.mlp.gate_proj, layer.mlp.up_proj))
        return stream, project(x, layer.mlp.down_proj)[0]

    stream, last = decoder.embed_tokens(sequence.ids), decoder.layers[-1]
    cosines, sines = (each[0].contiguous() for each in decoder.rotary_emb(stream, sequence.positions[None]))
    update = zeros = torch.zeros_like(stream)
    with torch.autocast(stream.device.type, enabled=False):  # all is in the weights' precision already
        for number, layer in enumerate(decoder.layers):
            if number < recomputed:
                inputs = stream + update, zeros  # one tensor to keep instead of two
                stream, update = checkpoint(run_layer, layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                stream, update = run_layer(layer, stream, update)
        states: Tensor = add_and_norm(stream, update, decoder.norm)[1]
    return states


def head_norm(x: Tensor, norm: Any) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
