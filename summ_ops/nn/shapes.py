"""Shape checks of a layer's inputs, which are cheap enough for every step of a loop."""

from torch import Tensor


def check_width(name: str, tensor: Tensor, leading_dims: str, width: int) -> None:
    """Raises unless `tensor` has one dimension for each letter of `leading_dims`, and then one of size `width`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != len(leading_dims) + 1 or tensor.shape[-1] != width:
        raise ValueError(f"{name} must have shape [{', '.join(leading_dims)}, {width}], not {list(tensor.shape)}")


def check_cell_state(name: str, state: Tensor, inputs: Tensor, hidden_size: int) -> None:
    """Raises unless `state` is [B,hidden_size], for `inputs` [B,E]."""
    check_width(name, state, "B", hidden_size)
    if state.shape[0] != inputs.shape[0]:
        raise ValueError(f"{name} has {state.shape[0]} rows, but inputs has {inputs.shape[0]}")
