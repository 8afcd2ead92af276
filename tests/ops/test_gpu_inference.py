"""The fused kernels of a Transformer's inference on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from summ_ops.ops import gpu_inference
from tests.support.accuracy import assert_accurate
from tests.support.gpu import HALF_DTYPE, HAS_GPU

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def _allow_the_interpreter(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(gpu_inference, "_find_backend", lambda *_: "triton")
    with torch.no_grad():
        yield


@pytest.mark.parametrize("width", [1, 67, 1024])
def test_add_layer_norm_matches_the_formula(backend, device, dtype, width, poisoned_outputs):
    def compute_formula(input, residual, weight, bias):
        return F.layer_norm(input + residual, (width,), weight, bias, 1e-3)

    input, residual = torch.randn(3, 1, width, 2, device=device).to(dtype).unbind(3)
    tensors = input + 3, residual, *torch.randn(2, width, device=device).to(dtype)
    exact = compute_formula(*(tensor.double() for tensor in tensors))
    assert_accurate(gpu_inference.try_add_layer_norm(*tensors, 1e-3), compute_formula(*tensors), exact, dtype)


@pytest.mark.parametrize(("row_count", "vocab_size", "width"), [(0, 5, 8), (3, 131, 70), (130, 7, 64)])
def test_project_logits_has_float32_accuracy(backend, device, row_count, vocab_size, width, poisoned_outputs):
    shapes = (row_count, 1, width), (vocab_size, width), (vocab_size,)
    tensors = [torch.randn(shape, device=device).to(HALF_DTYPE) for shape in shapes]
    for arguments in tensors, tensors[:2]:
        logits = gpu_inference.try_project_logits(*arguments, *[None] * (3 - len(arguments)))
        torch.testing.assert_close(logits, F.linear(*(x.double() for x in arguments)).float(), rtol=1e-5, atol=1e-4)
