"""The stock Pulumi program: one cluster, from the stack's config."""

import atexit
import gc
from pathlib import Path

import pulumi
from pulumi.runtime import config as runtime_config

from .cluster import GpuCluster
from .outputs import next_command


def run_program() -> None:
    gc.set_threshold(100_000)  # Or a sixth of the time goes to searching the AWS SDKs for garbage.
    atexit.register(gc.freeze)  # And another sixth, at exit.
    # pulumi.Config answers only for keys asked by name, so it would pass over a misspelt one.
    everything = {**runtime_config.get_config_env(), **runtime_config.CONFIG.get()}
    prefix = f"{pulumi.get_project()}:"
    config = {key.removeprefix(prefix): value for key, value in everything.items() if key.startswith(prefix)}
    cluster = GpuCluster("gpuherd", config, quiet=True)
    # Pulumi prints an output once, at the end. A line of the log it prints up to three times.
    for name, sentence in cluster.terms.items():
        pulumi.export(name, sentence)
    pulumi.export("next", _once_it_exists(cluster))


async def _once_it_exists(cluster: GpuCluster) -> str | None:
    """The next command. The preview of a new cluster has none."""
    return str(next_command(Path.cwd(), pulumi.get_stack())) if await cluster.inventory.is_known() else None
