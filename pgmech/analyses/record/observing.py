"""Reads a user's torch module in the midst of their training, and leaves no trace on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy.typing import NDArray

from pgmech.errors import UsageError
from pgmech.generators import random_streams_kept


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode, on copies of the buffers, which some layers update in any mode."""
    with ExitStack() as undo:
        for module in model.modules():
            # Not `eval()`: some modules override it to change their weights, as LoRA's layers do.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield


@contextmanager
def _restoring(model: Any, saved: dict[str, Any]) -> Iterator[None]:
    """Undo what a forward pass writes into the parameters, as `nn.Embedding` does under `max_norm`."""
    versions = {name: (value, value._version) for name, value in model.named_parameters()}
    try:
        yield
    finally:
        for name, (value, version) in versions.items():
            if value._version != version:
                value.data.copy_(saved[name])


def logits_of(model: Any, saved: dict[str, Any], inputs: NDArray[Any], batch_size: int) -> Any:
    """The module's outputs as one tensor on the CPU, in the user's precision. `saved` is its `weights_of`."""
    import torch

    weights = [*model.parameters(), *model.buffers()]
    like = next((one for one in weights if one.is_floating_point()), torch.empty(0, device="cpu"))
    parts = []
    with random_streams_kept(), torch.no_grad(), _evaluating(model), _restoring(model, saved):
        for start in range(0, len(inputs), batch_size):
            batch = torch.tensor(inputs[start : start + batch_size], device=like.device)
            output = model(batch.to(like.dtype) if batch.is_floating_point() else batch)
            output = getattr(output, "logits", output)
            if not isinstance(output, torch.Tensor) or output.shape[:1] != batch.shape[:1]:
                raise UsageError(
                    f"The model must give a tensor with a row for each of its {len(batch)} inputs, not "
                    f"{getattr(output, 'shape', type(output).__name__)}. Or give log(epoch, model, "
                    "logits=...)."
                )
            parts.append(output.cpu())
    return torch.cat(parts)


def weights_of(model: Any) -> dict[str, Any]:
    """A copy of the module's state dict on the CPU, which later training does not touch."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"`model` must be a torch module, not {type(model).__name__}. From any other framework, give "
            "log(epoch, logits=...)."
        )
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError(
            "The model has lazy layers that are not initialized yet. Log it after its first step."
        )
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    }
