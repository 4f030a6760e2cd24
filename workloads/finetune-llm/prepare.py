"""Check the settings, every example, the model and the memory, and fill this node's cache.

train.py can do all this by itself. Doing it first shows a mistake as one message, where torchrun
would bury it under a traceback of its own.
"""

from examples import read_examples
from settings import Settings


def main() -> None:
    settings = Settings()
    examples = read_examples(settings.data)
    # These take seconds to load, and a bad row need not wait for them.
    from batches import row_width
    from harness.hardware import DTYPES, describe, pick_device, pick_precision
    from pretrained import Pretrained
    from tokens import open_dataset

    pretrained = Pretrained(settings.model, settings.max_length)
    data = open_dataset(examples, pretrained.tokenizer, pretrained.max_length, settings.cache)
    device = pick_device()
    dtype = DTYPES[pick_precision(settings.precision, [describe(device)])]
    pretrained.must_recompute(row_width(data.longest, pretrained.max_length, packed=True), dtype, device)


if __name__ == "__main__":
    main()
