"""The copy that a probe works on, tried against the user's module each time.

No list of the layers that a copy gets wrong is ever complete, so the two are run side by side.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pgmech.errors import PgmechError, UsageError
from pgmech.generators import seeded_streams
from pgmech.models.flat import free_weights
from pgmech.models.foreign import (
    borrowed,
    entries,
    has_own_modes,
    is_lazy,
    load_state,
    output_tensor,
    unwrapped,
)
from pgmech.probes.copies import private_copy, widen
from pgmech.text import counted, first_line

SAMPLE = 32  # Inputs on which the outputs are compared.
_FOR_GRADIENT = 4  # And the gradient, which takes far more memory.

Mode = Callable[[nn.Module], Any]


@dataclass(frozen=True, eq=False)
class Copy:
    """`faults` says why a probe can't rely on the `gradient`, the `loss`, or the `weights` being all that
    the outputs are computed from.
    """

    model: nn.Module
    notes: list[str] = field(default_factory=list)
    faults: Mapping[str, str] = field(default_factory=dict)


def outputs_of(model: nn.Module, batch: Tensor) -> Tensor:
    """Compiled parts run as plain Python, since what torch.compile makes has no second derivative."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return output_tensor(model(batch))
    with torch.compiler.set_stance("force_eager"):
        return output_tensor(model(batch))


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Without the fused kernels of attention and cuDNN's RNNs, which lack derivatives that probes need."""
    with ExitStack() as undo, torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        if any(isinstance(part, nn.RNNBase) for part in model.modules()):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def finite(tensor: Tensor) -> Tensor:
    """Return the tensor, or raise if it is not finite: a NaN logit would silently count as bit 0."""
    if not tensor.isfinite().all():
        raise PgmechError("These weights give values that are not finite. Probe an earlier checkpoint.")
    return tensor


def faithful_copy(
    module: nn.Module,
    inputs: NDArray[Any],
    device: torch.device | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Copy:
    """A copy in evaluation mode with the state dict `weights`, which computes what the module would.

    It has one precision and is on the `device`, by default the module's. Each of its outputs is a function of
    its own input alone, so that chunks add up. `inputs` are as the module takes them.
    """
    module = unwrapped(module)
    if is_lazy(module) or not any(value.is_floating_point() for value in module.parameters()):
        raise UsageError("The module has no weights, or lazy ones that are not made yet. Run it once first.")
    trial, model = _Trial(module, inputs, device, weights), private_copy(module)
    trial.prepare(model)
    notes = trial.notes(model)
    mode, faults = trial.evaluation_mode()
    mode(model)
    with seeded_streams(0):
        before = _marks(model)
        trial.require_same_outputs(model, mode, before)
        faults = trial.gradient_faults(model, mode, before) | faults
    return Copy(model, notes, faults)


def _evaluating(model: nn.Module) -> None:
    model.eval()


def _with_flags_only(model: nn.Module) -> None:
    for part in model.modules():
        part.training = False


def _but_for_own_modes(model: nn.Module) -> None:
    for part in model.modules():
        part.training = has_own_modes(part)


@dataclass
class _Gradient:
    """Of a random projection of the outputs, in each weight that it reaches; or why there is none."""

    outputs: Tensor
    parts: dict[str, Tensor]
    failure: str | None = None


class _Trial:
    """Runs the module and its copy alike, on the first inputs."""

    def __init__(
        self,
        module: nn.Module,
        inputs: NDArray[Any],
        device: torch.device | None,
        weights: Mapping[str, Any] | None,
    ) -> None:
        floats = [value for value in module.parameters() if value.is_floating_point()]
        self._module, self._weights, self._device = module, weights, device or floats[0].device
        self._types = {value.dtype for value in floats}
        self._precision = torch.float64 if torch.float64 in self._types else torch.float32
        sample = torch.tensor(inputs[np.arange(SAMPLE) % len(inputs)], device=self._device)
        self._sample = sample.to(self._precision) if sample.is_floating_point() else sample

    def prepare(self, model: nn.Module) -> None:
        """Give it the precision, the device and the weights, in training mode."""
        widen(model, self._precision, self._device)
        if self._weights is None:
            model.train()
        else:
            load_state(model, self._weights)
        if not free_weights(model):
            for value in model.parameters():
                value.requires_grad_(value.is_floating_point() and value.layout == torch.strided)

    def notes(self, model: nn.Module) -> list[str]:
        notes = ["The module is probed in evaluation mode: no dropout, and BatchNorm's running statistics."]
        if self._types != {self._precision}:
            notes.append(f"Its weights are taken as {str(self._precision).removeprefix('torch.')}.")
        frozen = [one for one in model.parameters() if one.is_floating_point() and not one.requires_grad]
        if frozen:
            count = sum(value.numel() for value in frozen)
            notes.append(f"Derivatives leave out its {counted(count, 'frozen weight')}.")
        elif not free_weights(self._module):
            notes.append("All its weights are frozen, so derivatives are taken in all of them.")
        return notes

    @contextmanager
    def _original(self, mode: Mode) -> Iterator[dict[Tensor, Tensor]]:
        with borrowed(self._module) as owns:
            self.prepare(self._module)
            mode(self._module)
            with seeded_streams(0):
                yield owns

    def _run(self, model: nn.Module, rows: slice = slice(None)) -> Tensor:
        batch = self._sample[rows].clone()
        try:
            outputs = outputs_of(model, batch)
        except PgmechError:
            raise
        except Exception as error:  # The user's code.
            who = "The module" if model is self._module else "The module's copy, unlike the module,"
            raise UsageError(
                f"{who} fails on inputs of shape {tuple(batch.shape)} and type {batch.dtype}: "
                f"{first_line(error)}."
            ) from error
        if outputs.shape[:1] != batch.shape[:1]:
            raise UsageError(
                f"The module must give a row for each of {len(batch)} inputs, not the shape "
                f"{tuple(outputs.shape)}."
            )
        return finite(outputs.clone())

    def _gradient(self, model: nn.Module, owns: Mapping[Tensor, Tensor]) -> _Gradient:
        """A weight's share includes what reaches the tensor that it stands in for, as through a view."""
        places = [
            (name, one)
            for name, value in free_weights(model).items()
            for one in (value, owns.get(value))
            if one is not None and one.requires_grad
        ]
        with differentiable(model):
            outputs = self._run(model, slice(_FOR_GRADIENT))
            found = _Gradient(outputs.detach(), {})
            if not outputs.requires_grad:
                return found
            if "CheckpointFunctionBackward" in _operations_behind(outputs):
                found.failure = (
                    "Reentrant checkpointing hides weights from the gradient that a probe takes. Give "
                    "`checkpoint` use_reentrant=False, or turn it off."
                )
                return found
            direction = torch.tensor(np.random.default_rng(0).normal(size=outputs.shape)).to(outputs)
            try:
                parts = torch.autograd.grad(
                    (outputs * direction).sum(),
                    [one for _, one in places],
                    retain_graph=True,
                    allow_unused=True,
                )
            except RuntimeError as error:
                found.failure = f"The module's gradient can't be taken: {first_line(error)}."
                return found
        for (name, _), part in zip(places, parts, strict=True):
            if part is not None:
                found.parts[name] = part.to_dense().to(self._device) + found.parts.get(name, 0)
        return found

    def _own_gradient(self, mode: Mode) -> _Gradient:
        with self._original(mode) as owns:
            return self._gradient(self._module, owns)

    def evaluation_mode(self) -> tuple[Mode, dict[str, str]]:
        """A way to get the outputs of `eval()` that keeps the weights that train, and any fault of it.

        An adapter's `eval()` folds it into a frozen weight, after which it has no gradient.
        """
        if not any(map(has_own_modes, self._module.modules())):
            return _evaluating, {}
        wanted, lost = self._own_gradient(_evaluating), list[str]()
        with self._original(nn.Module.train):
            before = [twin.detach().clone() for twin in self._module.parameters() if not twin.is_sparse]
            self._module.eval()
            after = [twin for twin in self._module.parameters() if not twin.is_sparse]
            folds = len(before) != len(after) or not all(map(torch.equal, before, after))
        for mode in (_with_flags_only, _but_for_own_modes):
            try:
                found = self._own_gradient(mode)
            except UsageError:  # In training mode, a part may return other things.
                continue
            more = [name for name in found.parts if name not in wanted.parts]
            if more and _agree(found.outputs, wanted.outputs):
                return mode, {}
            if folds or mode is _with_flags_only:
                lost += more
        if not lost:
            return _evaluating, {}
        fault = (
            f"In evaluation mode the module has no gradient in {lost[0]}, as when `eval()` folds an adapter "
            "into other weights. Turn that folding off."
        )
        return _evaluating, {"gradient": fault}

    def _require_apart(self, model: nn.Module) -> None:
        """Stop the copy before it can touch a tensor of the module's own."""
        with borrowed(model), _Watching(self._module):
            self._run(model, slice(_FOR_GRADIENT))

    @torch.no_grad()
    def require_same_outputs(self, model: nn.Module, mode: Mode, before: Mapping[str, Any]) -> None:
        with self._original(mode):
            wanted = self._run(self._module)
        self._require_apart(model)
        with seeded_streams(0):
            first, second = self._run(model), self._run(model)
        if not _agree(second, first, 0.01):
            with seeded_streams(0):
                repeats = _agree(self._run(model), first, 0.01)
            if not repeats and (changed := _changed(model, before)):
                raise UsageError(
                    f"The module's state changes between calls even in evaluation mode ({changed}), and its "
                    "outputs with it, so it has no one loss."
                )
            raise UsageError(
                "The module's outputs are random even in evaluation mode, so it has no one loss."
            )
        if not _agree(first, wanted):
            raise UsageError(
                "A probe works on a copy, and this module's copy gives other outputs than the module. Does "
                "`__deepcopy__` or `__getstate__` leave something out, or does it keep state outside itself?"
            )
        if not _agree(self._run(model, slice(2, 5)), first[2:5], largest=first.abs().max()):
            raise UsageError(
                "The module's output for an input depends on the others in its batch, as with BatchNorm "
                "without running statistics, or attention without batch_first=True. Probes need it not to."
            )

    def gradient_faults(self, model: nn.Module, mode: Mode, before: Mapping[str, Any]) -> dict[str, str]:
        """The copy has run without a gradient by now, as it does in a probe, and the module has not."""
        wanted, found = self._own_gradient(mode), self._gradient(model, {})
        if failure := found.failure or wanted.failure:
            return {"gradient": failure}
        total = sum(float(part.norm()) ** 2 for part in wanted.parts.values()) ** 0.5
        rounding = torch.finfo(wanted.outputs.dtype).eps ** 0.5
        for name in wanted.parts | found.parts:
            theirs, ours = (one.parts.get(name, torch.zeros(())) for one in (wanted, found))
            if (ours - theirs).norm() > rounding * (10 * theirs.norm() + total / 10):
                changed = _changed(model, before)
                cause = (
                    f"its state changes between calls ({changed}), as a cache of its weights does"
                    if changed
                    else "it holds a tensor that was computed from its weights, which a copy can't follow"
                )
                return {"weights": f"The module's copy has another gradient in {name} than it has: {cause}."}
        return {}


class _Watching(TorchFunctionMode):
    """Raises at any use of the module's own weights and buffers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._names = {
            id(value): name for name, value in (*module.named_parameters(), *module.named_buffers())
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in (*args, *(kwargs or {}).values()):
            for value in given if isinstance(given, list | tuple) else [given]:
                if id(value) in self._names:
                    raise UsageError(
                        f"A probe works on a copy, and this module's copy still uses the original's "
                        f"{self._names[id(value)]}, as through a global variable or a weak reference. Reach "
                        "it through `self`."
                    )
        return func(*args, **(kwargs or {}))


def _operations_behind(value: Tensor) -> list[str]:
    """The names of the steps in a tensor's graph."""
    nodes = [value.grad_fn] if value.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        earlier = {one for one, _ in node.next_functions if one is not None} - seen
        seen |= earlier
        nodes += earlier
    return [node.name() for node in nodes]


def _agree(found: Tensor, wanted: Tensor, share: float = 1, largest: Tensor | None = None) -> bool:
    """Within a `share` of half the digits."""
    if found.shape != wanted.shape:
        return False
    largest = wanted.abs().max() if largest is None else largest
    return bool((found - wanted).abs().max() <= share * torch.finfo(wanted.dtype).eps ** 0.5 * largest)


def _marks(model: nn.Module) -> dict[str, Any]:
    """For each attribute, something that changes when it does."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, int | float | str | None):
            return repr(value)
        return len(value) if isinstance(value, list | dict | set) else None

    return {
        f"{owner}.{name}".lstrip("."): mark(value)
        for owner, part in model.named_modules()
        for table in (part._parameters, part._buffers, vars(part))
        for name, value in entries(table)
    }


def _changed(model: nn.Module, before: Mapping[str, Any]) -> str:
    return ", ".join([name for name, mark in _marks(model).items() if mark != before.get(name)][:4])
