import math

import pytest
import torch

from summ_ops.nn import CopyHead
from tests.support import formulas, inputs
from tests.support.accuracy import assert_identical


@pytest.fixture
def batch(device):
    arguments = inputs.copy_loss(device, E=20, V=37)
    return {name: arguments[name] for name in ("hidden", "copy_scores", "source_ids", "target_ids", "source_mask")}


def compute_results(head, loss):
    return [loss, *torch.autograd.grad(loss, list(head.parameters()))]


@pytest.mark.parametrize("options", [{}, {"gate_size": 3}, {"gated": False}, {"bias": False}], ids=str)
def test_loss_and_log_probs_match_the_formulas(backend, device, batch, options):
    head = CopyHead(20, 37, device=device, **options)
    gate_input = torch.randn(3, 5, 3, device=device) if "gate_size" in options else None
    gate = head.gate and head.gate(batch["hidden"] if gate_input is None else gate_input)[..., 0]

    vocabulary = {"weight": head.vocabulary.weight, "bias": head.vocabulary.bias}
    expected = formulas.copy_loss(**batch, **vocabulary, gate=gate, label_smoothing=0.1)
    actual = head(**batch, gate_input=gate_input, label_smoothing=0.1)
    torch.testing.assert_close(compute_results(head, actual), compute_results(head, expected))

    del batch["target_ids"]
    actual = head.log_probs(**batch, gate_input=gate_input)
    torch.testing.assert_close(
        actual, formulas.copy_log_probs(head.vocabulary(batch.pop("hidden")), **batch, gate=gate)
    )


def test_nan_in_an_ignored_row_does_not_affect_gradients(device, batch):
    head = CopyHead(20, 37, device=device)
    expected = compute_results(head, head(**batch))
    batch["hidden"][batch["target_ids"] == -100] = math.nan
    assert_identical(compute_results(head, head(**batch)), expected)


def test_inconsistent_gate_options_are_rejected(device, batch):
    with pytest.raises(ValueError, match="gate_size requires gated=True"):
        CopyHead(20, 37, gate_size=3, gated=False)
    with pytest.raises(ValueError, match="gate_input requires"):
        CopyHead(20, 37, gated=False, device=device)(**batch, gate_input=batch["hidden"])
    with pytest.raises(ValueError, match=r"gate_input must have shape \[3, 5, 4\]"):
        CopyHead(20, 37, gate_size=4, device=device)(**batch)


def test_the_loss_never_bypasses_a_change_to_the_vocabulary_layer(device, batch):
    head = CopyHead(20, 37, device=device).eval()
    torch.nn.utils.parametrizations.spectral_norm(head.vocabulary)
    log_probs = head.log_probs(**{name: value for name, value in batch.items() if name != "target_ids"})
    torch.testing.assert_close(head(**batch), torch.nn.functional.nll_loss(log_probs.mT, batch["target_ids"]))
    head.vocabulary.register_forward_hook(lambda layer, arguments, logits: 2 * logits)
    log_probs = head.log_probs(**{name: value for name, value in batch.items() if name != "target_ids"})
    torch.testing.assert_close(head(**batch), torch.nn.functional.nll_loss(log_probs.mT, batch["target_ids"]))
