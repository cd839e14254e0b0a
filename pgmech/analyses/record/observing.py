"""Reads a user's torch module in the midst of their training. Without a module, torch is not imported."""

from typing import Any

from numpy.typing import NDArray

from pgmech.errors import UsageError

_TRIED = 32  # Inputs.


def logits_of(model: Any, inputs: NDArray[Any], batch_size: int) -> Any:
    """The module's outputs in evaluation mode, as one tensor on the CPU, in the user's precision."""
    import torch

    from pgmech.models.foreign import borrowed, output_tensor

    weights = [*model.parameters(), *model.buffers()]
    like = next((one for one in weights if one.is_floating_point()), torch.empty(0, device="cpu"))
    parts = []
    with borrowed(model), torch.no_grad():
        model.eval()
        for start in range(0, len(inputs), batch_size):
            batch = torch.tensor(inputs[start : start + batch_size], device=like.device)
            output = output_tensor(model(batch.to(like.dtype) if batch.is_floating_point() else batch))
            if output.shape[:1] != batch.shape[:1]:
                raise UsageError(
                    f"The model must give a row for each of its {len(batch)} inputs, not the shape "
                    f"{tuple(output.shape)}. Or give log(epoch, model, logits=...)."
                )
            parts.append(output.to("cpu", copy=True))
    return torch.cat(parts)


def is_bounded(model: Any, inputs: NDArray[Any], batch_size: int, low: float, high: float) -> bool:
    """Whether the module can't give outputs beyond these bounds."""
    from pgmech.models.foreign import stays_within

    return stays_within(model, lambda: logits_of(model, inputs[:_TRIED], batch_size), low, high)


def weights_of(model: Any) -> dict[str, Any]:
    """A copy of the module's state dict on the CPU, which later training does not touch."""
    import torch

    from pgmech.models.foreign import is_lazy, state_of

    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"`model` must be a torch module, not {type(model).__name__}. From any other framework, give "
            "log(epoch, logits=...)."
        )
    if is_lazy(model):
        raise UsageError(
            "The model has lazy layers that are not initialized yet. Log it after its first step."
        )
    return state_of(model)
