"""TASK=merge: one plain model that computes what the model and its adapter did.

It is written a few matrices at a time, so a node that can train a model in 4 bits can also merge it.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness.distributed import World
from harness.files import write_json, writing
from harness.hardware import DTYPES
from loading import Source
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import save_file
from tasks import finish
from torch import Tensor
from weights import compute_in

SHARD_BYTES = 2**31


def plain_layers(peft: Any) -> dict[Any, Any]:
    """The adapted layers, each with its LoRA layer. Empty unless all that the adapter does is add to their matrices."""
    layers = [layer for layer in peft.modules() if isinstance(layer, LoraLayer)]
    learnt = sum(parameter.requires_grad for parameter in peft.parameters())
    head = peft.get_base_model().get_output_embeddings()
    if learnt != 2 * len(layers) or head in layers:
        return {}
    if any(layer.lora_variant or not layer.lora_A or not hasattr(layer.base_layer, "weight") for layer in layers):
        return {}
    return {layer.base_layer: layer for layer in layers}


def merged_tensors(peft: Any, transposed: set[str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Quantised weights are unpacked, so that the adapter meets the very numbers that it was trained on."""
    plain = plain_layers(peft)
    model = peft.unload() if plain else peft.merge_and_unload()  # peft merges other kinds, all in memory
    for name, parameter in model.named_parameters():
        owner_name, _, kind = name.rpartition(".")
        owner, tensor = model.get_submodule(owner_name), parameter.data
        packed = not tensor.is_floating_point()
        if packed:
            tensor = dequantize_module_weight(owner)
        if kind == "weight" and owner in plain:
            tensor = tensor.float() + plain[owner].get_delta_weight("default").float()
        if packed and owner_name in transposed:
            tensor = tensor.T
        yield name, tensor.to("cpu", dtype).contiguous()
    saved = model.state_dict().keys()
    yield from ((name, buffer.cpu().contiguous()) for name, buffer in model.named_buffers() if name in saved)


def write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def write() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    total = 0
    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > SHARD_BYTES:
            write()
        shard[name] = tensor
        total += tensor.nbytes
    write()
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


@torch.no_grad()
def write_merged(source: Source, device: torch.device, folder: Path) -> None:
    pretrained, quantized = source.pretrained, source.asks_for_4_bits
    # On a CPU, weights in their stored precision are read from their files only when they are used.
    base = pretrained.load(None, device if quantized else torch.device("cpu"), quantized)
    # A CPU runs the adapter in fp32, and rounding the sums to 16 bits would change an answer here and there.
    dtype = DTYPES.get(source.settings.precision, torch.float32 if device.type == "cpu" else base.dtype)
    compute_in(base, dtype)
    with writing(folder) as partial:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        write_shards(partial, merged_tensors(source.with_adapter(base), pretrained.transposed, dtype))
        if hasattr(base.config, "quantization_config"):
            del base.config.quantization_config
        base.config.architectures = [type(base).__name__]
        base.config.dtype = base.config.get_text_config().dtype = dtype
        base.config.save_pretrained(partial)
        base.generation_config.to_json_file(partial / "generation_config.json")
        pretrained.tokenizer.save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt


def merge(source: Source) -> None:
    world, folder = World(source.settings), source.settings.output / "model"
    world.from_main(lambda: write_merged(source, world.device, folder))
    world.print(f"The adapter is merged into {source.pretrained.name}, as {folder.name}/ on the first node")
    finish(source, world, source.asks_for_4_bits, {})
