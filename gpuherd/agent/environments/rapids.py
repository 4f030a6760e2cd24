"""A RAPIDS release as the recipe that suits a node's cards."""

from __future__ import annotations

from ..protocol.errors import SetupError
from ..protocol.records import Recipe
from ..system.gpus import Gpu
from . import cuda

_FIRST_WITH_WHEELS = (26, 8)
"""Before it, cuGraph's wheels were only on NVIDIA's own index."""
_LIBRARIES = ("cudf", "dask-cudf", "cudf-polars", "cuml", "cugraph", "nx-cugraph", "cuvs", "cucim")
"""Those of conda's package `rapids`. The name of each wheel ends in its CUDA."""
_ON_A_CPU = ["pandas", "pyarrow", "networkx", "scipy", "dask[distributed,dataframe]"]
_BESIDE = ["jupyterlab", "cryptography"]
"""Dask needs the second to make a certificate."""
_CONDA_CUDA = {11: ">=11.4,<12", 12: ">=12.0,<13", 13: ">=13.0,<14"}


def resolve(recipe: Recipe, cards: list[Gpu]) -> Recipe:
    """Wheels, or conda's packages for an older release. With no card, the libraries that RAPIDS mirrors."""
    if not cards:
        print("The node has no GPU, so pandas, NetworkX and Dask stand in for RAPIDS.", flush=True)
        return {**recipe, "kind": "pip", "name": "pandas, NetworkX and Dask", "lines": [*_ON_A_CPU, *_BESIDE]}
    version = recipe["version"]
    major = _cuda_major(version, cards)
    if _release(version) < _FIRST_WITH_WHEELS:
        packages = [f"rapids={version}", f"cuda-version{_CONDA_CUDA[major]}", *_BESIDE]
        return {**recipe, "kind": "conda", "channels": ["rapidsai", "conda-forge"], "packages": packages}
    lines = [f"{name}-cu{major}=={version}.*" for name in _LIBRARIES]
    lines += [f"dask-cuda=={version}.*", f"xgboost-cu{major}", *_BESIDE]
    return {**recipe, "kind": "pip", "python": ">=3.11", "lines": lines}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))


def _cuda_major(version: str, cards: list[Gpu]) -> int:
    """The newest CUDA that the release, the driver and every card allow."""
    release, driver, oldest = _release(version), cuda.driver(cards), min(cuda.capabilities(cards))
    if release >= (25, 10) and driver >= 580 and oldest >= 7.5:
        return 13
    if oldest < 7.0:
        raise SetupError(
            f"RAPIDS {version} needs compute capability 7.0; {cards[0].name} has {oldest}.",
            "Use a newer GPU.",
        )
    if release < (23, 8):
        return 11
    if driver < 535:
        raise SetupError(
            f"RAPIDS {version} needs NVIDIA driver 535 or later; the node has {cards[0].driver}.",
            "Update the driver, or use a current Deep Learning AMI.",
        )
    return 12
