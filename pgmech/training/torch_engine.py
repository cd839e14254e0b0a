"""The `torch` engine for the paper's models: autograd at any precision, on a whole stack at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from pgmech.context import own_context
from pgmech.models.build import build_model, torch_device, weight_shapes
from pgmech.models.flat import unflatten
from pgmech.spec import Spec
from pgmech.training.state import Buffers, Carried

_ACTIVATIONS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}  # Values in one layer of an evaluation.


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread. Its sums depend on the thread count, and a replica's bits must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def mean_losses(logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
    """Each replica's cross-entropy (Eq. 15), for targets `[replica, input, position]`."""
    if logits.ndim == targets.ndim:
        soft = targets.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        terms = F.binary_cross_entropy_with_logits(logits, soft, reduction="none")
    else:
        logs = logits.log_softmax(-1)
        terms = -logs.gather(-1, targets.long()[..., None])[..., 0]
        if smoothing:
            terms = (1 - smoothing) * terms - smoothing * logs.mean(-1)
    return terms.mean((1, 2))


class TorchEngine:
    def __init__(self, spec: Spec) -> None:
        self._device, self._smoothing = torch_device(spec.device), spec.label_smoothing
        self._model = build_model(spec)
        self._shapes = weight_shapes(spec)
        tokens = spec.shape.sequence
        self._widest = tokens * max(3 * spec.width, spec.ffn, spec.heads * tokens)
        self._graphs: dict[torch.Size, tuple[Any, list[Tensor], tuple[Tensor, Tensor]]] = {}

    def place(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def fetch(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def _forward_one(self, weights: Tensor, encoded: Tensor) -> Tensor:
        named = unflatten(self._shapes, weights)
        logits: Tensor = torch.func.functional_call(self._model, named, (encoded.to(weights.dtype),))
        return logits

    def _forward(self, weights: Tensor, encoded: Tensor) -> Tensor:
        if len(weights) == 1:
            return self._forward_one(weights[0], encoded[0])[None]
        logits: Tensor = torch.vmap(self._forward_one)(weights, encoded)
        return logits

    def _differentiate(self, weights: Tensor, encoded: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            losses = mean_losses(self._forward(weights, encoded), targets, self._smoothing)
            return losses.detach(), torch.autograd.grad(losses.sum(), weights)[0]

    @own_context()
    def gradients(
        self, weights: Tensor, encoded: NDArray[Any], targets: NDArray[Any], carried: Sequence[Carried] = ()
    ) -> tuple[Tensor, Tensor]:
        arguments = [weights, self.place(encoded), self.place(targets)]
        if self._device.type == "cuda":
            return self._replay_graph(arguments)
        with one_thread():
            return self._differentiate(*arguments)

    def _replay_graph(self, arguments: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Differentiate by a CUDA graph, captured once per batch shape: a pass is a thousand tiny kernels."""
        shape = arguments[1].shape
        if shape not in self._graphs:
            slots = [argument.clone() for argument in arguments]
            side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # Capture needs the libraries warmed up, on another stream.
                for _ in range(3):
                    self._differentiate(*slots)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            # By default, any CUDA call in another of the caller's threads would break the capture.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                self._graphs[shape] = graph, slots, self._differentiate(*slots)
        graph, slots, results = self._graphs[shape]
        for slot, argument in zip(slots, arguments, strict=True):
            slot.copy_(argument)
        graph.replay()
        return results

    @own_context()
    def logits(self, weights: Tensor, encoded: NDArray[Any], buffers: Sequence[Buffers] = ()) -> NDArray[Any]:
        size = max(1, _ACTIVATIONS_AT_ONCE[self._device.type] // (self._widest * len(weights)))
        with torch.no_grad(), one_thread():
            chunks = torch.split(self.place(encoded), size)
            parts = [self._forward(weights, chunk.expand(len(weights), *chunk.shape)) for chunk in chunks]
        return self.fetch(torch.cat(parts, 1))
