"""The environments that a node has built: one for each recipe, kept up to date with the workload's own packages."""

from __future__ import annotations

import json
import os
import re
import stat
import time
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..files.blobs import Blobs
from ..files.checkout import Checkout, is_cache
from ..protocol import manifest
from ..protocol.errors import DISK_FULL, HerdError, SetupError
from ..protocol.manifest import Entry
from ..protocol.records import Recipe
from ..system import disk
from ..system.gpus import Gpu
from . import accelerate, copies, cuda, originals, sources, variables
from .sources import OwnPackage

if TYPE_CHECKING:
    from .install import Site

_VERSION = 2
_ADVICE = {
    r"Python\.h: No such file": "The node's Python has no headers. Install python3-dev there, or use environment.yml.",
    r"CUDA_HOME|nvcc\W+(command )?not found|No such file or directory: '\S*nvcc'": (
        "A package compiles with nvcc, which is not on the node's PATH. Add `login: true` if your login has it, "
        "or cuda-toolkit to an environment.yml."
    ),
    r"No such file or directory: '\S*(gcc|g\+\+|cc|c\+\+)'|command '\S+' failed: No such file": (
        "A package needs a compiler. Install build-essential on the node, or add compilers to an environment.yml."
    ),
    r"build backend returned an error.*No module named": (
        "A package imports another while it builds. List that one too, or install both in workload.yaml: "
        "`setup: pip install OTHER && pip install --no-build-isolation PACKAGE`."
    ),
    r"ABI tag|Python implementation tag|requires Python|current Python version": (
        "A pinned package is not made for this Python. Name the one that you use in a file .python-version, like 3.11."
    ),
    r"unable to detect version": "The version comes from git. Commit the project once, and install git on the node.",
    r"could not read Username|Permission denied \(publickey|401 Unauthorized": (
        "The node has none of your logins. Put ${TOKEN} in the https address, and `secrets: [TOKEN]` in workload.yaml."
    ),
    r"Failed to fetch|Could not resolve host|dns error|Download error": (
        "The node cannot reach an address above. If your login there sets a proxy, add `login: true` to workload.yaml."
    ),
}


class Built(TypedDict, total=False):
    """The record beside a finished environment."""

    name: str
    python: bool
    added: list[Entry]
    """What the build left among the sources, such as compiled extensions. Every job needs it."""
    edition: str
    fingerprint: str
    own: list[OwnPackage]
    setup: str
    """A digest of the files that `setup` may have used."""
    from_setup: list[str]
    """The names of those in `own` that it installed."""


def provide(recipe: Recipe, checkout: Checkout, entries: list[Entry], cards: list[Gpu]) -> tuple[Path, list[Entry]]:
    """The checkout's own copy of the environment, and what belongs in the checkout with it."""
    # An editable install points into the checkout, so it serves only that one.
    bound = bool(recipe.get("editable") or recipe.get("setup")) and str(checkout.folder)
    identity = [_VERSION, {**recipe, "name": "", "torch": ""}, cuda.torch_backend(cards), bound]
    copy = copies.place_for(checkout)
    prefix = copy.with_name(manifest.digest(json.dumps(identity, sort_keys=True).encode())[:16])
    record = prefix.with_suffix(".json")
    with disk.locked(prefix.with_suffix(".lock"), lambda: print("Waiting for another build of it", flush=True)):
        current = copies.take_if_current(prefix, disk.read_record(record, Built).get("edition", ""), copy)
        if not current:
            originals.check(checkout.root, prefix)
        built = disk.read_record(record, Built)
        edited = [each for each in built.get("own", ()) if each["digest"] != sources.digest_of(each, entries)]
        usable = (
            built
            and (not built["python"] or (prefix / "bin" / "python").exists())
            and built["setup"] == sources.setup_digest(recipe.get("setup", ""), entries)
            and not any(each["name"] in built["from_setup"] for each in edited)
        )
        if edited or not usable:
            originals.check_others(checkout.root, prefix)
            built, current = _make(recipe, prefix, checkout, entries, cards, built if usable else {}, edited), False
            checkout.update(entries)
        if not current:
            if "fingerprint" not in built:
                disk.write_json(record, {**built, "fingerprint": originals.fingerprint(prefix)})
            copies.make(prefix, built["edition"], copy)
        return copy, [Entry(*fields) for fields in built["added"]]


def _make(
    recipe: Recipe,
    prefix: Path,
    checkout: Checkout,
    entries: list[Entry],
    cards: list[Gpu],
    before: Built,
    edited: list[OwnPackage],
) -> Built:
    from .install import Site
    from .installers import Failed, Installers

    site = Site(
        Installers(checkout.root), prefix, checkout.folder / recipe.get("folder", ""), cuda.torch_backend(cards)
    )
    if recipe.get("setup"):  # It may patch a package, which must not reach the installers' caches.
        site.tools.variables.update(UV_LINK_MODE="copy", MAMBA_ALWAYS_COPY="true")
    sources.outdate_cached_builds(checkout.folder, entries)
    began = time.monotonic()
    try:
        built = _rebuild(site, recipe, checkout, before, edited) if before else _build(site, recipe, checkout, entries)
    except (Failed, HerdError) as failure:
        if not before:
            disk.remove(prefix)
        raise failure if isinstance(failure, HerdError) else _explain(recipe, str(failure)) from None
    print(f"Built it in {time.monotonic() - began:.0f} s", flush=True)
    own = sources.own_packages(prefix, checkout.folder, entries)
    added = _added(checkout, entries) if recipe.get("setup") or any(each["editable"] for each in own) else []
    kept = {fields[0]: Entry(*fields) for fields in [*built.get("added", ()), *added]}
    return {**built, "own": own, "added": list(kept.values()), "edition": os.urandom(8).hex()}


def _build(site: Site, recipe: Recipe, checkout: Checkout, entries: list[Entry]) -> Built:
    from . import builders

    print(f"Building the environment from {recipe['name']}", flush=True)
    disk.remove(site.prefix.with_suffix(".json"))
    disk.remove(site.prefix)  # What an interrupted build left.
    builders.build(site, recipe)
    conda = recipe["kind"] == "conda"
    if recipe["kind"] != "host":
        uv = site.tools.uv() if not conda or recipe.get("lines") else None
        variables.add_commands(site.prefix, uv, site.tools.micromamba() if conda else None)
    from_setup = _run_setup(site, recipe, checkout, entries) if recipe.get("setup") else []
    if (site.prefix / "bin" / "accelerate").exists():  # `uv run` looks here first, whatever PATH says.
        accelerate.write(site.prefix / "bin")
    return {
        "name": recipe["name"],
        "from_setup": from_setup,
        "python": (site.prefix / "bin" / "python").exists(),
        "setup": sources.setup_digest(recipe.get("setup", ""), entries),
    }


def _run_setup(site: Site, recipe: Recipe, checkout: Checkout, entries: list[Entry]) -> list[str]:
    """Returns the names of the workload's packages that it installed."""
    from .installers import Failed

    print("Running `setup`", flush=True)
    for path, status in disk.walk(site.prefix):  # A cache's file is read-only once a large environment has shared it.
        if stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IWUSR:
            os.chmod(site.prefix / path, status.st_mode | stat.S_IWUSR)
    earlier = sources.own_packages(site.prefix, checkout.folder, entries)
    (checkout.root / "cache").mkdir(exist_ok=True)
    inside = variables.inside(checkout.root, site.prefix, site.folder, recipe["kind"] == "host")
    given = {"CACHE_DIR": str(checkout.root / "cache"), **recipe.get("variables", {}), **inside}
    script = [*variables.wrapper(site.prefix), "bash", "-e", "-o", "pipefail", "-c", recipe["setup"], "setup"]
    try:
        site.tools.run_with(given, script, checkout.folder)
    except Failed as failure:
        raise _explain({"name": "`setup`"}, str(failure), "The `setup` script failed.") from None
    return [each["name"] for each in sources.own_packages(site.prefix, checkout.folder, entries) if each not in earlier]


def _rebuild(site: Site, recipe: Recipe, checkout: Checkout, before: Built, edited: list[OwnPackage]) -> Built:
    from .install import install

    names = {each["name"] for each in edited}
    print(f"Rebuilding {', '.join(sorted(names))}, whose files have changed", flush=True)
    # Should this be cut short, the same packages are built again, whatever the files are by then.
    own = [{**each, "digest": ""} if each["name"] in names else each for each in before["own"]]
    before.pop("fingerprint", None)
    disk.write_json(site.prefix.with_suffix(".json"), {**before, "own": own})
    for each in edited:
        line = f"{'-e ' if each['editable'] else ''}{(checkout.folder / each['folder']).as_uri()}"
        install(site, [line], ["--no-deps", f"--reinstall-package={each['name']}", *recipe.get("options", ())], [])
    # Nothing that the last build compiled may outlive its source.
    tops = tuple("" if each["folder"] == "." else f"{each['folder']}/" for each in edited)
    whole = recipe.get("setup") or len(edited) < len(before["own"])
    return {**before, "added": [each for each in before["added"] if whole or not each[0].startswith(tops)]}


def _explain(recipe: Recipe, said: str, cause: str = "") -> HerdError:
    from .install import pinned_build

    if "No space left" in said:
        return DISK_FULL
    known = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, " ".join(said.split()))]
    if (build := pinned_build(recipe.get("lines", ()))) and f"+{build}" in said:
        known = [
            f"A +{build} build is only in PyTorch's own index, and the node did not get this one there. "
            f"Without +{build}, it takes the build that fits."
        ]
    usual = f"The installer's own words are above, and in setup.txt. Does {recipe['name']} install on Linux?"
    remedy = next(iter(known), recipe.get("advice") or ("Its output is above, and in setup.txt." if cause else usual))
    return SetupError(cause or f"The environment from {recipe['name']} could not be built.", remedy)


def _added(checkout: Checkout, entries: list[Entry]) -> list[Entry]:
    blobs, known, added = Blobs(checkout.root), {entry.path for entry in entries}, []
    for path, status in disk.walk(checkout.folder, lambda path: not is_cache(f"{checkout.folder}/{path}")):
        if path in known:
            continue
        if stat.S_ISREG(status.st_mode):
            digest = blobs.add((checkout.folder / path).read_bytes())
            added.append(Entry(path, digest, status.st_size, status.st_mode, int(status.st_mtime)))
        elif stat.S_ISLNK(status.st_mode):
            added.append(Entry(path, os.readlink(checkout.folder / path), 0, stat.S_IFLNK, 0))
        elif stat.S_ISDIR(status.st_mode):
            added.append(Entry(path, "", 0, status.st_mode, 0))
    return added
