"""BART and the Top-Down Transformer through the commands."""

import io
import json
import random
import sys

import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import load_model
from summ_ops.recipes import Summarizer, checkpoint
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from summ_ops.recipes.training.trainer import Trainer
from tests.support.training_runs import parse_output_rows

ANIMALS = ["fox", "owl", "elk", "bee"]
TINY_OPTIONS = {"hidden_size": 32, "layers": 1, "dropout": 0.0, "device": "cpu"}
pytestmark = pytest.mark.slow  # the module trains a BART


def make_story(animal, before, after):
    return "It rained. " * before + f"We saw the {animal}. " + "It rained. " * after


def make_pairs(count, max_sentences=4):
    generator = random.Random(0)
    animals = [generator.choice(ANIMALS) for _ in range(count)]
    return [
        (make_story(animal, generator.randint(0, max_sentences), generator.randint(0, max_sentences)), f"the {animal}")
        for animal in animals
    ]


@pytest.fixture(scope="module")
def story_bart(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bart")
    options = TINY_OPTIONS | {"learning_rate": 3e-3, "batch_size": 16}
    train("bart", make_pairs(200), directory, limits=Limits(max_steps=200), **options)
    return directory


@pytest.fixture
def summarizer(story_bart):
    return Summarizer.from_pretrained(story_bart, device="cpu")


def record_sources(summarizer, monkeypatch):
    calls = []

    def record_call(input_ids, mask, generate=summarizer.model.generate, **options):
        calls.append([ids[valid].tolist() for ids, valid in zip(input_ids, mask, strict=True)])
        return generate(input_ids, mask, **options)

    monkeypatch.setattr(summarizer.model, "generate", record_call)
    return calls


def test_a_trained_bart_summarizes_as_it_does_in_transformers(story_bart, summarizer):
    transformers = pytest.importorskip("transformers")
    texts = [make_story(animal, 2, 1) for animal in ANIMALS]
    assert [summary.text for summary in summarizer.summarize(texts)] == [f"the {animal}" for animal in ANIMALS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(story_bart)
    sequences = transformers.AutoModelForSeq2SeqLM.from_pretrained(story_bart).generate(
        **tokenizer(texts, padding=True, return_tensors="pt")
    )
    assert tokenizer.batch_decode(sequences, skip_special_tokens=True) == [f"the {animal}" for animal in ANIMALS]


@pytest.mark.parametrize("length", [1_023, 1_024, 1_025, 12_000])
def test_all_of_a_long_document_is_read(summarizer, monkeypatch, length):
    text = ("It rained. " * ((length - 2) // 3 - 2)).strip()
    text += "!" * (length - len(next(summarizer.tokenizer.encode([text])).ids))
    (source,), calls = summarizer.tokenizer.encode([text]), record_sources(summarizer, monkeypatch)
    assert summarizer.summarize(text)[0].tokens_read == len(source.ids) == length
    assert len(calls) == 1  # the summaries of the chunks are within the default ratio
    assert sorted(token for chunk in calls[0] for token in chunk[1:-1]) == sorted(source.ids[1:-1])
    assert all(summarizer.tokenizer.decode(chunk).startswith("It rained.") for chunk in calls[0])

    calls.clear()
    assert summarizer.summarize(text, truncate=True)[0].tokens_read == min(length, 1_024)
    assert calls == [[[*source.ids[:-1][:1_023], 2]]]


def test_chunk_summaries_are_summarized_until_they_fit(summarizer, monkeypatch):
    monkeypatch.setattr("summ_ops.recipes.inference.length_policy.DEFAULT_SUMMARY_RATIO", 0.001)  # one final search
    calls = record_sources(summarizer, monkeypatch)
    short, long = summarizer.summarize([make_story("owl", 0, 0), make_story("fox", 1, 1) * 30], max_source_tokens=20)
    assert len(calls) > 2
    assert max(len(source) for call in calls for source in call) <= 20
    assert (short.text, long.finish_reason) == ("the owl", "stop")
    # The last round reads the short document, and the chunk summaries of the long one.
    assert sorted(summarizer.tokenizer.decode(source)[:4] for source in calls[-1]) == ["We s", "the "]


def test_a_forced_end_is_not_reported_as_a_stop(summarizer):
    text = make_story("fox", 1, 1)
    assert summarizer.summarize(text, forced_eos_token_id=2)[0].finish_reason == "stop"
    assert summarizer.summarize(text, forced_eos_token_id=2, max_new_tokens=3)[0].finish_reason == "length"


@pytest.mark.parametrize("pooling", ["average", "adaptive"])
def test_convert_then_train_then_summarize(run_cli, write_jsonl, story_bart, tmp_path, pooling):
    first, second, rows = tmp_path / "first", tmp_path / "second", write_jsonl(make_pairs(16))
    assert run_cli("convert", story_bart, "--to", "top-down", "--out", first, "--pooling", pooling).exit_code == 0
    assert parse_output_rows(run_cli("summarize", first, rows)) == parse_output_rows(
        run_cli("summarize", story_bart, rows)
    )
    assert "not an empty directory" in run_cli("convert", story_bart, "--to", "top-down", "--out", first).stderr
    assert "only a bart model" in run_cli("convert", first, "--to", "top-down", "--out", second).stderr

    result = run_cli("train", first, rows, "--valid", rows, "--out", second, "--gradient-checkpointing")
    assert "Before training: validation loss" in result.stderr
    assert checkpoint.load_training_state(second).step == 6
    before, after = load_model(first).state_dict(), load_model(second).state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == ["logits_bias"]
    (row,) = parse_output_rows(run_cli("summarize", second, "--text", make_story("elk", 500, 0)))
    assert row["tokens_read"] > 1_500


def test_top_down_and_its_tagger_learn_from_scratch(tmp_path):
    settings = {"learning_rate": 3e-3, "batch_size": 16, "pooling": "adaptive", "max_source_tokens": 64}
    train("top-down", make_pairs(200), tmp_path, limits=Limits(max_steps=200), **settings, **TINY_OPTIONS)
    summarizer, text = Summarizer.from_pretrained(tmp_path, device="cpu"), make_story("owl", 3, 2)
    assert summarizer.summarize(text)[0].text == "the owl"
    input_ids = torch.tensor([next(summarizer.tokenizer.encode([text])).ids])
    tagged = input_ids[summarizer.model.tagger(input_ids, input_ids >= 0) > 0]
    assert summarizer.tokenizer.decode(tagged.tolist()) == "owl"


@pytest.mark.parametrize(("architecture", "options"), [("bart", {}), ("top-down", {"pooling": "adaptive"})])
def test_microbatches_have_the_gradients_of_the_full_batch(tmp_path, monkeypatch, architecture, options):
    """The tagger's loss is weighted by source tokens, whose ratio between the rows differs from the targets'."""
    gradients = []

    def record_call(trainer, batch, run_step=Trainer._run_step):
        run_step(trainer, batch)
        gradients.append([parameter.grad.clone() for parameter in trainer.model.parameters()] + list(trainer.losses))

    monkeypatch.setattr(Trainer, "_run_step", record_call)
    uneven = [(make_story("fox", 1, 0), "the fox " * 5), (make_story("owl", 3, 3), "owl")]
    for tokens in (1, 1_000):
        train(
            architecture,
            uneven,
            tmp_path / str(tokens),
            limits=Limits(max_steps=1),
            pass_tokens=tokens,
            **TINY_OPTIONS | options,
        )
    assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_resuming_equals_an_uninterrupted_run(story_bart, tmp_path):
    def train_bart(name, steps, **options):
        options["schedule"] = "constant"
        train(
            story_bart,
            make_pairs(20),
            tmp_path / name,
            limits=Limits(max_steps=steps),
            device="cpu",
            dropout=0.3,
            **options,
        )
        return load_model(tmp_path / name).state_dict()

    train_bart("interrupted", 2)
    assert_close(
        train_bart("interrupted", 4, resume=True, gradient_checkpointing=True),
        train_bart("uninterrupted", 4),
        rtol=0,
        atol=0,
    )


def test_books_are_trained_and_summarized_at_two_levels(run_cli, write_jsonl, story_bart, tmp_path):
    def make_book(animal):
        chapters = [{"source": make_story(name, 1, 2), "target": f"the {name}"} for name in ("fox", animal)]
        return {"chapters": chapters, "target": f"{animal} {animal} {animal}"}

    books = write_jsonl([make_book("owl"), make_book("elk"), make_book("bee")])
    result = run_cli("train", story_bart, books, "--level", "chapter", "--out", tmp_path / "chapters", "--max-steps", 1)
    assert "Training data: 6 rows" in result.stderr
    options = "--level", "book", "--max-steps", 80, "--learning-rate", 3e-3
    assert "Training data: 3 rows" in run_cli("train", story_bart, books, "--out", tmp_path / "books", *options).stderr

    unseen = write_jsonl(
        [{"chapters": [make_story("fox", 0, 3), make_story("elk", 2, 2)]}, {"chapters": []}], "unseen.jsonl"
    )
    results, empty = parse_output_rows(run_cli("summarize", story_bart, unseen, "--book-model", tmp_path / "books"))
    assert (results["summary"], empty["finish_reason"]) == ("elk elk elk", "empty")
    assert results["tokens_read"] == sum(
        s.tokens_read for s in Summarizer.from_pretrained(story_bart).summarize(results["chapters"])
    )
    scores = run_cli("evaluate", books, "--model", story_bart, "--book-model", tmp_path / "books", "--json")
    assert json.loads(scores.stdout)["rouge1"] == 100

    bad = write_jsonl([{"chapters": [{"source": "a", "target": "b"}, {"source": "c"}], "target": "d"}], "bad.jsonl")
    assert (
        "line 1 (chapter 2): no column 'target'"
        in run_cli("train", story_bart, bad, "--level", "book", "--out", tmp_path / "x").stderr
    )
    assert (
        "needs a column 'chapters'"
        in run_cli("summarize", story_bart, write_jsonl(make_pairs(1)), "--book-model", story_bart).stderr
    )


def test_every_input_type_is_summarized(run_cli, write_jsonl, story_bart, tmp_path, monkeypatch):
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory" / "a.txt").write_text(make_story("owl", 1, 1))
    rows = write_jsonl([{"id": 7, "source": make_story("elk", 1, 1)}])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(make_story("bee", 1, 1).encode())))
    results = parse_output_rows(
        run_cli("summarize", story_bart, tmp_path / "directory", rows, "-", "--text", make_story("fox", 1, 1))
    )
    assert [row["summary"] for row in results] == [f"the {animal}" for animal in ANIMALS]
    assert list(results[1]) == ["file", "summary", "tokens_read", "finish_reason"]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.read_bytes())))
    assert parse_output_rows(run_cli("summarize", story_bart, "--format", "jsonl", "--dtype", "bfloat16")) == [
        results[2]
    ]


def test_input_columns_and_files_are_not_overwritten(run_cli, write_jsonl, story_bart, tmp_path, monkeypatch):
    rows = write_jsonl([{"source": make_story("fox", 1, 1), "finish_reason": "content_filter"}])
    (row,) = parse_output_rows(run_cli("summarize", story_bart, rows))
    assert (row["finish_reason"], row["summary_finish_reason"]) == ("content_filter", "stop")
    with rows.open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert "is also an input" in run_cli("summarize", story_bart, "--format", "jsonl", "--output", rows).stderr


def test_piped_rows_before_an_invalid_row_are_summarized(run_cli, write_jsonl, story_bart, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(write_jsonl([*make_pairs(3), {"x": 1}]).read_bytes()))
    )
    result = run_cli("summarize", story_bart, "--format", "jsonl")
    assert (result.exit_code, result.stdout.count("\n")) == (1, 3)
    assert "standard input, line 4" in result.stderr


def test_n_best_and_sampling(run_cli, story_bart):
    text = "--text", make_story("fox", 1, 1)
    (row,) = parse_output_rows(run_cli("summarize", story_bart, *text, "--num-return-sequences", 3))
    scores = [row["score"], *(other["score"] for other in row["alternatives"])]
    assert (len(set(scores)), scores) == (3, sorted(scores, reverse=True))
    sampling = "--do-sample", "--num-beams", 1, "--temperature", 9, "--num-return-sequences", 5
    first, again, other = (
        run_cli("summarize", story_bart, *text, *sampling, "--seed", seed).stdout for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train bart ROWS --out OUT --embedding-size 8", "--embedding-size does not apply to bart"),
        ("train bart ROWS --out OUT --pooling adaptive", "--pooling does not apply to bart"),
        ("train bart ROWS --out OUT --vocab-size 100", "--vocab-size must be at least 261"),
        ("train seq2seq ROWS --out OUT --layers 2", "--layers does not apply to seq2seq"),
        ("train seq2seq ROWS --out OUT --gradient-checkpointing", "does not apply to seq2seq"),
        ("train BART ROWS --out OUT --layers 2", "--layers cannot change"),
        ("train BART ROWS --out OUT --max-source-tokens 2000", "at most 1,024"),
        ("convert BART --to bart --out OUT", "--to"),
        ("convert BART --to top-down --out OUT --stride 99", "stride (99) must be at most"),
        ("summarize BART ROWS --max-source-tokens 2000", "the model's limit"),
        ("summarize BART ROWS --top-p 0.5", "no effect without do_sample"),
        ("summarize BART ROWS --coverage-penalty 1", "coverage_penalty needs"),
        ("summarize BART ROWS missing.txt --output OUT", "missing.txt: No such file"),
    ],
)
def test_an_invalid_option_is_reported_and_writes_nothing(
    run_cli, write_jsonl, story_bart, tmp_path, arguments, message
):
    placeholders = {"ROWS": write_jsonl(make_pairs(2)), "OUT": tmp_path / "out", "BART": story_bart}
    result = run_cli(*(placeholders.get(word, word) for word in arguments.split()))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
    assert not placeholders["OUT"].is_file()
    assert not list(placeholders["OUT"].glob("[!.]*"))
