import itertools
import math
import multiprocessing
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from summ_ops.models import Bart, BartConfig
from summ_ops.recipes import DenoisingCollator, ObjectiveCollator
from summ_ops.recipes.data.collators import OBJECTIVES
from summ_ops.recipes.noise import DocumentRotation, SentencePermutation, TextInfilling, TokenDeletion, TokenMasking
from summ_ops.recipes.subwords import SubwordTokenizer
from tests.support.transformer_factories import BART_FIELDS

BOS, PAD, EOS, MASK = 0, 1, 2, 4
CHINESE, ENGLISH = ["甲来了。", "乙走了！", "丙呢？"], [" Acme Inc. pays 3.14 on Jan. 5.", ' "Really?!"', " Yes..."]
BYTE_TOKENIZER = SubwordTokenizer.learn(["a"], 261)
BPE_TOKENIZER = SubwordTokenizer.learn(["".join(CHINESE + ENGLISH)] * 2, 400)
TEXT = [BOS, *range(5, 205), EOS]  # 200 different tokens
NOISES = [TokenMasking(), TokenDeletion(), TextInfilling(), SentencePermutation(), DocumentRotation()]


def sample_noised(noise, ids=TEXT, sample_count=200, tokenizer=BYTE_TOKENIZER):
    collator = DenoisingCollator(tokenizer, [noise], seed=0)
    rows = [collator([ids])["input_ids"][0].tolist() for _ in range(sample_count)]
    assert all((row[0], row[-1]) == (BOS, EOS) for row in rows)
    return [row[1:-1] for row in rows]


@pytest.mark.parametrize("tokenizer", [BYTE_TOKENIZER, BPE_TOKENIZER], ids=["bytes", "merged"])
@pytest.mark.parametrize("sentences", [CHINESE, ENGLISH], ids=["chinese", "english"])
def test_sentence_permutation_produces_every_order(sentences, tokenizer):
    (text,) = tokenizer.encode(["".join(sentences)])
    actual = set(map(tokenizer.decode, sample_noised(SentencePermutation(), text.ids, tokenizer=tokenizer)))
    assert actual == {"".join(order).strip() for order in itertools.permutations(sentences)}


def test_masking_and_deletion_round_up_and_reach_every_position():
    masked, deleted = sample_noised(TokenMasking(0.07)), sample_noised(TokenDeletion(0.101))
    assert {row.count(MASK) for row in masked} == {14}
    assert all(new in (old, MASK) for row in masked for old, new in zip(TEXT[1:-1], row, strict=True))
    assert all(len(row) == 179 and row == sorted(set(row)) for row in deleted)
    assert {position for row in masked for position, token in enumerate(row) if token == MASK} == set(range(200))


def test_infilling_lengths_are_poisson_and_sum_to_the_total():
    random = np.random.default_rng(0)
    assert all(
        TextInfilling()._sample_span_lengths(total_length, random).sum() == total_length for total_length in range(40)
    )
    counts = Counter(TextInfilling()._sample_span_lengths(90_000, random).tolist())
    for length in range(7):
        assert counts[length] / counts.total() == pytest.approx(
            math.exp(-3) * 3**length / math.factorial(length), abs=0.01
        )


def test_infilling_masks_every_deleted_span():
    rows = sample_noised(TextInfilling())
    for row in rows:
        assert all(MASK in pair or pair[1] == pair[0] + 1 for pair in itertools.pairwise(row))
    assert np.mean([200 - len(row) + row.count(MASK) for row in rows]) == pytest.approx(
        200 * (1 - math.exp(-0.3)), rel=0.06
    )
    assert np.mean([row.count(MASK) for row in rows]) == pytest.approx(18.5, abs=1.5)  # of 20 spans, some merge


def test_random_tokens_and_whole_words():
    assert np.mean([row.count(MASK) for row in sample_noised(TokenMasking(0.5, random_ratio=0.2))]) == pytest.approx(
        80, abs=1.5
    )
    (text,) = BYTE_TOKENIZER.encode(["one two three"])
    assert set(map(BYTE_TOKENIZER.decode, sample_noised(TokenDeletion(whole_words=True), text.ids))) == {
        "one two",
        "one three",
        "two three",
    }
    assert {len(row) for row in sample_noised(TokenMasking(whole_words=True), text.ids)} == {13 - 2, 13 - 3, 13 - 5}


def test_rotation_produces_every_offset():
    assert set(map(tuple, sample_noised(DocumentRotation(), [BOS, 7, 8, 9, EOS]))) == {(7, 8, 9), (8, 9, 7), (9, 7, 8)}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.integers(5, 260), max_size=6), min_size=1, max_size=4), st.permutations(NOISES))
def test_collators_accept_arbitrary_texts_and_noises(texts, noises):
    texts = [[BOS, *text, EOS] for text in [*texts, [], [9]]]
    batch = DenoisingCollator(BYTE_TOKENIZER, noises, max_length=8, seed=0)(
        [{"input_ids": [*text, PAD]} for text in texts]
    )
    assert [row[row != -100].tolist() for row in batch["labels"]] == texts
    assert batch["input_ids"].shape[1] <= 8
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask > 0][[0, -1]].tolist() == [BOS, EOS]
    for objective in OBJECTIVES:
        assert len(ObjectiveCollator(BYTE_TOKENIZER, objective)(texts)["labels"]) == len(texts)


@pytest.mark.parametrize(("seed", "workers"), [(3, 0), (None, 0), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_seeded_batches_are_reproducible_and_distinct(seed, workers):
    multiprocessing.set_forkserver_preload([DenoisingCollator.__module__])  # otherwise each worker imports torch

    def load_batches():
        torch.manual_seed(1)
        loader = DataLoader([TEXT] * 4, collate_fn=DenoisingCollator(BYTE_TOKENIZER, seed=seed), num_workers=workers)
        return [tuple(batch["input_ids"][0].tolist()) for _ in range(2) for batch in loader]

    first = load_batches()
    assert first == load_batches()
    assert len(set(first)) == 8


@pytest.mark.parametrize(
    ("objective", "count"),
    [("language-model", 201), ("permuted-lm", 34), ("masked-lm", 30), ("multitask-masked-lm", 30)],
)
def test_target_positions_and_ranks_of_each_objective(objective, count):
    batch = ObjectiveCollator(BYTE_TOKENIZER, objective, seed=0)([TEXT] * 3_000)
    assert torch.equal(batch["labels"], batch["input_ids"].gather(1, batch["target_positions"]))
    assert {len(set(row)) for row in batch["target_positions"].tolist()} == {count}
    if objective == "permuted-lm":
        assert (batch["ranks"].gather(1, batch["target_positions"]) == torch.arange(1, 35)).all()
        assert (batch["ranks"].count_nonzero(1) == 34).all()
    if objective == "multitask-masked-lm":
        rank_counts = Counter(map(tuple, batch["ranks"][:, [100, 101]].tolist()))
        expected = {(100, 101): 500, (-100, -101): 500, (0, 0): 1_000, (0, 101): 1_000}
        assert dict(rank_counts) == pytest.approx(expected, abs=80)


def test_masked_seq2seq_masks_and_predicts_half():
    batch = ObjectiveCollator(BYTE_TOKENIZER, "masked-seq2seq", seed=0)([TEXT] * 20)
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        first = ids.index(MASK)
        assert labels == [BOS, *TEXT[first : first + 100], EOS]
        assert ids == [*TEXT[:first], *[MASK] * 100, *TEXT[first + 100 :]]


def test_invalid_input_is_reported():
    with pytest.raises(ValueError, match="between its start and end tokens"):
        DenoisingCollator(BYTE_TOKENIZER)([[7, 8, 9]])
    with pytest.raises(ValueError, match="max_length is 9"):
        DenoisingCollator(BYTE_TOKENIZER, max_length=9)([TEXT])
    with pytest.raises(ValueError, match="ratio must be from 0 to 1"):
        TextInfilling(30)


@pytest.mark.slow
def test_collator_in_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    Bart(BartConfig(**BART_FIELDS | {"vocab_size": 400})).save_pretrained(tmp_path)
    BPE_TOKENIZER.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    rows = [tokenizer("".join(order)) for order in itertools.permutations(ENGLISH)]
    options = {"max_steps": 20, "learning_rate": 0.02, "logging_steps": 10, "save_strategy": "no", "use_cpu": True}
    trainer = transformers.Seq2SeqTrainer(
        transformers.BartForConditionalGeneration.from_pretrained(tmp_path),
        transformers.Seq2SeqTrainingArguments(tmp_path / "run", report_to=[], **options),
        data_collator=DenoisingCollator(tokenizer, max_length=48),
        train_dataset=rows,
    )
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert second < first - 0.5
