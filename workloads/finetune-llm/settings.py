"""This workload's own settings."""

from pathlib import Path

from harness.errors import UserError
from harness.options import Options, choice, integer, number, text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_RANK, DEFAULT_ALPHA = 16, 32


def name_or_folder(name: str) -> str:
    value = text(name)
    return str(Path(value).expanduser()) if value.startswith("~") else value


class Settings(Options):
    def __init__(self) -> None:
        super().__init__("finetune-llm", save_minutes=5)
        self.task = choice("TASK", ["train", "evaluate", "generate", "merge"])
        self.model, self.adapter = name_or_folder("MODEL"), name_or_folder("ADAPTER")
        if self.task == "merge" and not self.adapter:
            raise UserError("TASK=merge needs an adapter. Add: --input ADAPTER=job:ID/adapter")
        self.quantize = choice("QUANTIZE", ["auto", "4bit", "none"])
        self.data = text("DATA", "demo")
        self.epochs, self.steps = number("EPOCHS", 1, 0.001), integer("STEPS", 0, 1)
        self.lr = number("LR", 5e-4, 1e-9, 1)
        self.lora_rank, self.lora_alpha = integer("LORA_RANK", 0, 1, 1024), integer("LORA_ALPHA", 0, 1)
        self.max_length = integer("MAX_LENGTH", 0, 16)
        self.batch_tokens = integer("BATCH_TOKENS", 0, 16)
        self.samples = integer("SAMPLES", 3, 0, 100)
        self.max_new_tokens = integer("MAX_NEW_TOKENS", 1024, 1)
