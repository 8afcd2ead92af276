"""The documented size limits. An expanded input takes no memory, but outputs allocated before the check would."""

import pytest
import torch

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import assert_matches_formula

OVERSIZED = 2**30 + 1


def make_oversized(arguments, size):
    """Expands every dimension that equals `size` beyond the limit."""

    def expand_tensor(tensor):
        first = tensor[tuple(slice(1 if n == size else n) for n in tensor.shape)]
        return first.expand([OVERSIZED if n == size else n for n in tensor.shape])

    return {k: expand_tensor(v) if torch.is_tensor(v) else v for k, v in arguments.items()}


@pytest.mark.parametrize(
    ("op", "letter", "name"),
    [
        ("pointer_attention", "S", "keys"),
        ("pointer_attention", "T", "query"),
        ("pointer_attention", "C", "values"),
        ("attention_decoder", "T", "embedded"),
        ("copy_log_probs", "V", "logits"),
        ("copy_log_probs", "S", "copy_scores"),
        ("copy_loss", "V", "weight"),
        ("copy_loss", "B", "hidden"),
        ("window_attention", "N", "q"),
        ("segment_attention", "M", "k"),
        ("segment_pool", "N", "tokens"),
        ("indexed_attention", "L", "index"),
    ],
)
def test_an_oversized_dimension_is_rejected(op, letter, name):
    with pytest.raises(ValueError, match=f"^{name} has shape .* exceed 1,073,741,824"):
        getattr(summ_ops, op)(**make_oversized(getattr(inputs, op)("cpu", **{letter: 13}), 13))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("copy_log_probs", "extended_size", 10**12),
        ("segment_pool", "kernel_size", 2**63),
        ("window_attention", "radius", 2**63),
    ],
)
def test_an_oversized_integer_is_rejected(op, name, value):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        getattr(summ_ops, op)(**getattr(inputs, op)("cpu") | {name: value})


@pytest.mark.parametrize("op", ["window_attention", "segment_attention", "indexed_attention"])
def test_only_triton_limits_the_head_width(backend, device, op):
    arguments = getattr(inputs, op)(device, B=1, H=1, D=257)
    if backend == "triton":
        with pytest.raises(ValueError, match="at most 256, and q's is 257"):
            getattr(summ_ops, op)(**arguments)
    else:
        torch.testing.assert_close(getattr(summ_ops, op)(**arguments), getattr(formulas, op)(**arguments))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_limits_the_hidden_width_and_the_grid_size(backend, device):
    from summ_ops.kernels.triton.launch import launch_kernel

    hidden = torch.zeros(1, 1, 1, device=device).expand(1, 1, 2**24 + 1)
    with pytest.raises(ValueError, match="at most 16,777,216, and hidden's"):
        summ_ops.copy_loss(hidden, hidden[0], None, None, None, hidden[..., 0].long())
    with pytest.raises(ValueError, match="split it"):
        launch_kernel(None, 2**31)


@pytest.mark.slow
def test_the_limits_put_no_bound_on_an_exported_size():
    class Attend(torch.nn.Module):
        def forward(self, q):
            return summ_ops.window_attention(q, q, q, 2)

    exported = torch.export.export(Attend(), (torch.randn(1, 2, 9, 4),), dynamic_shapes=[{2: torch.export.Dim("N")}])
    longer = torch.randn(1, 2, 30, 4)
    torch.testing.assert_close(exported.module()(longer), formulas.window_attention(longer, longer, longer, 2))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("pointer_attention", {"B": 1, "T": 3, "S": 2**20, "A": 4, "C": 4, "coverage": False}),
        ("pointer_attention", {"B": 1, "T": 2, "S": 20, "A": 2**15, "C": 2**15}),
        ("pointer_attention", {"B": 1, "T": 2**11, "S": 20, "A": 4, "C": 4}),
        ("copy_log_probs", {"B": 1, "T": 2, "S": 2**20, "V": 2**22}),
        ("copy_loss", {"B": 1, "T": 4, "S": 2**20, "V": 2**22, "E": 4}),
        ("copy_loss", {"B": 1, "T": 4, "V": 300, "E": 2**15}),
        ("segment_attention", {"B": 1, "H": 1, "N": 3, "M": 2**20, "D": 4, "mask": None}),
        ("segment_attention", {"B": 1, "H": 1, "N": 2**20, "M": 3, "D": 4, "mask": None}),
        ("window_attention", {"B": 1, "H": 1, "N": 50, "D": 2**12}),
        ("segment_pool", {"B": 1, "N": 2**20, "E": 2, "kernel_size": 2**19, "stride": 2**18}),
    ],
    ids=str,
)
def test_very_large_sizes_are_accurate(op, sizes):
    with summ_ops.backend("cpu"):
        arguments = getattr(inputs, op)("cpu", **sizes)
        assert_matches_formula(getattr(summ_ops, op), getattr(formulas, op), arguments, torch.float32)
