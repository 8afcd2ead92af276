import itertools

import pytest

from summ_ops.recipes import Summarizer, Summary
from summ_ops.recipes.tokenization.word_tokenizer import END_ID


@pytest.fixture
def summarizer(copying_model):
    return Summarizer.from_pretrained(copying_model, device="cpu")


def test_results_are_ordered_and_independent_of_batching(summarizer, unseen_pairs, monkeypatch):
    summarizer.model.double()
    texts = [source for source, _ in unseen_pairs[:5]] + [" \n", "Zork won"]
    expected = [summarizer.summarize([text])[0] for text in texts]
    assert expected[5] == Summary("", 0, "empty")
    assert summarizer.summarize(texts) == expected
    monkeypatch.setattr("summ_ops.recipes.inference.predictor._BATCH_TOKENS", 30)
    assert summarizer.summarize(reversed(texts)) == expected[::-1]
    assert summarizer.summarize([]) == []


def test_source_is_not_truncated(summarizer, monkeypatch):
    lengths, batch_lengths = [12_000, 1_025, 1_024, 1_023], []

    def record_lengths(input_ids, mask, generate=summarizer.model.generate, **options):
        batch_lengths.extend(mask.sum(1).tolist())
        return generate(input_ids, mask, **options)

    monkeypatch.setattr(summarizer.model, "generate", record_lengths)
    summaries = summarizer.summarize(["race " * length for length in lengths], max_new_tokens=2)
    assert [summary.tokens_read for summary in summaries] == batch_lengths == lengths


def test_length_options_override_the_checkpoint(summarizer, unseen_pairs):
    source, target = unseen_pairs[0]
    assert summarizer.summarize([source])[0].finish_reason == "stop"
    (short,) = summarizer.summarize([source], max_new_tokens=2)
    assert (short.text.split(), short.finish_reason) == (target.split()[:2], "length")
    (long,) = summarizer.summarize([source], min_new_tokens=12)
    assert len(summarizer.tokenizer.encode([long.text])[0].ids) == 12


def test_unsatisfiable_options_give_finish_reason_empty(summarizer):
    vocabulary_ids = [index for index in range(len(summarizer.tokenizer)) if index != END_ID]
    options = {"suppress_tokens": vocabulary_ids, "min_new_tokens": 2, "no_repeat_ngram_size": 1}
    empty, summary = summarizer.summarize(["Zork", "Zork Quux"], **options)
    assert empty == Summary("", 1, "empty")
    assert (sorted(summary.text.split()), summary.finish_reason) == (["Quux", "Zork"], "stop")


@pytest.mark.parametrize(
    "options", [{"min_new_tokens": 5, "max_new_tokens": 4}, {"max_source_tokens": 3}, {"temperature": 0.5}]
)
def test_invalid_options_are_rejected(summarizer, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        summarizer.summarize([], **options)


def test_one_string_is_one_document(summarizer):
    assert summarizer.summarize("Zork won") == summarizer.summarize(["Zork won"])


def test_max_source_tokens_truncates_or_chunks(summarizer, unseen_pairs):
    text = " ".join(source for source, _ in unseen_pairs[:3])
    start = text[: summarizer.tokenizer.encode([text])[0].offsets[15][1]]
    assert summarizer.summarize(text, max_source_tokens=16, truncate=True) == summarizer.summarize(start)
    assert summarizer.summarize(text, max_source_tokens=16)[0].tokens_read == len(
        summarizer.tokenizer.encode([text])[0].ids
    )


def test_stream_consumes_input_lazily(summarizer):
    counter = itertools.count()
    endless = (f"Zork won {number}" for number in counter)
    assert len(list(itertools.islice(summarizer.stream(endless, max_new_tokens=1), 300))) == 300
    assert (before := next(counter)) <= 512
    next(summarizer.stream((f"Zork won {number}" for number in counter), batch_size=1))
    assert next(counter) == before + 2


def test_chunking_and_batching_need_only_the_generator_protocol(summarizer):
    class FirstWordGenerator:
        max_target_tokens, generation_config = None, summarizer.model.generation_config

        def get_source_limits(self, max_new_tokens):
            return 16, 16

        def resolve_generation_config(self, **options):
            return self.generation_config.replace(**options)

        def generate_batch(self, encodings, config, knowledge):
            assert all(0 < len(encoding.ids) <= 16 for encoding in encodings)
            return [Summary(encoding.words[0], 0, "stop") for encoding in encodings]

    summarizer._generator = FirstWordGenerator()
    summaries = summarizer.summarize(["rain is due. " * 10, "", "sun today"])
    assert summaries == [Summary("rain", 40, "stop"), Summary("", 0, "empty"), Summary("sun", 2, "stop")]
