"""The recipes apply each family's prefix, summarization options, language codes and global token."""

import json
import sys

import pytest
import tokenizers
import torch

from summ_ops.decoding import GenerationConfig
from summ_ops.models import load_model
from summ_ops.recipes import Summarizer
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.settings import ConfigError, Limits
from summ_ops.recipes.subwords import MIN_VOCAB_SIZE, SubwordTokenizer
from summ_ops.recipes.training import train
from tests.support.family_factories import make_hf_model, make_hf_tokenizer

transformers = pytest.importorskip("transformers")

TEXT = "the cat sat on the mat."
PAIRS = [(TEXT, "cat sat."), ("the dog ran off.", "dog ran.")]
SEARCH = {"num_beams": 2, "max_new_tokens": 6}
T5_OPTIONS = {"num_beams": 3, "min_length": 4, "max_length": 9, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
T5_FIELDS = {"task_specific_params": {"summarization": {"prefix": "sum: ", **T5_OPTIONS}}}


def save_checkpoint(directory, family, tokenizer, **fields):
    model = make_hf_model(family, vocab_size=len(tokenizer), **fields)
    model.save_pretrained(directory), tokenizer.save_pretrained(directory)
    return model


def generate_ids(hf_model, tokenizer, text, **options):
    return tuple(hf_model.generate(**tokenizer(text, return_tensors="pt"), **options)[0].tolist())


def train_one_step(model_source, directory, monkeypatch, **options):
    """Returns the examples that the run encoded."""
    examples, from_examples = [], ExampleCache.from_examples
    monkeypatch.setattr(ExampleCache, "from_examples", lambda rows: examples.extend(rows) or from_examples(examples))
    train(model_source, PAIRS, directory, limits=Limits(max_steps=1), device="cpu", **options)
    return examples


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("t5"), make_hf_tokenizer("T5Tokenizer")
    return directory, save_checkpoint(directory, "flan-t5", tokenizer, n_positions=40, **T5_FIELDS), tokenizer


def test_summarizer_applies_the_saved_prefix_and_options(t5):
    directory, hf_model, tokenizer = t5
    summarizer = Summarizer.from_pretrained(directory, device="cpu")
    for options, source in ({}, f"sum: {TEXT}"), ({"prefix": ""}, TEXT), ({"prefix": "tl:"}, f"tl:{TEXT}"):
        (summary,) = summarizer.summarize(TEXT, **options)
        assert summary.ids == generate_ids(hf_model, tokenizer, source, **T5_OPTIONS)
        assert summary.tokens_read == len(tokenizer(source).input_ids)
    assert load_model(directory).generation_config.num_beams == 1
    explicit = GenerationConfig(num_beams=2)
    assert Summarizer.from_pretrained(directory, generation_config=explicit).model.generation_config == explicit


def test_spaces_are_encoded_and_decoded_as_in_transformers(tmp_path):
    hf_tokenizer = make_hf_tokenizer("T5Tokenizer", clean_up_tokenization_spaces=True)
    hf_tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()  # as in Flan-T5's file
    hf_tokenizer.save_pretrained(tmp_path)
    tokenizer, hf_tokenizer = (x.from_pretrained(tmp_path) for x in (SubwordTokenizer, transformers.AutoTokenizer))
    (source,), (target,) = tokenizer.encode(["the cat . "]), tokenizer.encode_targets(["the cat . "])
    assert source.ids == target.ids == hf_tokenizer("the cat . ").input_ids
    assert tokenizer.decode(source.ids) == hf_tokenizer.decode(source.ids, skip_special_tokens=True) == "the cat."


def test_each_chunk_has_the_prefix(t5):
    directory, _, hf_tokenizer = t5
    tokenizer, sentences = Summarizer.from_pretrained(directory).tokenizer, [TEXT, "the dog ran off."]
    (source,) = tokenizer.encode([" ".join(sentences)])
    chunks = tokenizer.split_into_chunks(source, 22)
    assert [chunk.ids for chunk in chunks] == [hf_tokenizer(f"sum: {text}").input_ids for text in sentences]


def test_t5_reads_its_training_length_unless_a_longer_one_is_requested(t5):
    summarizer = Summarizer.from_pretrained(t5[0], device="cpu")
    counts = [summarizer.summarize(TEXT * 9, truncate=True, max_source_tokens=n)[0].tokens_read for n in (None, 60)]
    assert counts == [40, 60]


def test_commands_take_a_prefix(t5, run_cli_checked, write_jsonl):
    directory, hf_model, tokenizer = t5
    ids = generate_ids(hf_model, tokenizer, f"tl: {TEXT}", **T5_OPTIONS)
    expected = tokenizer.decode(ids, skip_special_tokens=True).strip()
    output = run_cli_checked("summarize", directory, "--text", TEXT, "--prefix", "tl: ").stdout
    assert json.loads(output)["summary"] == expected
    assert (
        "100"
        in run_cli_checked("evaluate", write_jsonl([(TEXT, expected)]), "--model", directory, "--prefix", "tl: ").stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize(("options", "prefix"), [({}, "sum: "), ({"prefix": "tl: "}, "tl: "), ({"prefix": ""}, "")])
def test_train_uses_and_saves_the_prefix(t5, options, prefix, tmp_path, monkeypatch):
    example = train_one_step(t5[0], tmp_path, monkeypatch, **options)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer(prefix + TEXT, text_target=PAIRS[0][1])
    assert (example.source_ids.tolist(), example.labels.tolist()) == (expected.input_ids, expected.labels)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    (summary,) = Summarizer.from_pretrained(tmp_path, device="cpu").summarize(TEXT)
    assert summary.ids == generate_ids(hf_model, tokenizer, prefix + TEXT)


@pytest.mark.parametrize("class_name", ["MBartTokenizer", "MBart50Tokenizer"])
def test_mbart_uses_its_language_codes(class_name, tmp_path, monkeypatch, run_cli):
    def assert_languages(directory, src_lang, tgt_lang, /, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, src_lang=src_lang)
        name = "forced_bos_token_id" if "50" in class_name else "decoder_start_token_id"
        hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
        (summary,) = Summarizer.from_pretrained(directory, device="cpu", **options).summarize(TEXT, **SEARCH)
        code = {name: tokenizer.convert_tokens_to_ids(tgt_lang)}
        assert summary.ids == generate_ids(hf_model, tokenizer, TEXT, **SEARCH, **code)
        assert summary.text == tokenizer.decode(summary.ids, skip_special_tokens=True).strip()

    start, output = tmp_path / "start", tmp_path / "output"
    tokenizer = make_hf_tokenizer(class_name, src_lang="fr_XX", tgt_lang="de_DE")
    save_checkpoint(start, "mbart", tokenizer, decoder_start_token_id=2)
    assert_languages(start, "fr_XX", "de_DE")
    assert_languages(start, "de_DE", "en_XX", src_lang="de_DE", tgt_lang="en_XX")
    assert "src_lang must be a language code" in run_cli("summarize", start, "--text", "a", "--src-lang", "xx").stderr

    example = train_one_step(start, output, monkeypatch, src_lang="de_DE", tgt_lang="fr_XX", max_target_tokens=5)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    expected = tokenizer(TEXT).input_ids, tokenizer(text_target=PAIRS[0][1], max_length=5, truncation=True).input_ids
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == ("de_DE", "fr_XX")
    assert (example.source_ids.tolist(), example.labels.tolist()) == expected
    assert_languages(output, "de_DE", "fr_XX")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mbart", "pegasus", "led", "t5", "mt5"])
def test_transformers_reproduces_a_model_that_was_trained_from_scratch(architecture, tmp_path, monkeypatch):
    sizes = {"vocab_size": MIN_VOCAB_SIZE, "hidden_size": 16, "layers": 1, "max_source_tokens": 64}
    example = train_one_step(architecture, tmp_path, monkeypatch, prefix="sum: ", **sizes)[0]
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    tokenizer, inputs = transformers.AutoTokenizer.from_pretrained(tmp_path), {}
    assert example.source_ids.tolist() == tokenizer(f"sum: {TEXT}").input_ids
    if architecture == "led":
        inputs["global_attention_mask"] = (torch.arange(len(example.source_ids)) == 0).long()[None]
        assert torch.equal(example.extras["global_attention_mask"].long()[None], inputs["global_attention_mask"])
    (summary,) = Summarizer.from_pretrained(tmp_path, device="cpu").summarize(TEXT)
    expected = hf_model.generate(example.source_ids[None], **inputs, return_dict_in_generate=True, output_scores=True)
    assert summary.ids == tuple(expected.sequences[0].tolist())
    assert summary.score == pytest.approx(expected.sequences_scores.item(), abs=1e-5)


def test_pegasus_matches_transformers(tmp_path):
    tokenizer = make_hf_tokenizer("PegasusTokenizer")
    hf_model = save_checkpoint(tmp_path, "pegasus", tokenizer)
    (summary,) = Summarizer.from_pretrained(tmp_path, device="cpu").summarize(TEXT, **SEARCH)
    assert summary.ids == generate_ids(hf_model, tokenizer, TEXT, **SEARCH)


@pytest.mark.parametrize(("architecture", "name"), [("seq2seq", "prefix"), ("t5", "src_lang"), ("mbart", "src_lang")])
def test_an_option_of_another_family_is_rejected(architecture, name, tmp_path):
    with pytest.raises(ConfigError, match=name):
        train(architecture, PAIRS, tmp_path, device="cpu", **{name: "fr_XX"})


def test_a_sentencepiece_model_is_converted_by_transformers(tmp_path, monkeypatch):
    sentencepiece = pytest.importorskip("sentencepiece")
    options = {"vocab_size": 20, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 3), model_prefix=str(tmp_path / "spiece"), minloglevel=2, **options
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    (source,) = SubwordTokenizer.from_pretrained(tmp_path).encode([TEXT])
    assert source.ids == sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")).encode(TEXT, add_eos=True)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ModuleNotFoundError, match="pip install transformers sentencepiece"):
        SubwordTokenizer.from_pretrained(tmp_path)


@pytest.mark.download
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-base"])
def test_pretrained_t5_summarizes_as_transformers_does(name):
    text = "The river rose overnight in Zürich.\n\nThe town  closed both of its bridges until Friday, officials said."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    options = hf_model.config.task_specific_params["summarization"] | {"max_length": 36}
    expected = generate_ids(hf_model, tokenizer, options.pop("prefix") + text, **options)
    summarizer = Summarizer.from_pretrained(name, device="cpu")
    (summary,) = summarizer.summarize(text, max_new_tokens=35)
    assert (summary.ids, summary.text) == (expected, tokenizer.decode(expected, skip_special_tokens=True))
    for source in summarizer.tokenizer.encode([text, f" {text} \n", "北京 \t x\u00a0y"]):
        assert source.ids == tokenizer(f"summarize: {source.text}").input_ids
