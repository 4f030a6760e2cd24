"""Where the examples are: a file, a folder, or a data set on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from formats import MOST_BYTES, SUFFIXES, text_size
from harness.errors import UserError

SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation", "eval", "dev"}, "test": {"test"}}
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # of a data set, and no part of it
UNREADABLE = (".arrow", *(suffix + packing for suffix in SUFFIXES for packing in (".gz", ".zst", ".bz2", ".xz")))
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.+-]+))?")
UPLOAD = "To upload a file or a folder, use: --input DATA=PATH"
TOKEN = "Then export HF_TOKEN and, for fab deploy, add: --secret HF_TOKEN"


def find_files(data: str) -> tuple[list[Path], list[Path]]:
    """The files to train on and those to validate on, told apart by their names or their folders'."""
    place = Path(data).expanduser()
    if place.is_file():
        train, val = [place], []
    elif place.is_dir():
        names = [path.relative_to(place).as_posix() for path in sorted(place.rglob("*")) if path.is_file()]
        splits = split_files(data, {name: name for name in names})
        train, val = ([place / name for name in names] for names in splits)
    elif (named := HUB_NAME.fullmatch(data)) and not data.lower().endswith(SUFFIXES):
        train, val = download(named[1], named[2])
    else:
        raise UserError(f"DATA is {str(place)!r}, which is not on this node. {UPLOAD}")
    check_size(data, map(text_size, train + val))
    return train, val


def check_size(data: str, sizes: Iterable[int]) -> None:
    if (size := sum(sizes)) > MOST_BYTES:
        raise UserError(f"{data} holds {size / 2**30:.1f} GiB, and the limit is 1 GiB. Train on a sample of it.")


def split_files(data: str, labels: dict[str, str]) -> tuple[list[str], list[str]]:
    """`labels` has for each file the words that tell its split."""
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for name, label in labels.items():
        if re.search(r"(^|/)\.", name) or name.endswith(DESCRIPTIONS):
            continue
        if name.lower().endswith(UNREADABLE) and name.rpartition(".")[0] not in labels:
            raise UserError(f"{name} in {data} cannot be read as it is. Unpack it, or save it as Parquet.")
        if name.lower().endswith(SUFFIXES):
            words = set(re.findall("[a-z]+", label.lower()))
            splits[next((split for split, marks in SPLITS.items() if words & marks), "train")].append(name)
    if not any(splits.values()):
        raise UserError(f"{data} holds no examples. Add a train.jsonl, a train.csv or a train.parquet.")
    return splits["train"], splits["val"] or splits["test"]


def download(name: str, subset: str | None) -> tuple[list[Path], list[Path]]:
    """Only the files that are used. No code from the Hub is run."""
    from httpx import HTTPError
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        about = HfApi().dataset_info(name, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in about.siblings or ()}
        configs = (about.card_data.get("configs") if about.card_data else None) or []
        splits = split_files(name, labelled_files(name, subset, configs, sorted(sizes)))
        check_size(name, (sizes[file] for files in splits for file in files))
        train, val = (
            [Path(hf_hub_download(name, file, repo_type="dataset", revision=about.sha)) for file in files]
            for files in splits
        )
    except GatedRepoError:
        raise UserError(f"The data set {name} is gated. Ask for access on its page. {TOKEN}") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"DATA is {name!r}, which is neither on this node nor a public data set on the Hub. {UPLOAD}\n"
            f"For a private data set, make a token. {TOKEN}"
        ) from None
    except (OSError, ValueError, HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not on this node, and the Hub did not send it: {reason}\n{UPLOAD}") from None
    return train, val


def labelled_files(name: str, subset: str | None, configs: list[Any], files: list[str]) -> dict[str, str]:
    """The files of one subset, each with its split's name, as the data set's card lists them."""
    subsets = {config["config_name"]: config for config in configs}
    if not subsets and not subset:
        return {file: file for file in files}
    defaults = (key for key, config in subsets.items() if config.get("default") or key == "default")
    config = subsets.get(subset or next(iter(subsets) if len(subsets) == 1 else defaults, None))
    if not config:
        choices = ", ".join(f"{name}:{key}" for key in subsets) or name
        raise UserError(f"{name} has {f'no subset {subset}' if subset else 'several subsets'}. Set DATA to: {choices}")
    folder = config.get("data_dir", "")
    labels: dict[str, str] = {}
    for entry in listed(config.get("data_files", "*")):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        for pattern in listed(patterns):
            labels |= {file: split or file for file in files if fnmatch(file, str(Path(folder, pattern)))}
    return labels


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
