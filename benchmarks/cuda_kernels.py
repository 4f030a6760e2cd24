"""cuda-lab's kernels beside PyTorch's, on the same tensors. Needs a GPU and nvcc.

Run `python benchmarks/cuda_kernels.py`. Each closing line is one comparison, as JSON.
"""

import json
import statistics
import sys
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workloads" / "cuda-lab"))
from attention import HEAD_SIZES, TOLERANCE, operations
from device import Gpu

ELEMENTS = 2**28
BATCH, HEADS, LENGTH = 4, 16, 4096
ROUNDS, CALLS = 7, 20
BACK_ENDS = [("cuDNN", SDPBackend.CUDNN_ATTENTION, 0), ("flash", SDPBackend.FLASH_ATTENTION, 0.7)]


def compare(gpu, name, target, unit, amount, ours, peer):
    """The two take turns, so that a card which slows as it warms is as slow for both."""

    def rate(work):
        work()  # Keeps the GPU busy while the timed calls are queued.
        return amount * CALLS * 1000 / gpu.once_ms(lambda: [work() for _ in range(CALLS)])

    rounds = [(rate(ours), rate(peer)) for _ in range(ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return {
        "name": name,
        "ratio": ours / peer,
        "target": target,
        "unit": unit,
        "ours": ours,
        "peer": peer,
    }


def vector_add(gpu):
    a, b, total = torch.rand(3, ELEMENTS, device="cuda")
    ours = partial(gpu.call, "vector_add", a.data_ptr(), b.data_ptr(), total.data_ptr(), ELEMENTS)
    ours()
    if not torch.equal(total, a + b):
        raise SystemExit("vector_add.cu gives a wrong sum.")
    peer = partial(torch.add, a, b, out=total)
    return compare(gpu, "vector add", 0.95, "GB/s", 3 * a.nbytes / 1e9, ours, peer)


def attention(gpu, size, causal):
    """Beside each of SDPA's two fast back ends."""
    name = f"attention, head size {size}{', causal' if causal else ''}"
    q, k, v, out = tensors = torch.randn(4, BATCH, HEADS, LENGTH, size, device="cuda", dtype=torch.float16)
    shape = (BATCH * HEADS, LENGTH, size)
    ours = partial(gpu.call, "attention_tensor", *(each.data_ptr() for each in tensors), *shape, causal)
    ours()
    expected = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    error = float((out - expected).abs().max())
    if not error < TOLERANCE:
        raise SystemExit(f"{name}: the error is {error}, over {TOLERANCE}.")
    peer = partial(scaled_dot_product_attention, q, k, v, is_causal=causal)
    for label, backend, target in BACK_ENDS:
        with sdpa_kernel(backend):
            result = compare(
                gpu, f"{name}, beside {label}", target, "TFLOP/s", operations(*shape, causal) / 1e12, ours, peer
            )
        yield {**result, "error": error}


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU and a CUDA build of PyTorch.")
    major, minor = torch.cuda.get_device_capability()
    gpu = Gpu(10 * major + minor)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    results = [vector_add(gpu)]
    if major >= 8:
        for size, causal in product(HEAD_SIZES, (False, True)):
            results += attention(gpu, size, causal)
    else:
        print("Skipped attention: PyTorch's flash back end needs compute capability 8.0.")
    for result in results:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
