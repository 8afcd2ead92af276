"""The fused loss for any causal or masked language model.

The model's own `forward` and loss function run unchanged, on `DeferredLogits`. Label shifting, `num_items_in_batch`
and auxiliary losses are therefore transformers' own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from summ_ops.integrations.deferred_logits import DeferredLogits, LossRequest, create_unsupported_error
from summ_ops.integrations.patched_model import PatchedModel
from summ_ops.nn.fusion import is_plain_linear, is_plain_module
from summ_ops.ops.arguments import apply_autocast


class FusedLossModel(PatchedModel):
    """The base of the classes that `create_fused_loss_class` returns."""

    unpatched_class: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find a generated class by its name."""
        return _create_instance, (self.unpatched_class,), self.__getstate__()


def is_language_model(model: Any) -> bool:
    """Whether a transformers model has one stack, takes labels, and has a linear output layer."""
    if model.config.is_encoder_decoder or "labels" not in inspect.signature(type(model).forward).parameters:
        return False
    return hasattr(model.get_output_embeddings(), "out_features")


@functools.cache
def create_fused_loss_class(model_class: Any) -> type[FusedLossModel]:
    """Returns a subclass with the name, module and `forward` signature of `model_class`, which transformers reads."""
    labels_index = list(inspect.signature(model_class.forward).parameters).index("labels") - 1

    @functools.wraps(model_class.forward)
    def forward(self: FusedLossModel, *args: Any, **kwargs: Any) -> Any:
        if (args[labels_index] if len(args) > labels_index else kwargs.get("labels")) is None:
            return model_class.forward(self, *args, **kwargs)
        return _run_with_loss(self, lambda: model_class.forward(self, *args, **kwargs))

    attributes = {"forward": forward, "unpatched_class": model_class, "config_class": model_class.config_class}
    attributes |= {"__module__": model_class.__module__, "__qualname__": model_class.__qualname__}
    return type(model_class.__name__, (FusedLossModel, model_class), attributes)


def _create_instance(model_class: type) -> FusedLossModel:
    return object.__new__(create_fused_loss_class(model_class))


def _run_with_loss(model: Any, run_forward: Callable[[], Any]) -> Any:
    request = LossRequest(type(model).__name__, getattr(model.config, "label_smoothing", 0.0))
    output_layer = model.get_output_embeddings()
    if model.training and (layers := _find_fusable_layers(output_layer)):
        output = _run_with_deferred_logits(run_forward, layers, request)
    elif request.label_smoothing:
        with _LabelSmoothingMode(request, output_layer.out_features):
            output = run_forward()
    else:
        return run_forward()
    if not request.is_computed:
        raise create_unsupported_error(request.model_name, "it is not the cross_entropy of the output layer's logits")
    return output


def _find_fusable_layers(output_layer: Any) -> list[nn.Module]:
    """Returns the linear layers of which one computes the logits, or none if anything else takes part."""
    layers = [output_layer]
    # This wrapper of peft's returns the output of either the original layer or an adapter's copy.
    if type(output_layer).__name__ == "ModulesToSaveWrapper" and is_plain_module(
        output_layer, type(output_layer).forward
    ):
        layers = [output_layer.original_module, *output_layer.modules_to_save.values()]
    return layers if all(is_plain_linear(layer) for layer in layers) else []


def _run_with_deferred_logits(run_forward: Callable[[], Any], layers: list[nn.Module], request: LossRequest) -> Any:
    """Returns the model's output, with None for the logits."""
    try:
        for layer in layers:
            layer.forward = functools.partial(_defer_logits, request, layer)
        output = run_forward()
    finally:
        for layer in layers:
            layer.__dict__.pop("forward", None)  # under torch.compile, `del` fails for an attribute set in the graph
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, DeferredLogits) else value for value in output)
    return type(output)(
        **{name: None if isinstance(value, DeferredLogits) else value for name, value in output.items()}
    )


def _defer_logits(request: LossRequest, layer: Any, hidden: Tensor) -> DeferredLogits:
    hidden = apply_autocast(hidden)
    return DeferredLogits(request, hidden, layer.weight, layer.bias, hidden.dtype)


class _LabelSmoothingMode(TorchFunctionMode):
    """Adds the request's label smoothing to each `cross_entropy` over the vocabulary, when the logits are stored."""

    def __init__(self, request: LossRequest, vocab_size: int) -> None:
        super().__init__()
        self.request, self.vocab_size = request, vocab_size

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and args[0].shape[1:2] == torch.Size([self.vocab_size]):
            self.request.is_computed = True
            kwargs = kwargs | {"label_smoothing": self.request.label_smoothing}
        return func(*args, **kwargs)
