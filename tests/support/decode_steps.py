"""Decode steps with every token rule, and the scores that explicit loops give them."""

import math

import torch
from torch.testing import assert_close

from summ_ops.backends import get_optional_kernels
from summ_ops.decoding import Prediction, decode_step
from tests.support import formulas, inputs
from tests.support.accuracy import is_float


def make_step(mode, dtype, B=2, K=2, V=301, S=40, **sizes):
    """Returns the arguments of `decode_step`, whose rules affect the top tokens, and the log-probabilities."""
    mixture = inputs.copy_log_probs("cpu", **sizes | {"B": B, "K": K, "T": 1, "V": V, "S": S}, mode=mode)
    mixture = {name: value.to(dtype) if is_float(value) else value for name, value in mixture.items()}
    log_probs = formulas.copy_log_probs(**{name: v.double() if is_float(v) else v for name, v in mixture.items()})[:, 0]
    order = log_probs.argsort(descending=True).view(B, K, -1)
    histories = torch.nn.functional.pad(order[..., [5, 0, 1, 1, 9, 5]], (2, 0), value=-1)
    top, padding = order[:, 0].T, torch.full((B,), -1)
    sequences = [
        (padding, padding, top[12]),
        (padding, top[5], top[12]),
        (top[9], top[5], top[12]),
        (top[8], top[5], top[13]),  # the history does not end with this prefix
        (padding, padding, top[1]),
        (padding, top[5], top[3]),
    ]
    beam_scores = 0.1 * torch.randn(B, K)
    beam_scores[1:, 1:2] = -math.inf
    rules = {
        "banned_ids": torch.tensor([-1, order[-1, 0, 4], 10**12]),
        "no_repeat_ngram_size": 2,
        "encoder_input_ids": torch.stack([top[5], top[6], top[9], top[5], top[2], padding], 1),
        "encoder_no_repeat_ngram_size": 3,
        "bias_sequences": torch.stack([torch.stack(sequence, 1) for sequence in sequences], 1),
        "biases": torch.tensor([0.5, 1.0, 2.0, 9.0, 0.25, -math.inf]),
        "repetition_penalty": 1.1,
        "penalize_logits": mode == "vocabulary" and K == 1,
    }
    return mixture, beam_scores, histories, rules, log_probs


def compute_expected_scores(mixture, beam_scores, histories, rules, log_probs):
    """Returns [B,K*X], each candidate's score in float64."""
    scores, beam_count = log_probs.clone(), beam_scores.shape[1]
    for row, (values, history) in enumerate(zip(scores, histories.flatten(0, 1).tolist(), strict=True)):
        source, history = row // beam_count, [token for token in history if token >= 0]
        for sequence, bias in zip(rules["bias_sequences"][source].tolist(), rules["biases"].tolist(), strict=True):
            *prefix, token = [token for token in sequence if token >= 0]
            if history[len(history) - len(prefix) :] == prefix:
                values[token] += bias
        offset = mixture["logits"][row, 0].double().logsumexp(0) if rules["penalize_logits"] else 0
        for token in set(history):
            score, penalty = values[token] + offset, rules["repetition_penalty"]
            values[token] = (score * penalty if score < 0 else score / penalty) - offset
        values[[token for token in rules["banned_ids"].tolist() if 0 <= token < len(values)]] = -math.inf
        for tokens, n in (history, 2), (rules["encoder_input_ids"][source].tolist(), 3):
            for end in range(n - 1, len(tokens)):
                if tokens[end - n + 1 : end] == history[1 - n :] and tokens[end] >= 0:
                    values[tokens[end]] = -math.inf
    return (scores + beam_scores.view(-1, 1)).view(len(beam_scores), -1)


def check_token_rules(mode, dtype=torch.float32, device="cpu", k=12, **sizes):
    mixture, beam_scores, histories, rules, log_probs = step = make_step(mode, dtype, **sizes)
    expected = compute_expected_scores(*step).float()
    arguments = Prediction(**inputs.move_to_device(mixture, device)), beam_scores.to(device), histories.to(device)
    scores, ids, parents = (x.cpu() for x in decode_step(*arguments, k, **inputs.move_to_device(rules, device)))
    assert_close(scores, expected.topk(k).values, rtol=1e-5, atol=1e-5)
    is_legal, indices = scores.isfinite(), parents * log_probs.shape[1] + ids
    assert_close(scores[is_legal], expected.gather(1, indices)[is_legal], rtol=1e-5, atol=1e-5)
    assert all(len(row[mask].unique()) == mask.sum() for row, mask in zip(indices, is_legal, strict=True))


def run_search_step(dtype, mode="gate", has_rules=False, **sizes):
    """Launches the Triton kernels of one step of a search."""
    mixture, beam_scores, histories, rules, _ = make_step(mode, dtype, **sizes)
    candidates = decode_step(
        Prediction(**mixture), beam_scores, histories, 2 * sizes["K"], **rules if has_rules else {}
    )
    state = histories, beam_scores, torch.zeros_like(beam_scores).long(), histories.clone(), beam_scores.clone()
    options = torch.tensor([2]), False, False, torch.ones(2)
    get_optional_kernels("triton").advance_beams(*candidates, *options, *state, torch.tensor(False))
