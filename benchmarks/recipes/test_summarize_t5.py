"""flan-t5-base with its summarization settings: `pytest benchmarks/ -m download --articles FILE.jsonl`."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, parametrize_rows
from benchmarks.models import shapes
from summ_ops.models import load_model, resolve_checkpoint_directory
from summ_ops.recipes.data.rows import read_rows

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.download
MODEL_NAME, PAD_TOKEN_ID, EOS_TOKEN_ID = "google/flan-t5-base", 0, 1
SHORT_LENGTHS = {"min_length": 4, "max_length": 4}  # of a warm-up or a smoke run


def create_pytorch_generator(model):
    def generate_summaries(sources, **options):
        input_ids = pad_sequence(list(map(torch.tensor, sources)), batch_first=True).to(DEVICE)
        sequences = model.generate(input_ids, attention_mask=input_ids != PAD_TOKEN_ID, **options).tolist()
        return [[token for token in sequence if token > EOS_TOKEN_ID] for sequence in sequences]

    return generate_summaries


def create_ctranslate2_generator(cache, source_directory, tokenizer):
    ctranslate2, directory = pytest.importorskip("ctranslate2"), cache.mkdir("ctranslate2") / "flan-t5-base"
    if not (directory / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(str(source_directory)).convert(str(directory), force=True)
    translator = ctranslate2.Translator(
        str(directory), DEVICE, compute_type="float32", intra_threads=torch.get_num_threads()
    )

    def generate_summaries(sources, num_beams, min_length, max_length, early_stopping, **options):
        """CTranslate2 always stops as `early_stopping=True` does."""
        results = translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, sources)),
            beam_size=num_beams,
            min_decoding_length=min_length - 1,
            max_decoding_length=max_length - 1,
            **options,
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return generate_summaries


@parametrize_rows(
    Row("batch", "B8 K4 S512", backward=False, target=Target(speedup=2, eager_speedup=5)),
    implementations=("ours", "transformers", "ctranslate2"),
)
def test_summarize_t5(row, implementation, compare_end_to_end, request):
    """Articles are truncated to S tokens, the length that the model was trained on."""
    if not (path := request.config.option.articles):
        pytest.skip("needs --articles")
    (B, K, S), directory = row.get_sizes("BKS"), resolve_checkpoint_directory(MODEL_NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    options = transformers.AutoConfig.from_pretrained(directory).task_specific_params["summarization"]
    options |= {"num_beams": K} | (SHORT_LENGTHS if request.config.option.smoke else {})
    prefix, records = options.pop("prefix"), itertools.islice(read_rows(Path(path)), B)
    texts = [prefix + record.get_text("source", "another file") for record in records]
    articles = tokenizer(texts, truncation=True, max_length=S).input_ids
    if implementation == "ctranslate2":
        generate_summaries = create_ctranslate2_generator(request.config.cache, directory, tokenizer)
    else:
        load = load_model if implementation == "ours" else transformers.AutoModelForSeq2SeqLM.from_pretrained
        generate_summaries = create_pytorch_generator(model := load(directory).to(DEVICE))

    def assert_same_result(actual, expected):
        if implementation == "transformers":
            assert actual == expected
        # Tie-breaking and stopping rules can change a summary, but the work must be comparable.
        assert sum(map(len, actual)) == pytest.approx(sum(map(len, expected)), rel=0.15)

    def list_phases(summaries):
        step_counts = [len(summary) + 1 for summary in summaries]
        return shapes.list_search_phases(model.config, list(map(len, articles)), step_counts, K, row.dtype)

    def run_short_call():
        generate_summaries([article[:32] for article in articles], **options | SHORT_LENGTHS)

    call, token_count = lambda: generate_summaries(articles, **options), sum(map(len, articles))
    compare_end_to_end(EndToEndCase(call, assert_same_result, token_count, list_phases, run_short_call))
