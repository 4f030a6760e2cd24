"""An adapter's folder: peft's own files, the tokenizer, and a record of how the adapter was trained."""

import json
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.files import write_json

CONFIG, RECORD, VERSION = "adapter_config.json", "training.json", 1
SEND = "Send one with --input ADAPTER=job:ID/adapter or --input ADAPTER=FOLDER."


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    # Only an adapter from this workload says these.
    model_fingerprint: str | None = None
    model_parameters: int | None = None
    quantized: bool | None = None
    seen: Set[int] = frozenset()  # the digests of the examples that it was trained on

    @property
    def model(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")


def find_adapter(name: str) -> Adapter:
    """In this folder, or in a job's outputs."""
    folder = Path(name) if (Path(name) / CONFIG).is_file() else Path(name) / "adapter"
    if not (folder / CONFIG).is_file():
        raise UserError(f"ADAPTER is {name!r}, which is no folder with an {CONFIG} on this node. {SEND}")
    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} lacks the adapter's weights, adapter_model.safetensors. {SEND}")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if config["peft_type"] != "LORA":
            raise UserError(f"{folder} holds an adapter of the kind {config['peft_type']}, and not LoRA. {SEND}")
        if not (folder / RECORD).exists():
            return Adapter(folder, config)
        record = json.loads((folder / RECORD).read_bytes())
        if record["version"] > VERSION:
            raise UserError(f"{folder / RECORD} is from a later version of this workload. Use that version.")
        seen = {int(digest, 16) for digest in record["examples"]}
        return Adapter(folder, config, record["model"], record["model_parameters"], record["quantized"], seen)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The adapter in {folder} is damaged: {error!r}. {SEND}") from None


def write_record(folder: Path, model_fingerprint: str, model_parameters: int, quantized: bool, seen: Set[int]) -> None:
    digests = [f"{digest:016x}" for digest in sorted(seen)]
    record = {
        "version": VERSION,
        "model": model_fingerprint,
        "model_parameters": model_parameters,
        "quantized": quantized,
        "examples": digests,
    }
    write_json(folder / RECORD, record)
