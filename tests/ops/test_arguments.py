"""An invalid argument raises an error that names it, before any backend is called."""

import pytest
import torch

import summ_ops
from tests.support import inputs

TENSORS = [
    (op, name)
    for op in (
        "pointer_attention",
        "attention_decoder",
        "copy_loss",
        "copy_log_probs",
        "window_attention",
        "segment_attention",
        "segment_pool",
        "indexed_attention",
    )
    for name, value in getattr(inputs, op)("cpu").items()
    if isinstance(value, torch.Tensor)
]
CORRUPTIONS = {
    "rank": lambda tensor: tensor[None],
    "dtype": lambda tensor: tensor.long() if tensor.is_floating_point() else tensor.float(),
    "device": lambda tensor: tensor.to("meta"),
    "type": lambda tensor: tensor.tolist(),
    "rows": lambda tensor: tensor[1:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_each_tensor_is_checked(op, name, corruption):
    arguments = getattr(inputs, op)("cpu")
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        getattr(summ_ops, op)(**arguments | {name: CORRUPTIONS[corruption](arguments[name])})


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("pointer_attention", {"query": torch.zeros(3, 4, 24).half()}, "query must be torch.float32"),
        ("pointer_attention", {"query": torch.zeros(4, 4, 24)}, "query has 4 rows"),
        ("pointer_attention", {"values": torch.zeros(3, 12, 2)}, "values must have shape"),
        ("attention_decoder", {"values": None}, "values must be a tensor"),
        ("attention_decoder", {"feed_weight": torch.zeros(6, 14)}, r"feed_weight .* = \[6, 15\], not \[6, 14\]"),
        ("attention_decoder", {"gate_weight": torch.zeros(28, 12)}, r"gate_weight .* = \[28, 13\]"),
        ("attention_decoder", {"query_weight": torch.zeros(24, 7)}, r"query_weight .* = \[24, 14\]"),
        ("copy_loss", {"reduction": "average"}, "reduction"),
        ("copy_loss", {"label_smoothing": 1.5}, "label_smoothing"),
        ("copy_loss", {"weight": None}, "both hidden and weight"),
        ("copy_loss", {"hidden": None, "weight": None, "bias": None}, "gate requires a vocabulary"),
        (
            "copy_loss",
            {"hidden": None, "weight": None, "bias": None, "label_smoothing": 0.1},
            "label_smoothing requires",
        ),
        ("copy_loss", {"copy_scores": None}, "gate requires copy_scores"),
        ("copy_loss", {"source_ids": None}, "source_ids is required"),
        ("copy_log_probs", {"logits": None}, "gate requires a vocabulary"),
        ("copy_log_probs", {"logits": None, "gate": None}, "extended_size is required"),
        ("copy_log_probs", {"logits": None, "copy_scores": None}, "copy_scores is required"),
        ("copy_log_probs", {"extended_size": 36}, "extended_size must be at least"),
        ("window_attention", {"radius": -1}, "radius must be at least 0"),
        ("window_attention", {"radius": 2.5}, "radius must be an integer"),
        ("window_attention", {"k": torch.zeros(3, 2, 21, 7)}, "k must have shape"),
        ("segment_attention", {"dropout_p": 1.5}, "dropout_p"),
        ("segment_attention", {"scale": torch.ones(())}, "scale must be a number"),
        ("segment_pool", {"kernel_size": 0}, "kernel_size"),
        ("segment_pool", {"stride": 7}, "tokens would be dropped"),
    ],
)
def test_inconsistent_arguments_are_rejected(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(summ_ops, op)(**getattr(inputs, op)("cpu") | changes)


def test_int32_ids(device):
    arguments = inputs.copy_loss(device)
    int32_ids = {name: arguments[name].int() for name in ("source_ids", "target_ids")}
    assert summ_ops.copy_loss(**arguments | int32_ids) == summ_ops.copy_loss(**arguments)
