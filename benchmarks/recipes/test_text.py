"""Tokenizing, noising and scoring, on B generated texts of N words."""

import functools
import math
import random

import numpy as np
import pytest

from benchmarks.harness.cases import EndToEndCase, Row, Work, parametrize_rows

tokenizers = pytest.importorskip("tokenizers")
VOCAB_SIZE, SPECIAL_TOKENS = 8_000, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


@functools.cache
def generate_texts(count, length, seed=0):
    """Generates synthetic words from a Zipf distribution, which repeat about as often as in English abstracts."""
    generator = np.random.default_rng(seed)

    def spell_word(rank):
        digits = np.base_repr(rank, 35)
        return "".join(SYLLABLES[int(digit, 35) * 2] for digit in digits) + ("", "s", "ing", "ed")[rank % 4]

    ranks = np.exp(generator.random((count, length)) * math.log(50_000)).astype(int).tolist()
    spell_cached, texts = functools.cache(spell_word), []
    for row in ranks:
        sentences = (" ".join(map(spell_cached, row[start : start + 20])) for start in range(0, length, 20))
        texts.append(" ".join(sentence.capitalize() + "." for sentence in sentences))
    return texts


def create_rows(tiny_shape, default_shape, tenfold_shape, **fields):
    shapes = {"wide-tiny": tiny_shape, "usual": default_shape, "wide-tenfold": tenfold_shape}
    return [Row(name, shape, backward=False, wide=name != "usual", **fields) for name, shape in shapes.items()]


def assert_equal(actual, expected):
    assert actual == expected


def create_case(call, texts, assert_same_result=assert_equal):
    """The roofline is the time to read the texts once."""
    token_count = sum(text.count(" ") + 1 for text in texts)
    return EndToEndCase(call, assert_same_result, token_count, lambda _: [(Work(), sum(map(len, texts)))])


@pytest.fixture
def texts(row):
    return generate_texts(*row.get_sizes("BN"))


@pytest.fixture(scope="module")
def subword_tokenizer():
    from summ_ops.recipes.subwords import SubwordTokenizer

    return SubwordTokenizer.learn(generate_texts(500, 400, seed=1), VOCAB_SIZE)


@pytest.fixture
def word_splitting():
    return pytest.importorskip("summ_ops.recipes.tokenization.word_splitting")


TEXT_ROWS = create_rows("B1 N20", "B64 N400", "B640 N400")
# In these rows summ_ops calls the baseline, so equal times are expected.
WRAPPER_ROWS = create_rows("B1 N20", "B64 N400", "B640 N400", options={"rounds": 5})


@parametrize_rows(*TEXT_ROWS, implementations=("ours", "tokenizers"))
def test_words(implementation, compare_end_to_end, texts, word_splitting):
    """Ids and offsets. The baseline runs the tokenizer.json that `CopyTokenizer` saves."""
    from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer

    tokenizer = CopyTokenizer(
        word for text in word_splitting.split_words(generate_texts(50, 400, seed=1)) for word in text.words
    )
    baseline_tokenizer = word_splitting.build_word_level_tokenizer(tokenizer.ids)

    def encode_texts():
        encodings = (
            tokenizer.encode(texts, copies=False)
            if implementation == "ours"
            else baseline_tokenizer.encode_batch(texts)
        )
        return [(text.ids, text.offsets) for text in encodings]

    compare_end_to_end(create_case(encode_texts, texts))


@parametrize_rows(*WRAPPER_ROWS, implementations=("ours", "tokenizers"))
def test_subwords(implementation, compare_end_to_end, texts, subword_tokenizer):
    """Ids without offsets, as in training. transformers' fast tokenizers wrap this baseline, and do more work."""

    def encode_texts():
        if implementation == "ours":
            return [text.ids for text in subword_tokenizer.encode(texts, offsets=False)]
        return [text.ids for text in subword_tokenizer.backend_tokenizer.encode_batch_fast(texts)]

    compare_end_to_end(create_case(encode_texts, texts))


@parametrize_rows(*TEXT_ROWS, implementations=("ours", "tokenizers"))
def test_learning_words(implementation, compare_end_to_end, texts, word_splitting):
    """The baseline counts word frequencies, not document frequencies, and does not learn a detokenizer."""
    from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer

    titles = [" ".join(text.split()[:10]) for text in texts]

    def run_summ_ops():
        sources = (text.words for text in word_splitting.split_words(texts, offsets=False))
        targets = list(word_splitting.split_words(titles))
        return set(CopyTokenizer.learn(sources, targets, vocab_size=10**6, min_documents=1).words[4:])

    def run_baseline():
        tokenizer = word_splitting.build_word_level_tokenizer({})
        trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=10**6, show_progress=False)
        tokenizer.train_from_iterator([*texts, *titles], trainer)
        return set(tokenizer.get_vocab())

    compare_end_to_end(create_case(run_summ_ops if implementation == "ours" else run_baseline, texts))


@parametrize_rows(*WRAPPER_ROWS, implementations=("ours", "tokenizers"))
def test_learning_subwords(implementation, compare_end_to_end, texts):
    from summ_ops.recipes.subwords import SubwordTokenizer

    def run_summ_ops():
        return SubwordTokenizer.learn(texts, VOCAB_SIZE).backend_tokenizer.get_vocab_size()

    def run_baseline():
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(texts, VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, show_progress=False)
        return tokenizer.get_vocab_size()

    def assert_same_result(actual, expected):
        assert actual == pytest.approx(expected, rel=0.05)

    case = create_case(run_summ_ops if implementation == "ours" else run_baseline, texts, assert_same_result)
    compare_end_to_end(case)


def apply_python_noise(ids, period_id, mask, generator):
    """Sentence permutation and then infilling, on lists."""
    sentences = [[]]
    for token in ids[1:-1]:
        sentences[-1].append(token)
        if token == period_id:
            sentences.append([])
    generator.shuffle(sentences)
    tokens = [token for sentence in sentences for token in sentence]
    budget, spans = math.ceil(0.3 * len(tokens)), []
    for length in np.random.poisson(3, 4 * budget).tolist():
        if budget > 0:
            spans.append(min(length, budget))
            budget -= length
    lengths = dict(zip(generator.sample(range(len(tokens)), min(len(spans), len(tokens))), spans, strict=False))
    noisy, masked_until = ids[:1], 0
    for index, token in enumerate(tokens):
        if index in lengths:
            noisy += [mask] * (index >= masked_until)
            masked_until = max(masked_until, index + lengths[index])
        if index >= masked_until:
            noisy.append(token)
    return noisy + ids[-1:]


@parametrize_rows(*create_rows("B1 N20", "B32 N400", "B32 N4000"), implementations=("ours", "python"))
def test_noise(implementation, compare_end_to_end, texts, subword_tokenizer):
    """bart-large's noise, from lists of ids to a padded batch."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from summ_ops.recipes import DenoisingCollator

    clean = [text.ids for text in subword_tokenizer.encode(texts)]
    collator, generator = DenoisingCollator(subword_tokenizer, max_length=10**6, seed=0), random.Random(0)
    period_id, mask, pad = map(subword_tokenizer.backend_tokenizer.token_to_id, (".", "<mask>", "<pad>"))

    def run_baseline():
        noisy = [torch.from_numpy(np.array(apply_python_noise(ids, period_id, mask, generator))) for ids in clean]
        input_ids = pad_sequence(noisy, batch_first=True, padding_value=pad)
        labels = pad_sequence([torch.from_numpy(np.array(ids)) for ids in clean], batch_first=True, padding_value=-100)
        return {"input_ids": input_ids, "labels": labels, "attention_mask": (input_ids != pad).long()}

    def assert_same_result(actual, expected):
        assert torch.equal(actual["labels"], expected["labels"])
        assert int(actual["attention_mask"].sum()) == pytest.approx(
            int(expected["attention_mask"].sum()), rel=0.02, abs=12
        )

    case = create_case(
        (lambda: collator(clean)) if implementation == "ours" else run_baseline, texts, assert_same_result
    )
    compare_end_to_end(case)


@parametrize_rows(*create_rows("B1 N20", "B100 N60", "B2 N600"), implementations=("ours", "rouge-score"))
def test_rouge(row, implementation, compare_end_to_end, texts):
    """ROUGE-1, 2, L and Lsum with stemming, on texts with one sentence per line."""
    scoring = pytest.importorskip("rouge_score.rouge_scorer")
    from summ_ops.recipes.evaluation.rouge import METRICS, compute_rouge

    predictions, references = (
        [text.replace(". ", ".\n") for text in side] for side in (texts, generate_texts(*row.get_sizes("BN"), 1))
    )

    def run_baseline():
        scores = list(map(scoring.RougeScorer(METRICS, use_stemmer=True).score, references, predictions))
        return {name: 100 * sum(score[name].fmeasure for score in scores) / len(scores) for name in METRICS}

    case = create_case(
        (lambda: compute_rouge(predictions, references)) if implementation == "ours" else run_baseline, texts
    )
    compare_end_to_end(case)
