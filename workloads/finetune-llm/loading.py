"""The model that a task works on: which one, in how many bits, and with which adapter."""

import gc
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama
import torch
from adapter import SEND, Adapter, find_adapter
from harness.distributed import World
from harness.errors import UserError
from harness.hardware import DTYPES, pick_precision, runs_triton
from memory import GIB, Budget, Footprint, free_memory
from model import Lora, new_adapter
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights
from pretrained import Pretrained
from safetensors import SafetensorError
from settings import DEFAULT_ALPHA, DEFAULT_MODEL, DEFAULT_RANK, Settings

OPTIMIZER_BYTES = 16  # for each of the adapter's parameters: its weight, gradient and two moments, in fp32
TOO_LARGE_FOR_FP16 = "This model's numbers are too large for fp16 even before training."


@dataclass(frozen=True)
class Source:
    """Making one reads no weights."""

    settings: Settings
    pretrained: Pretrained
    adapter: Adapter | None
    rank: int
    alpha: int

    @classmethod
    def of(cls, settings: Settings) -> "Source":
        if not settings.adapter:
            pretrained = Pretrained(settings.model or DEFAULT_MODEL)
            rank, alpha = settings.lora_rank or DEFAULT_RANK, settings.lora_alpha or DEFAULT_ALPHA
            return cls(settings, pretrained, None, rank, alpha)
        adapter = find_adapter(settings.adapter)
        name = settings.model or adapter.model
        if not settings.model and (not name or (name.startswith(("/", ".")) and not Path(name).is_dir())):
            raise UserError(f"The adapter's model, {name!r}, is not on this node. Add: --input MODEL=FOLDER")
        has_tokenizer = (adapter.folder / "tokenizer.json").exists()
        pretrained = Pretrained(name, adapter.folder if has_tokenizer else None)
        if adapter.model_parameters not in (None, pretrained.parameters):
            raise misfit(adapter, name)
        if adapter.model_fingerprint not in (None, pretrained.fingerprint):
            if not settings.model:
                raise UserError(f"{name} has changed since the adapter was trained. Add: --input MODEL=FOLDER")
            print(f"Warning: the adapter was trained on {adapter.model}, and MODEL names another", flush=True)
        rank, alpha = adapter.config.get("r", 8), adapter.config.get("lora_alpha", 8)
        for setting, asked, own in ("LORA_RANK", settings.lora_rank, rank), ("LORA_ALPHA", settings.lora_alpha, alpha):
            if asked and asked != own:
                raise UserError(f"{setting} is {asked}, and the adapter has {own}. Leave {setting} empty.")
        return cls(settings, pretrained, adapter, rank, alpha)

    @property
    def seen(self) -> frozenset[int]:
        return frozenset(self.adapter.seen if self.adapter else ())

    @property
    def asks_for_4_bits(self) -> bool:
        """An adapter that was trained on 4 bits has learnt to suit them, so it gets them again."""
        if self.pretrained.stored_bits:
            if self.settings.quantize == "none":
                raise UserError(
                    f"QUANTIZE is none, but {self.pretrained.name} is quantised. Set MODEL to its original."
                )
            return True
        if self.settings.quantize == "auto":
            return bool(self.adapter and self.adapter.quantized)
        return self.settings.quantize == "4bit"

    def can_fuse(self, dtype: torch.dtype, device: torch.device, longest: int) -> bool:
        suits = llama.suits(self.pretrained.config, longest) and self.pretrained.stored_bits != 8
        return suits and runs_triton(torch.empty(0, dtype=dtype, device=device))

    def allows_int8(self, device: torch.device) -> bool:
        """On an H100 or H200, whose instructions the int8 kernels need, unless PRECISION names another."""
        hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
        return hopper and self.settings.task == "train" and self.settings.precision == "auto"

    def optimizer_bytes(self, dtype: torch.dtype) -> int:
        trains = self.settings.task == "train"
        return self.pretrained.adapter_parameters(self.rank) * (OPTIMIZER_BYTES * trains + dtype.itemsize)

    def must_quantize(self, dtype: torch.dtype, device: torch.device, longest: int, sharers: int = 1) -> bool:
        """Whether the weights are held in 4 bits, for examples of up to `longest` tokens. Refuses what cannot fit."""
        pretrained, memory = self.pretrained, free_memory(device) / sharers
        footprint = Footprint.of(pretrained.config, dtype.itemsize, self.can_fuse(dtype, device, longest))

        def needs(quantized: bool, tokens: int) -> float:
            return pretrained.weight_bytes(dtype, quantized) + self.optimizer_bytes(dtype) + footprint.least(tokens)

        choices = [True] if self.asks_for_4_bits else [False, True] if self.settings.quantize == "auto" else [False]
        for quantized in choices:
            if needs(quantized, longest) <= memory:
                return quantized
        remedies = ["a smaller MODEL", "a machine with more memory"]
        if fitting := [tokens for tokens in range(256, longest, 256) if needs(quantized, tokens) <= memory]:
            remedies.insert(0, f"MAX_LENGTH={fitting[-1]}")
        if not quantized:
            remedies.insert(0, "QUANTIZE=auto")
        weights = pretrained.weight_bytes(dtype, quantized) / GIB
        raise UserError(
            f"{pretrained.name} needs about {needs(quantized, longest) / GIB:.1f} GiB for examples of {longest:,} "
            f"tokens ({weights:.1f} for its {pretrained.parameters:,} parameters{' in 4 bits' * quantized}), and "
            f"{'the GPU' if device.type == 'cuda' else 'this node'} has {memory / GIB:.1f}. Every process holds the "
            f"whole model, so use {', '.join(remedies[:-1])} or {remedies[-1]}."
        )

    def with_adapter(self, base: Any) -> Any:
        if not self.adapter:
            return new_adapter(base, self.rank, self.alpha)
        folder, name = str(self.adapter.folder), self.pretrained.name
        try:
            saved = load_peft_weights(folder, "cpu")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of missing weights, which is an error below
                peft = PeftModel.from_pretrained(base, folder, is_trainable=True, torch_device="cpu")
        except SafetensorError as error:
            raise UserError(f"The adapter in {folder} is damaged: {error}. {SEND}") from None
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            raise misfit(self.adapter, name, f"\n{str(error)[:300]}") from None
        loaded = get_peft_model_state_dict(peft, save_embedding_layers=False)
        if {key for key in saved if "lora_" in key} != {key for key in loaded if "lora_" in key}:
            raise misfit(self.adapter, name)
        peft.peft_config["default"].base_model_name_or_path = name
        return peft

    def load(self, world: World, longest: int) -> tuple[Lora, bool]:
        """The model, and whether it is quantised. If fp16 cannot hold its numbers, the run goes on in fp32."""
        settings, device = self.settings, world.device
        dtype = DTYPES[pick_precision(settings.precision, world.hardware)]
        sharers = world.hardware.count(world.hardware[world.rank]) if device.type == "cuda" else 1
        quantized = any(world.gather(self.must_quantize(dtype, device, longest, sharers)))
        if quantized:
            reason = "" if self.asks_for_4_bits else f", since {8 * dtype.itemsize} do not fit"
            world.print(f"The frozen weights are held in {self.pretrained.stored_bits or 4} bits{reason}")
        free = free_memory(device) / sharers
        fused = self.can_fuse(dtype, device, longest) and settings.task != "generate"
        with llama.compiling_kernels(self.pretrained.config, dtype, device) if fused else nullcontext():
            base = self.pretrained.load(dtype, device, quantized)
            torch.manual_seed(settings.seed)
            model = Lora(self.with_adapter(base), fused, self.allows_int8(device))
        if dtype == torch.float16 and any(world.gather(overflows(base, self.pretrained.tokenizer))):
            if settings.precision != "auto":
                raise UserError(f"{TOO_LARGE_FOR_FP16} Set PRECISION=fp32.")
            world.print(f"{TOO_LARGE_FOR_FP16} Using fp32, which is slower.")
            settings.precision = "fp32"
            del base, model
            gc.collect()
            return self.load(world, longest)
        room = free - self.pretrained.weight_bytes(dtype, quantized) - self.optimizer_bytes(dtype)
        model.budget = Budget(model.budget.footprint, room)
        return model, quantized


def misfit(adapter: Adapter, model: str, detail: str = "") -> UserError:
    return UserError(
        f"The adapter in {adapter.folder} does not fit {model}. Set MODEL to what it was trained on.{detail}"
    )


@torch.no_grad()
def overflows(base: Any, tokenizer: Any) -> bool:
    """As Gemma 3 does in fp16, on any text."""
    ids = tokenizer("Here is a line of text.\nIs 12 + 30 = 42? Yes!", return_tensors="pt")["input_ids"]
    return not base(input_ids=ids.to(base.device), use_cache=False).logits.isfinite().all()
