"""The baselines of `bench`: what one would write in plain PyTorch, with no tuning for or against it."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn import functional as F

from pgmech.data import encode, named_examples
from pgmech.models.flat import shapes_of, unflatten
from pgmech.spec import Spec
from pgmech.training.state import State

Product = Callable[[NDArray[Any]], NDArray[Any]]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.norm_attn = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm_ffn = nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, ffn), nn.GELU(), nn.Linear(ffn, width))

    def forward(self, hidden: Tensor) -> Any:
        normed = self.norm_attn(hidden)
        hidden = hidden + self.attn(normed, normed, normed, need_weights=not self.fused)[0]
        return hidden + self.ffn(self.norm_ffn(hidden))


class _StockModel(nn.Module):
    """The Transformer from torch's own layers. `fused` attention is faster, but has no second derivative."""

    def __init__(self, spec: Spec, state: State, *, fused: bool) -> None:
        super().__init__()
        depth, width, heads, ffn = (spec.model_options[name] for name in ("depth", "width", "heads", "ffn"))
        with torch.random.fork_rng(devices=[]):  # Torch's layers draw from the caller's global generator.
            self.embed = nn.Linear(spec.shape.channels, width)
            self.positions = nn.Parameter(torch.empty(1, spec.shape.sequence, width))
            blocks = (_Block(width, heads, ffn, fused) for _ in range(depth))
            self.rest = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 1))
        self.shape = spec.shape
        self.to(spec.device)
        for parameter, part in zip(self.parameters(), self.parts(state.weights), strict=True):
            parameter.data = part

    def parts(self, flat: NDArray[Any]) -> list[Tensor]:
        """Copies of a flat vector's parts, shaped like the parameters."""
        return list(map(next(self.parameters()).new_tensor, unflatten(shapes_of(self), flat).values()))

    def forward(self, encoded: Tensor) -> Any:
        shape = self.shape
        if shape.sequence == shape.tokens and encoded.ndim == 3:
            return self.rest(self.embed(encoded) + self.positions).squeeze(-1)
        tokens = F.pad(
            encoded.view(-1, shape.tokens, shape.channels), (0, 0, 0, shape.sequence - shape.tokens)
        )
        return self.rest(self.embed(tokens) + self.positions)[:, -shape.positions :, 0]


def _tensors(spec: Spec, name: str) -> tuple[Tensor, Tensor]:
    examples = named_examples(spec, name)
    encoded, targets = encode(spec, examples.inputs), examples.labels.astype(np.float32)
    return torch.from_numpy(encoded).to(spec.device), torch.from_numpy(targets).to(spec.device)


class StockLoop:
    """A plain PyTorch training loop. It starts from our `state`, so both sides time the same weights."""

    def __init__(self, spec: Spec, state: State, *, compiled: bool = False) -> None:
        self._spec, self.model = spec, _StockModel(spec, state, fused=True)
        self._forward: Any = torch.compile(self.model) if compiled else self.model
        self._optimizer = torch.optim.AdamW(self.model.parameters(), spec.lr, weight_decay=spec.weight_decay)
        for name, moment in state.moments.items():
            for parameter, part in zip(self.model.parameters(), self.model.parts(moment), strict=True):
                self._optimizer.state[parameter] |= {name: part, "step": torch.tensor(float(state.update))}
        self._training, self._evaluation = _tensors(spec, "train"), _tensors(spec, "eval")
        self._batches = self._shuffled()

    def _shuffled(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self._spec.order_seed)
        while True:
            order = torch.randperm(self._spec.train_size, generator=generator)
            yield from torch.split(order.to(self._spec.device), self._spec.batch_size)

    def train(self, updates: int) -> None:
        encoded, targets = self._training
        self.model.train()
        for _ in range(updates):
            batch = next(self._batches)
            self._optimizer.zero_grad()
            loss: Any = F.binary_cross_entropy_with_logits(self._forward(encoded[batch]), targets[batch])
            loss.backward()
            self._optimizer.step()

    def evaluate(self) -> tuple[float, float]:
        """Loss and block accuracy."""
        encoded, targets = self._evaluation
        self.model.eval()
        with torch.no_grad():
            logits = self._forward(encoded)
            correct = ((logits > 0) == targets).all(1)
            return F.binary_cross_entropy_with_logits(logits, targets).item(), correct.float().mean().item()


def curvlinops_product(spec: Spec, state: State) -> Product | None:
    """The product as curvlinops does it, on all the inputs at once. None if that is not installed."""
    if find_spec("curvlinops") is None:
        return None
    from curvlinops import HessianLinearOperator  # type: ignore[import-untyped]

    model = _StockModel(spec, state, fused=False)
    parameters, data = list(model.parameters()), [_tensors(spec, "heldout")]
    operator = HessianLinearOperator(
        model, nn.BCEWithLogitsLoss(), parameters, data, check_deterministic=False
    )
    return lambda vector: (operator @ parameters[0].new_tensor(vector)).detach().double().cpu().numpy()


def plain_product(spec: Spec, state: State) -> Product:
    """The Hessian times a vector, in the precision of the spec, with the graph rebuilt each time."""
    precision = getattr(torch, spec.dtype)
    model = _StockModel(spec, state, fused=False).to(precision)
    encoded, targets = (tensor.to(precision) for tensor in _tensors(spec, "heldout"))
    parameters = list(model.parameters())

    def product(vector: NDArray[Any]) -> NDArray[Any]:
        loss = F.binary_cross_entropy_with_logits(model(encoded), targets)
        gradient = torch.autograd.grad(loss, parameters, create_graph=True)
        image = torch.autograd.grad(gradient, parameters, model.parts(vector))
        return torch.cat([part.flatten() for part in image]).double().cpu().numpy()

    return product


def plain_hessian(spec: Spec, state: State, tol: float) -> tuple[float, float, int]:
    """λ_min, λ_max and the count of products: two ARPACK solves, the graph rebuilt for each product."""
    multiply, size, products = plain_product(spec, state), len(state.weights), 0

    def product(vector: NDArray[Any]) -> NDArray[Any]:
        nonlocal products
        products += 1
        return multiply(vector)

    operator = LinearOperator((size, size), product, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(size)
    low, high = (eigsh(operator, 1, which=end, v0=start, tol=tol, maxiter=250)[0][0] for end in ("SA", "LA"))
    return float(low), float(high), products
