"""This workload's own settings."""

from pathlib import Path

from harness.options import Options, integer, number, text


class Settings(Options):
    def __init__(self) -> None:
        super().__init__("finetune-llm", save_minutes=5)
        model = text("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
        self.model = str(Path(model).expanduser()) if model.startswith("~") else model
        self.data = text("DATA", "demo")
        self.epochs, self.steps = number("EPOCHS", 1, 0.001), integer("STEPS", 0, 1)
        self.lr = number("LR", 5e-4, 1e-9, 1)
        self.lora_rank, self.lora_alpha = integer("LORA_RANK", 16, 1, 1024), integer("LORA_ALPHA", 32, 1)
        self.max_length = integer("MAX_LENGTH", 1024, 16, 32_768)
        self.batch_tokens = integer("BATCH_TOKENS", 0, 16)
        self.samples = integer("SAMPLES", 3, 0, 100)
