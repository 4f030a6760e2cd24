"""One forward and backward pass into the flat gradient: eager or compiled, and replayed as a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from .optimizers import FlatOptimizer

Batch = Sequence[Tensor]  # each tensor has one row for each example
Send = Callable[[Tensor, torch.cuda.Event | None], None]

# More buckets leave less to send after the pass, and each costs the host a call.
BUCKET_BYTES, FEWEST_BUCKETS, MOST_BUCKETS = 2**23, 4, 12


@dataclass
class Bucket:
    """Neighbouring parameters, whose gradients are sent together as soon as the last one is known."""

    parameters: list[Tensor]
    views: list[Tensor]  # of `gradient`, one for each parameter
    gradient: Tensor
    ready: torch.cuda.Event | None
    missing: int = 0

    def collect(self, add: bool) -> None:
        """Move the parameters' own gradients into the flat one."""
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        for dtype in {gradient.dtype for gradient in found}:  # lists of one type take the fast path
            alike = [i for i, gradient in enumerate(found) if gradient.dtype == dtype]
            move = torch._foreach_add_ if add else torch._foreach_copy_
            move([self.views[i] for i in alike], [found[i] for i in alike])
        for parameter in self.parameters:
            parameter.grad = None
        if self.ready:
            self.ready.record()


def make_buckets(optimizer: FlatOptimizer) -> list[Bucket]:
    parameters, views = list(optimizer.named.values()), optimizer.views(optimizer.gradient)
    starts, total, buckets = optimizer.starts, len(optimizer.gradient), []
    count = min(MOST_BUCKETS, max(FEWEST_BUCKETS, optimizer.gradient.nbytes // BUCKET_BYTES))
    for _, members in groupby(range(len(starts)), lambda i: starts[i] * count // total):
        indices = list(members)
        first, end = indices[0], indices[-1] + 1
        rows = optimizer.gradient[starts[first] :][: sum(optimizer.rows[first:end])]
        # An external event is a node of the graph, which another stream can wait for during a replay.
        ready = torch.cuda.Event(external=True) if rows.is_cuda else None  # type: ignore[no-untyped-call]
        buckets.append(Bucket(list(parameters[first:end]), views[first:end], rows, ready))
    return buckets


class BackwardPass:
    """Call it with a batch. Buckets fill from the last to the first, in the same order on every rank."""

    def __init__(self, loss: Callable[[Batch], Tensor], optimizer: FlatOptimizer) -> None:
        self.loss, self.buckets = loss, make_buckets(optimizer)
        self.scale = optimizer.gradient.new_ones(())  # of the loss; a tensor, which a graph reads anew each time
        self.adds = False  # to the flat gradient, instead of replacing it
        self.inputs: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch, send: Send | None = None) -> Tensor:
        for place, tensor in zip(self.inputs, batch, strict=True):
            place.copy_(tensor, non_blocking=True)
        if not self.graph:
            return self.run(send)
        self.graph.replay()
        if send:
            self.send_all(send)
        return self.graph_loss.clone()

    def send_all(self, send: Send) -> None:
        for bucket in reversed(self.buckets):
            send(bucket.gradient, bucket.ready)

    def run(self, send: Send | None = None) -> Tensor:
        unsent = list(self.buckets)

        def collect_last() -> None:
            bucket = unsent.pop()
            bucket.collect(self.adds)
            if send:
                send(bucket.gradient, bucket.ready)

        def on_gradient(bucket: Bucket, _: Tensor) -> None:
            bucket.missing -= 1
            while unsent and not unsent[-1].missing:
                collect_last()

        loss, hooks = self.loss(self.inputs), []
        for bucket in unsent:
            bucket.missing = len(bucket.parameters)
            for parameter in bucket.parameters:
                parameter.grad = None
                hook = partial(on_gradient, bucket)
                hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
        try:
            torch.autograd.backward(loss * self.scale)
        finally:
            for handle in hooks:
                handle.remove()
        while unsent:  # held up by a parameter that this pass did not use
            collect_last()
        return loss.detach()

    def compile(self) -> bool:
        """Run the model's compiled parts once, and say whether they work."""
        torch.backends.cudnn.benchmark = True  # worth its seconds for this shape, not for validation's
        try:
            self.run()
        except torch._dynamo.exc.TorchDynamoException as error:
            print(f"Training uncompiled, which is slower: {str(error).strip().splitlines()[0]}", flush=True)
            torch.compiler.set_stance("force_eager")
            return False
        finally:
            torch.backends.cudnn.benchmark = False
        return True

    def capture(self) -> None:
        """Record a graph, which replays the thousands of kernels of a pass with one launch."""
        self.graph, graph = None, torch.cuda.CUDAGraph()
        # Other threads go on meanwhile: NCCL's watchdog, and a data loader's that pins memory.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")  # raises before CUDA would spoil the stream
            try:
                self.graph_loss, self.graph = self.run(), graph
            except RuntimeError as error:
                print(f"Training without a CUDA graph, which is slower: {str(error).splitlines()[0]}", flush=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
