"""Checks of the CUDA kernels against the float64 formulas, shared by the GPU and the emulation tests."""

import collections
import math

import torch
from torch.testing import assert_close

import summ_ops
from summ_ops.decoding import Prediction, decode_step
from summ_ops.ops.lstm import lstm
from tests.support import formulas, inputs
from tests.support.accuracy import assert_matches_formula, is_float

LSTMOutput = collections.namedtuple("LSTMOutput", "outputs hidden cell")
POINTER_KERNELS = ["pointer_forward", "pointer_steps_backward", "pointer_scores_backward"]
DECODER_KERNELS = ["decoder_forward", "decoder_backward", "pointer_scores_backward"]
LSTM_KERNELS = ["lstm_forward", "lstm_backward"]


def check_decoder(dtype=torch.float32, device="cpu", **sizes):
    arguments = inputs.attention_decoder(device, **sizes)
    assert_matches_formula(summ_ops.attention_decoder, formulas.attention_decoder, arguments, dtype)


def check_lstm(dtype=torch.float32, device="cpu", gru=False, **sizes):
    def wrap_function(function):
        def run_layer(hidden, cell, **arguments):
            return LSTMOutput(*function(hidden=hidden, cell=hidden if gru else cell, gru=gru, **arguments))

        return run_layer

    assert_matches_formula(wrap_function(lstm), wrap_function(formulas.lstm), inputs.lstm(device, **sizes), dtype)


def check_pointer_attention(dtype=torch.float32, device="cpu", **sizes):
    arguments = inputs.pointer_attention(device, **sizes)
    assert_matches_formula(summ_ops.pointer_attention, formulas.pointer_attention, arguments, dtype)


def check_decode_step(mode, dtype=torch.float32, k=5, device="cpu", **sizes):
    mixture = inputs.copy_log_probs("cpu", **{"B": 1, "K": 2, "T": 1, "V": 301, "S": 40} | sizes, mode=mode)
    mixture = {name: value.to(dtype) if is_float(value) else value for name, value in mixture.items()}
    expected = formulas.copy_log_probs(**{name: v.double() if is_float(v) else v for name, v in mixture.items()})
    group_count, extended_size = sizes.get("B", 1), expected.shape[2]
    beam_scores, order = torch.randn(len(expected)).view(group_count, -1), expected[:, 0].argsort(descending=True)
    beam_scores[1:, 0] = -math.inf
    # Each row's most probable token would repeat a bigram, and the first row's second most probable is banned.
    histories, banned_ids = order[:, [5, 0, 5]].view(group_count, -1, 3), torch.tensor([-1, order[0, 1], extended_size])
    expected = expected[:, 0].scatter(1, order[:, :1], -math.inf).index_fill(1, banned_ids[1], -math.inf)
    expected = (expected + beam_scores.view(-1, 1)).view(group_count, -1).float()

    arguments = Prediction(**inputs.move_to_device(mixture, device)), beam_scores.to(device), histories.to(device)
    candidates = decode_step(*arguments, k, banned_ids=banned_ids.to(device), no_repeat_ngram_size=2)
    candidates = candidates._make(field.cpu() for field in candidates)
    assert_close(candidates.scores, expected.topk(k).values, rtol=1e-5, atol=1e-5)
    is_legal, indices = candidates.scores.isfinite(), candidates.parents * extended_size + candidates.ids
    assert_close(candidates.scores[is_legal], expected.gather(1, indices)[is_legal], rtol=1e-5, atol=1e-5)
    assert all(len(row[mask].unique()) == mask.sum() for row, mask in zip(indices, is_legal, strict=True))
