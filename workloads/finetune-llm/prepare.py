"""Check the settings, every example, the model and the memory, and fill this node's cache.

train.py can do all this by itself. Doing it first shows a mistake as one message, where torchrun
would bury it under a traceback of its own.
"""

from settings import Settings
from train import read_data


def main() -> None:
    settings = Settings()
    splits = read_data(settings)
    # These take seconds to load, and a bad row need not wait for them.
    from harness.hardware import DTYPES, describe, pick_device, pick_precision
    from loading import Source
    from tasks import encode_prompts
    from tokens import open_dataset

    source = Source.of(settings)
    if settings.task == "merge":
        return
    if settings.task == "generate":
        longest = max(map(len, encode_prompts(source, splits.val)[0]))
    else:
        limit = source.pretrained.limit(settings.max_length)
        longest = open_dataset(splits, source.pretrained.tokenizer, limit, settings.cache).longest
    device = pick_device()
    source.must_quantize(DTYPES[pick_precision(settings.precision, [describe(device)])], device, longest)


if __name__ == "__main__":
    main()
