"""The recipes of container images. One that is built changes with the files that go into it, and with no others."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.agent.protocol.records import Recipe
from gpuherd.core.errors import suggest

from .definition import Workload
from .requirements import fingerprint, relative
from .yaml_file import read_text

_SCHEMES = ("docker", "oras", "library", "shub", "https", "http")
_IMAGE_ENDINGS = (".sif", ".simg", ".img", ".sqfs")
_DEFINITION_ENDING = ".def"
_IMAGE_START = re.compile(rb"#!/usr/bin/env run-singularity|.{32}SIF_MAGIC|hsqs", re.DOTALL)
"""SIF, and the squashfs of older images."""


def docker(image: str, *_: object) -> Recipe:
    image = image.removeprefix("docker://")
    if not re.fullmatch(r"\w[\w.:/@-]*", image):
        raise WorkloadError(f"{image!r} is not the name of a Docker image.", "Write one like pytorch/pytorch:latest.")
    return {"image": image}


def dockerfile(name: str, workload: Workload, entries: list[Entry]) -> Recipe:
    path = _uploaded(name, workload, entries, "Put it in the workload's folder, and not in .gitignore.")
    text = read_text(workload.folder / path)
    sources = []
    for words in re.findall(r"(?im)^\s*(?:COPY|ADD)\s+(.+)", text.replace("\\\n", " ")):
        sources += [source.lstrip("/") for source in re.findall(r"""[^\s\[\],'"]+""", words)[:-1]]
    used = entries if "type=bind" in text else _matching(sources, entries)
    return {"path": path, "text": manifest.digest(text.encode()), "local": fingerprint(used)}


def apptainer(name: str, workload: Workload, entries: list[Entry]) -> Recipe:
    """`name` is an address, a path on the node, or an image or a definition in the workload's folder."""
    if "://" in name:
        if name.partition("://")[0] not in _SCHEMES:
            known = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
            raise WorkloadError(f"Apptainer cannot fetch {name}.", f"It takes addresses that start with {known}.")
        return {"image": name}
    if name.startswith(("node:", "/", "~")):
        path = name.removeprefix("node:")
        if not path.startswith(("/", "~")):
            raise WorkloadError(f"{name} is no absolute path.", "Write one like node:/data/images/torch.sif.")
        return {"path": path}
    remedy = "Put it in the workload's folder and not in .gitignore, or give its absolute path on the node."
    path = _uploaded(name, workload, entries, remedy)
    with (workload.folder / path).open("rb") as file:
        is_image = _IMAGE_START.match(file.read(64))
    if is_image:
        return {"path": path, "local": fingerprint(entry for entry in entries if entry.path == path)}
    text = "" if path.endswith(_IMAGE_ENDINGS) else read_text(workload.folder / path)
    if not re.search(r"(?im)^\s*Bootstrap\s*:", text):
        raise WorkloadError(
            f"{name} is neither an Apptainer image nor a definition with a `Bootstrap:` line.",
            "If Git LFS keeps it, run `git lfs pull`. For a Dockerfile, write `environment: {dockerfile: PATH}`.",
        )
    return {"lines": text.split("\n"), "local": fingerprint(_matching(_copied(text), entries))}


def _copied(definition: str) -> list[str]:
    """The paths that a definition reads. Its %setup section is a script on the node, and may read any."""
    if re.search(r"(?im)^\s*%setup\b", definition):
        return ["."]
    sources = re.findall(r"(?im)^\s*From\s*:\s*(\S+)", definition)
    for section in re.findall(r"(?ims)^\s*%(?:app)?files\b[^\n]*(.*?)(?=^\s*%|\Z)", definition):
        sources += [quoted or bare for quoted, bare in re.findall(r'(?m)^\s*(?:"([^"]+)"|([^\s#]\S*))', section)]
    return sources


def _uploaded(name: str, workload: Workload, entries: list[Entry], remedy: str) -> str:
    """The file's path in the workload's folder, as the node gets that."""
    if not (workload.folder / name).is_file():
        endings = (*_IMAGE_ENDINGS, _DEFINITION_ENDING, "Dockerfile")
        nearby = [path.name for path in workload.folder.iterdir() if path.name.endswith(endings)]
        raise WorkloadError(f"The environment {name} is no file in {workload.folder}.", suggest(name, nearby) or remedy)
    paths = {entry.path for entry in entries if entry.is_file}
    for path in (Path(name).as_posix(), relative(workload.folder / name, workload.folder)):
        if path in paths:
            return path
    raise WorkloadError(f"{name} would not reach the node.", remedy)


def _matching(sources: Iterable[str], entries: list[Entry]) -> list[Entry]:
    """What a copy of these files, folders and patterns takes. A source with a variable in it may be any."""
    used = []
    for source in sources:
        pattern = Path(source).as_posix()
        pattern = "*" if pattern == "." or "$" in pattern or "{" in pattern else pattern
        used += [entry for entry in entries if fnmatch.fnmatch(f"{entry.path}/", f"{pattern}/*")]
    return used
