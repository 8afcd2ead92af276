"""Expands each operator into ATen operators while `torch.onnx.export` lowers a graph."""

from typing import TYPE_CHECKING, Any

import torch

from summ_ops.ops.torch_compat import FunctionalTensorMode

if TYPE_CHECKING:
    from summ_ops.ops.operators import Operator


def register_onnx_decomposition(operator: "Operator") -> None:
    """The exporter retraces its graph under functionalization, which also removes the kernels' in-place writes.

    An entry in torch's decomposition table would also apply to fake tensors and to Inductor.
    """

    def decompose(mode: Any, overload: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(overload, types, args, kwargs)
        from summ_ops.kernels import traceable

        arguments = operator.bind_arguments(operator.from_schema_order(args))
        if "save_activations" in arguments:  # an ONNX graph has no backward pass
            arguments["save_activations"] = False
        if "needs_input_grad" in arguments:
            arguments["needs_input_grad"] = [False] * len(arguments["needs_input_grad"])
        with mode:
            return operator.run_with(traceable, *arguments.values())

    torch.library.register_torch_dispatch(operator.overload, FunctionalTensorMode, decompose)
