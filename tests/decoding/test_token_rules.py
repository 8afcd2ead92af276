"""The biases, the repetition penalty and the bans of `decode_step`, on every backend."""

import pytest
import torch

from summ_ops.decoding import Prediction, decode_step
from tests.support.decode_steps import check_token_rules


@pytest.mark.cuda_kernel
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("gate", {}), ("pointer", {"B": 1}), ("vocabulary", {"K": 1, "V": 4_500}), ("shared", {"B": 1, "k": 70})],
    ids=["gate", "pointer", "logits", "many-candidates"],
)
def test_rules_match_explicit_loops(backend, device, mode, sizes, poisoned_outputs):
    check_token_rules(mode, device=device, **sizes)


@pytest.mark.thorough
@pytest.mark.cuda_kernel
@pytest.mark.parametrize("mode", ["gate", "shared", "vocabulary"])
def test_rules_match_explicit_loops_across_tiles(backend, device, dtype, mode):
    check_token_rules(mode, dtype, device, B=1, K=2, V=70_001, S=1_100, k=50)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"encoder_no_repeat_ngram_size": 2}, "requires encoder_input_ids"),
        ({"encoder_no_repeat_ngram_size": 2, "encoder_input_ids": torch.ones(3, 4).long()}, "3 in encoder_input_ids"),
        ({"biases": torch.ones(1)}, "passed together"),
        ({"biases": torch.ones(2), "bias_sequences": torch.ones(1, 3, 1).long()}, "biases must have shape"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_an_invalid_rule_raises_with_its_name(rules, message):
    with pytest.raises(ValueError, match=message):
        decode_step(Prediction(torch.zeros(2, 1, 5)), torch.zeros(1, 2), torch.zeros(1, 2, 1).long(), 1, **rules)
