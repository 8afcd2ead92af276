import pytest
import torch

from summ_ops.kernels.reference.dropout import compute_dropout_factors
from summ_ops.nn import Dropout


@pytest.mark.parametrize("p", [0.1, 0.7, 1.0])
def test_drop_rate_and_gradient_mask(p, device, dtype):
    x = (torch.rand(131, 3, 200, device=device, dtype=dtype) + 1).transpose(0, 2).requires_grad_()
    out = Dropout(p)(x)
    out.sum().backward()
    keep_mask = out != 0
    assert keep_mask.float().mean().item() == pytest.approx(1 - p, abs=0.01)
    assert torch.equal(x.grad != 0, keep_mask)
    torch.testing.assert_close(out[keep_mask], (x[keep_mask].float() / (1 - p)).to(dtype))
    torch.testing.assert_close(x.grad[keep_mask], (torch.ones_like(x[keep_mask].float()) / (1 - p)).to(dtype))


@pytest.mark.slow
def test_the_kernel_matches_the_reference_mask(poisoned_outputs):
    x, seed = torch.randn(9, 77, requires_grad=True), torch.tensor([5, 2**32 - 1])
    factors = compute_dropout_factors(seed, 0.3, x[None, None], torch.arange(9), torch.arange(77))[0, 0]
    torch.testing.assert_close(torch.ops.summ_ops.dropout(x, seed, 0.3, "cpu"), x * factors)
    torch.library.opcheck(torch.ops.summ_ops.dropout.default, (x, seed, 0.3, "cpu"))


def test_each_training_call_samples_a_new_mask():
    layer, x = Dropout(), torch.ones(4, 50)
    assert not torch.equal(layer(x), layer(x))
    assert layer(torch.ones(0, 3)).shape == (0, 3)
    assert layer.eval()(x) is x


def test_function_transforms_fall_back_to_torch():
    x = torch.ones(4, 50)
    out, tangent = torch.func.jvp(Dropout(), (x,), (x,))
    assert torch.equal(out, tangent)
    assert set(torch.func.grad(lambda x: Dropout()(x).sum())(x).unique().tolist()) == {0, 2}
    assert Dropout(inplace=True)(x) is x
