"""bart-large-cnn with its default generation settings: `pytest benchmarks/ -m download --articles FILE.jsonl`."""

import functools
import statistics
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, parametrize_rows
from benchmarks.harness.roofline import has_onednn_gemm
from benchmarks.models import shapes
from summ_ops.models import Bart, resolve_checkpoint_directory
from summ_ops.recipes import Summarizer
from summ_ops.recipes.data.rows import read_rows

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.download
MODEL_NAME, PAD_TOKEN_ID = "facebook/bart-large-cnn", 1
WARM_UP_TOKENS = 32


@pytest.fixture
def records(request):
    if not (path := request.config.option.articles):
        pytest.skip("needs --articles")
    return list(read_rows(Path(path)))


@pytest.fixture
def articles(records, row):
    """Token ids, truncated to the model's limit."""
    texts = [record.get_text("source", "another file") for record in records[: row.get_sizes("B")[0]]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(resolve_checkpoint_directory(MODEL_NAME))
    return tokenizer(texts, truncation=True, max_length=1024).input_ids


def create_pytorch_generator(model):
    def generate_summaries(sources, **options):
        input_ids = pad_sequence(list(map(torch.tensor, sources)), batch_first=True, padding_value=PAD_TOKEN_ID)
        input_ids = input_ids.to(DEVICE)
        sequences = model.generate(input_ids, attention_mask=input_ids != PAD_TOKEN_ID, **options).tolist()
        return [[token for token in sequence if token > 2] for sequence in sequences]

    return generate_summaries


def create_ctranslate2_generator(cache, compute_type):
    ctranslate2 = pytest.importorskip("ctranslate2")
    directory, source = cache.mkdir("ctranslate2") / "bart-large-cnn", str(resolve_checkpoint_directory(MODEL_NAME))
    if not (directory / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(source).convert(str(directory), force=True)
    translator = ctranslate2.Translator(
        str(directory), DEVICE, compute_type=compute_type, intra_threads=torch.get_num_threads()
    )
    tokenizer, config = (
        loader_class.from_pretrained(source)
        for loader_class in (transformers.AutoTokenizer, transformers.GenerationConfig)
    )

    def generate_summaries(sources, max_length=config.max_length, min_length=config.min_length):
        results = translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, sources)),
            target_prefix=[[tokenizer.bos_token]] * len(sources),
            beam_size=config.num_beams,
            length_penalty=config.length_penalty,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            min_decoding_length=max(min_length - 1, 0),
            max_decoding_length=max_length - 1,
        )
        return [[token for token in tokenizer.convert_tokens_to_ids(r.hypotheses[0]) if token > 2] for r in results]

    return generate_summaries


def create_case(row, implementation, articles, cache):
    is_float32 = row.dtype == torch.float32
    if implementation == "ours":
        model = Bart.from_pretrained(MODEL_NAME, dtype=row.dtype).to(DEVICE)
        generate_summaries = create_pytorch_generator(model)
    elif implementation == "ctranslate2":
        generate_summaries = create_ctranslate2_generator(
            cache, "float32" if is_float32 else "int8" if DEVICE == "cpu" else "bfloat16"
        )
    elif is_float32 or DEVICE == "cuda" or has_onednn_gemm(row.dtype):
        directory = resolve_checkpoint_directory(MODEL_NAME)
        generate_summaries = create_pytorch_generator(
            transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, dtype=row.dtype).to(DEVICE)
        )
    else:
        pytest.skip("torch has no fast bfloat16 GEMM on this CPU")

    def assert_same_result(actual, expected):
        if is_float32 and implementation == "transformers":
            assert actual == expected
        # Tie-breaking, stopping rules and rounding can change a summary, but the work must be comparable.
        assert sum(map(len, actual)) == pytest.approx(sum(map(len, expected)), rel=0.15)

    def list_phases(summaries):
        step_counts = [len(summary) + 2 for summary in summaries]
        beam_count = model.generation_config.num_beams
        return shapes.list_search_phases(model.config, list(map(len, articles)), step_counts, beam_count, row.dtype)

    def run_short_call():
        generate_summaries([article[:WARM_UP_TOKENS] for article in articles], max_length=5, min_length=0)

    call, token_count = lambda: generate_summaries(articles), sum(map(len, articles))
    return EndToEndCase(call, assert_same_result, token_count, list_phases, run_short_call)


@parametrize_rows(
    Row("batch", "B8", backward=False, target=Target(speedup=2)),
    Row("alone", "B1", backward=False, target=Target(speedup=1.5), options={"rounds": 3}),
    Row("bfloat16", "B8", torch.bfloat16, backward=False, target=Target(speedup=2)),
    implementations=("ours", "ctranslate2", "transformers"),
)
def test_summarize(row, implementation, compare_end_to_end, articles, request):
    """In the bfloat16 row, CTranslate2 runs in int8 on a CPU."""
    compare_end_to_end(create_case(row, implementation, articles, request.config.cache))


@pytest.mark.skipif(DEVICE != "cpu", reason="int8 runs only on a CPU")
@parametrize_rows(
    Row("batch", "B8", torch.int8, backward=False, target=Target(speedup=3)),
    Row("alone", "B1", torch.int8, backward=False, target=Target(speedup=1.5), options={"rounds": 3}),
    implementations=("ours", "ctranslate2"),
)
def test_summarize_int8(row, implementation, compare_end_to_end, articles, request):
    compare_end_to_end(create_case(row, implementation, articles, request.config.cache))


@functools.cache
def score_articles(texts, targets, dtype):
    """Returns each article's ROUGE scores."""
    compute_rouge = pytest.importorskip("summ_ops.recipes.evaluation.rouge").compute_rouge
    summaries = Summarizer.from_pretrained(MODEL_NAME, dtype=dtype).stream(texts, truncate=True)
    return [compute_rouge([summary.text], [target]) for summary, target in zip(summaries, targets, strict=True)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=["bfloat16", "int8"])
def test_rouge_matches_float32(records, dtype, capsys):
    """Scores every article, without timing. A difference above 0.5 is an expected failure."""
    texts, targets = (
        tuple(record.get_text(column, "another file") for record in records) for column in ("source", "target")
    )
    expected, actual = (score_articles(texts, targets, each) for each in (torch.float32, dtype))
    lines, missed_metrics = [f"\n{dtype} against float32 on {len(texts)} articles, with the paired standard error:"], []
    for metric in expected[0]:
        differences = [scores[metric] - baseline[metric] for scores, baseline in zip(actual, expected, strict=True)]
        mean, error = statistics.fmean(differences), statistics.stdev(differences) / len(differences) ** 0.5
        lines.append(f"{metric}: {statistics.fmean(x[metric] for x in expected):.2f} {mean:+.2f} +/- {error:.2f}")
        if abs(mean) > 0.5:
            missed_metrics.append(metric)
    with capsys.disabled():
        print("\n".join(lines))
    if missed_metrics:
        pytest.xfail(f"target missed in {', '.join(missed_metrics)}")
