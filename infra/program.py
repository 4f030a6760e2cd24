"""The stock Pulumi program: one cluster, from the stack's config."""

import atexit
import gc

import pulumi
from pulumi.runtime import config as runtime_config

from .cluster import GpuCluster


def run_program() -> None:
    gc.set_threshold(100_000)  # Or a sixth of the time goes to searching the AWS SDKs for garbage.
    atexit.register(gc.freeze)  # And another sixth, at exit.
    # pulumi.Config answers only for keys asked by name, so it would pass over a misspelt one.
    everything = {**runtime_config.get_config_env(), **runtime_config.CONFIG.get()}
    prefix = f"{pulumi.get_project()}:"
    config = {key.removeprefix(prefix): value for key, value in everything.items() if key.startswith(prefix)}
    pulumi.export("inventory", GpuCluster("gpuherd", config).inventory)
