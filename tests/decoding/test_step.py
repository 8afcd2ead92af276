import itertools
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import Prediction, decode_step
from tests.support import formulas, inputs
from tests.support.accuracy import is_float


@pytest.fixture
def make_tensor(backend, device):
    return partial(torch.tensor, device=device)


@pytest.mark.parametrize(
    ("history", "size", "banned"),
    [
        ([0, 1, 2, 0, 1], 3, {2}),
        ([0, 1, 4, 0, 1], 3, {4}),
        ([4, 5, 2, 5, 4], 3, set()),
        ([0, 1, 2, 0, 1], 0, set()),
        ([0, 1, 4, 0], 1, {0, 1, 4}),
        ([1, 2, 1, 3, 1, 2, 1], 2, {2, 3}),
        ([1, 1], 3, set()),
        ([1, 1, 1], 3, {1}),
        ([9, 1], 1, {1}),
        ([-1, -1, -1, 1], 1, {1}),
        ([-1, -1, -1, 0], 3, set()),
    ],
)
@pytest.mark.cuda_kernel
def test_ngram_blocking_bans_only_repeated_ngrams(history, size, banned, make_tensor):
    # A vocabulary of 4, and the copied words 4 and 5.
    prediction = Prediction(
        make_tensor([[[0.0] * 4]]), make_tensor([[[0.0] * 2]]), make_tensor([[4, 5]]), make_tensor([[0.0]])
    )
    scores, ids, _ = decode_step(
        prediction, make_tensor([[0.0]]), make_tensor([[history]]), 9, no_repeat_ngram_size=size
    )
    assert set(ids[scores.isfinite()].tolist()) == set(range(6)) - banned


@pytest.mark.cuda_kernel
def test_banning_unk_keeps_the_copied_word_and_does_not_renormalize(make_tensor):
    # P(UNK) = 0.6, P(word 1) = 0.1, P(copied word 2) = 0.3
    logits, gate = make_tensor([[[6.0, 1.0]]]).log(), make_tensor([[0.7]]).logit()
    step = (
        Prediction(logits, make_tensor([[[0.0]]]), make_tensor([[2]]), gate),
        make_tensor([[0.0]]),
        make_tensor([[[1]]]),
    )
    assert decode_step(*step, 1).ids.item() == 0
    candidates = decode_step(*step, 1, banned_ids=make_tensor([0]))
    assert (candidates.ids.item(), candidates.scores.item()) == (2, pytest.approx(math.log(0.3)))


@pytest.mark.cuda_kernel
def test_candidates_are_ranked_within_each_source(make_tensor):
    attention = make_tensor([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.7, 0.3]])
    pointer = Prediction(None, attention.log()[:, None], make_tensor([[0, 1], [2, 1]]), extended_size=3)
    candidates = decode_step(pointer, make_tensor([[0.5, 1.0], [1.0, 0.1]]).log(), make_tensor([[[0]] * 2] * 2), 3)
    assert_close(candidates.scores.exp(), make_tensor([[0.6, 0.45, 0.4], [0.8, 0.2, 0.07]]))
    assert candidates.ids.tolist() == [[1, 0, 0], [1, 2, 2]]
    assert candidates.parents.tolist() == [[1, 0, 1], [0, 0, 1]]


def test_half_precision_logits_are_scored_in_float32(device):
    logits = torch.linspace(0, 0.01, 1000, device=device).bfloat16()[None, None]
    assert_close(Prediction(logits).log_probs(), logits.float().log_softmax(2))


@pytest.mark.parametrize("k", [1, 6, 10**6])
@pytest.mark.parametrize("mode", ["gate", "shared", "pointer", "vocabulary"])
@pytest.mark.cuda_kernel
def test_candidates_match_the_reference_distribution(backend, device, dtype, mode, k, poisoned_outputs):
    mixture = inputs.copy_log_probs(device, B=3, T=1, K=3, V=301, mode=mode)
    mixture = {name: value.to(dtype) if is_float(value) else value for name, value in mixture.items()}
    beam_scores, histories = torch.randn(3, 3, device=device), torch.randint(295, 299, (3, 3, 9), device=device)
    beam_scores[0, 1] = -math.inf
    expected = formulas.copy_log_probs(**{name: v.double() if is_float(v) else v for name, v in mixture.items()})
    expected = expected.view(3, 3, -1) + beam_scores[..., None]
    expected[..., 300] = -math.inf
    for row, history in zip(expected.flatten(0, 1), histories.flatten(0, 1).tolist(), strict=True):
        row[[token for previous, token in itertools.pairwise(history) if previous == history[-1]]] = -math.inf

    banned_ids = torch.tensor([-1, 300], device=device)
    candidates = decode_step(
        Prediction(**mixture), beam_scores, histories, k, banned_ids=banned_ids, no_repeat_ngram_size=2
    )
    assert_close(
        candidates.scores, expected.flatten(1).sort(descending=True).values[:, :k].float(), rtol=1e-5, atol=1e-5
    )
    is_legal, indices = candidates.scores.isfinite(), candidates.parents * expected.shape[2] + candidates.ids
    assert_close(
        candidates.scores[is_legal], expected.flatten(1).gather(1, indices)[is_legal].float(), rtol=1e-5, atol=1e-5
    )
    assert all(len(row[mask].unique()) == mask.sum() for row, mask in zip(indices, is_legal, strict=True))


@pytest.mark.cuda_kernel
def test_nan_ranks_first_unless_its_beam_is_inactive(make_tensor):
    prediction, histories = Prediction(make_tensor([[[0.0] * 40], [[math.nan] * 40]])), make_tensor([[[0], [0]]])
    assert decode_step(prediction, make_tensor([[0.0, 0.0]]), histories, 2).scores.isnan().all()
    assert decode_step(prediction, make_tensor([[0.0, -math.inf]]), histories, 2).scores.isfinite().all()


def test_a_row_count_mismatch_raises():
    with pytest.raises(ValueError, match="one step for the 2 rows"):
        decode_step(Prediction(torch.zeros(3, 1, 5)), torch.zeros(1, 2), torch.zeros(1, 2, 1).long(), 1)
