"""Runs an operator on the local shards of DTensors.

An operator's rows, and an attention's heads, are independent. A mesh dimension that shards either of them evenly stays
sharded, and any other is replicated first. `to_local` and `from_local` are differentiable, so backward needs no rules.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from summ_ops.ops.operators import Operator


class _Layout(NamedTuple):
    """Labels the leading dimensions of each tensor: B for rows, H for heads, and a dot for any other."""

    inputs: dict[str, str]
    outputs: tuple[str, ...]  # any further output is read only by the local backward pass


def _label(labels: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), labels)


_LAYOUTS = {
    "attention": _Layout(
        _label("BH", "q k v") | _label("B", "query_mask key_mask global_mask") | _label("H", "relative_bias sinks"),
        ("BH",),
    ),
    "attention_decoder": _Layout(
        _label("B", "embedded hidden cell context coverage keys values source_mask target_lengths"), ("B",) * 6
    ),
    "copy_log_probs": _Layout(_label("B", "logits copy_scores gate source_ids source_mask"), ("B",)),
    "copy_loss": _Layout(_label("B", "hidden copy_scores gate source_ids target_ids source_mask"), ("B",)),
    "indexed_attention": _Layout({"q": "BH", "k": ".H", "v": ".H", "index": "B", "bias": "H"}, ("BH",)),
    "lstm": _Layout(_label("B", "inputs mask") | _label(".B", "hidden cell"), ("B", ".B", ".B")),
    "pointer_attention": _Layout(_label("B", "query coverage keys values source_mask"), ("B",) * 5 + (".B",)),
    "segment_pool": _Layout(_label("B", "tokens importance mask"), ("B", "B")),
}


def run_sharded(operator: "Operator", args: tuple[Any, ...]) -> Any:
    """Calls `operator` with at least one DTensor. A plain mask or id tensor counts as replicated."""
    arguments = operator.bind_arguments(args)
    mesh = next(arg.device_mesh for arg in args if isinstance(arg, DTensor))
    tensors = {
        name: _to_dtensor(operator.name, name, arg, mesh) for name, arg in arguments.items() if isinstance(arg, Tensor)
    }
    layout = _LAYOUTS.get(operator.name)
    input_labels = {name: layout.inputs.get(name, "") if layout else "" for name in tensors}
    sharded_labels = _select_sharded_labels(tensors, input_labels, mesh)
    for name, tensor in tensors.items():
        placements = _get_placements(input_labels[name], sharded_labels, Replicate())
        grad_placements = _get_placements(input_labels[name], sharded_labels, Partial())
        arguments[name] = tensor.redistribute(mesh, placements).to_local(grad_placements=grad_placements)
    if "seed" in tensors:
        arguments["seed"] = _derive_shard_seed(arguments["seed"], sharded_labels, mesh)

    result = operator(*arguments.values())
    outputs = [result] if isinstance(result, Tensor) else list(result)
    for index, labels in enumerate(layout.outputs if layout else [""] * len(outputs)):
        # An output that lacks a sharded dimension is a sum over it, or the empty tensor that represents None.
        placements = _get_placements(labels if len(labels) <= outputs[index].dim() else "", sharded_labels, Partial())
        outputs[index] = DTensor.from_local(outputs[index], mesh, placements)
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)


def _to_dtensor(operator_name: str, name: str, tensor: Tensor, mesh: "DeviceMesh") -> DTensor:
    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh:
            raise ValueError(f"summ_ops::{operator_name}: {name} is on {tensor.device_mesh}, but others are on {mesh}")
        return tensor
    if tensor.is_floating_point():  # it may differ between ranks, as the activations do beside FSDP's sharded weights
        raise TypeError(f"summ_ops::{operator_name}: {name} must be a DTensor, because another argument is one")
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _select_sharded_labels(
    tensors: dict[str, DTensor], input_labels: dict[str, str], mesh: "DeviceMesh"
) -> list[str | None]:
    """For each mesh dimension, the first label that an input is sharded on and that every input can split evenly."""
    selected: list[str | None] = []
    shard_counts = {"B": 1, "H": 1}
    for mesh_dim in range(mesh.ndim):
        selected.append(None)
        for name, tensor in tensors.items():
            placement = tensor.placements[mesh_dim]
            label = dict(enumerate(input_labels[name])).get(placement.dim) if type(placement) is Shard else None
            if label is None or label not in shard_counts:
                continue
            count = shard_counts[label] * mesh.size(mesh_dim)
            sizes = [tensors[key].shape[labels.index(label)] for key, labels in input_labels.items() if label in labels]
            if all(size % count == 0 for size in sizes):
                selected[-1], shard_counts[label] = label, count
                break
    return selected


def _get_placements(labels: str, sharded_labels: list[str | None], if_absent: Placement) -> list[Placement]:
    return [
        Replicate() if label is None else Shard(labels.index(label)) if label in labels else if_absent
        for label in sharded_labels
    ]


def _derive_shard_seed(seed: Tensor, sharded_labels: list[str | None], mesh: "DeviceMesh") -> Tensor:
    """A dropout seed that replicas share and that differs between shards, however the ranks' generators are seeded."""
    shard_index = 0
    for mesh_dim, label in enumerate(sharded_labels):
        if label is not None:
            shard_index = shard_index * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    shared_seed = DTensor.from_local(seed, mesh, [Partial()] * mesh.ndim).full_tensor()
    return torch.remainder(shared_seed + shard_index * 0x85EBCA6B, 2**32)  # an odd stride, far from any head count
