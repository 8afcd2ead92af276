"""A model that this library does not implement runs through transformers, which is the oracle for one row at a time."""

import importlib.util
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from summ_ops.models import Bart
from summ_ops.recipes import Summarizer
from tests.support.family_factories import make_hf_model as make_family_model
from tests.support.hf_factories import make_hf_model, make_patched_model, make_tokenizer
from tests.support.mock_hub import REPOSITORY, serve_mock_hub
from tests.support.transformer_factories import BART_FIELDS, BOS, EOS, PAD, VOCAB_SIZE, randomize_weights

TEXTS = ["w5 w9 w7 w12 w6 w8 w20", "w11 w4", "w13 w14 w15 w10"]
CHAT_TEMPLATE = "<s> w21 {{ messages[0]['content'] }} </s>{% if add_generation_prompt %} <s> w22{% endif %}"
SEARCHES = [
    {},
    {"num_beams": 3, "length_penalty": 2.0, "min_new_tokens": 3},
    {"repetition_penalty": 1.8, "bad_words_ids": [[7]], "sequence_bias": {(EOS,): 1.5}},
    {"num_beams": 2, "no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2},
]


def save_checkpoint(directory, model, tokenizer=None):
    model.save_pretrained(directory)
    (tokenizer or make_tokenizer()).save_pretrained(directory)
    return directory


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def make_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE, max_position_embeddings=64, bos_token_id=BOS, eos_token_id=EOS, **sizes
    )
    return randomize_weights(transformers.LlamaForCausalLM(config))


def make_marian():
    fields = BART_FIELDS | {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": PAD}
    return randomize_weights(transformers.MarianMTModel(transformers.MarianConfig(**fields, forced_eos_token_id=EOS)))


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return save_checkpoint(tmp_path_factory.mktemp("chat"), make_llama(), tokenizer)


@pytest.fixture(scope="module")
def chat_summarizer(chat_directory):
    return Summarizer.from_pretrained(chat_directory, device="cpu")


def generate_text(model, tokenizer, text, instruction=None, **options):
    if instruction:
        messages = [{"role": "user", "content": f"{instruction}\n\n{text}"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(text, return_tensors="pt")
    (ids,) = model.generate(**inputs, **options)
    return tokenizer.decode(ids[inputs.input_ids.shape[1] if instruction else 0 :], skip_special_tokens=True).strip()


def assert_matches_transformers(directory, texts=TEXTS, **options):
    summaries = Summarizer.from_pretrained(directory, device="cpu").summarize(texts, max_new_tokens=6, **options)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    expected = [generate_text(model, tokenizer, text, max_new_tokens=6, **options) for text in texts]
    assert [summary.text for summary in summaries] == expected
    assert any(expected)


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_batched_chat_equals_transformers(chat_summarizer, options):
    summaries = chat_summarizer.summarize(TEXTS, prefix="w23", max_new_tokens=8, **options)
    model, tokenizer = chat_summarizer.model, chat_summarizer.tokenizer.hf_tokenizer
    expected = [generate_text(model, tokenizer, text, "w23", max_new_tokens=8, **options) for text in TEXTS]
    assert [summary.text for summary in summaries] == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("options", SEARCHES, ids=str)
def test_batched_seq2seq_equals_transformers(tmp_path, options):
    assert_matches_transformers(save_checkpoint(tmp_path, make_marian()), **options)


@pytest.mark.parametrize("beam_count", [1, 2])
def test_score_is_the_mean_log_probability(chat_summarizer, beam_count):
    summaries = chat_summarizer.summarize(TEXTS, max_new_tokens=4, num_beams=beam_count)
    for source, summary in zip(chat_summarizer.tokenizer.encode(TEXTS), summaries, strict=True):
        ids, labels = [*source.ids, *summary.ids[1:]], [-100] * len(source.ids) + list(summary.ids[1:])
        loss = chat_summarizer.model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        assert summary.score == pytest.approx(-loss.item(), rel=1e-4)
        assert summary.finish_reason == ("stop" if ids[-1] == EOS else "length")


def test_each_chunk_is_a_whole_prompt_within_the_context(chat_summarizer, monkeypatch):
    text, calls = "\n\n".join(f"w{4 + index} " * 19 + "w4" for index in range(6)), []

    def record_call(generate=chat_summarizer.model.generate, **options):
        calls.append(options)
        return generate(**options)

    monkeypatch.setattr(chat_summarizer.model, "generate", record_call)
    (summary,) = chat_summarizer.summarize(text, prefix="w23", num_beams=2, num_return_sequences=2)
    assert all(call["max_length"] <= 64 for call in calls)
    assert summary.tokens_read == 120 + 6
    assert len(summary.alternatives) == 1
    chunks = [text[chunk.start : chunk.end] for chunk in summary.chunks]
    assert " ".join(chunks).split() == text.split()
    expected = [source.ids for source in chat_summarizer.tokenizer.replace_prefix("w23").encode(chunks)]
    assert calls[0]["input_ids"].tolist() == expected


def test_control_token_in_a_source_is_text(chat_summarizer):
    (source,) = chat_summarizer.tokenizer.encode(["w5</s>w6<s>w7"])
    assert (source.ids.count(EOS), source.ids.count(BOS)) == (1, 2)  # those of the template


def test_model_without_a_chat_template_gets_a_plain_prompt(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    )
    (source,) = Summarizer(model, tokenizer).tokenizer.encode(["Rain."])
    assert (
        tokenizer.decode(source.ids, skip_special_tokens=True) == "Summarize the following text.\n\nRain.\n\nSummary:"
    )


def test_tokenizer_without_offsets_is_chunked_at_sentences(tmp_path):
    model = make_family_model("t5", vocab_size=384)
    directory = save_checkpoint(tmp_path, model, transformers.ByT5Tokenizer())
    text = "Rain is due today. Zork won the race. It was cold then."
    (summary,) = Summarizer.from_pretrained(directory).summarize(text, max_source_tokens=24, max_new_tokens=2)
    chunks = [text[chunk.start : chunk.end] for chunk in summary.chunks]
    assert chunks == ["Rain is due today.", "Zork won the race.", "It was cold then."]
    assert summary.tokens_read == len(text) + 1


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_patched_export_runs(tmp_path, family):
    assert_matches_transformers(save_checkpoint(tmp_path, make_patched_model(family, torch.float32)), num_beams=2)


@pytest.mark.slow
def test_patched_adapter_runs(tmp_path):
    import peft

    from summ_ops.integrations import add_copy_head, from_pretrained

    base = from_pretrained(save_checkpoint(tmp_path / "base", make_hf_model("bart", torch.float32)))
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    model = peft.get_peft_model(add_copy_head(base), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    summaries = Summarizer.from_pretrained(tmp_path / "adapter", device="cpu").summarize(TEXTS, max_new_tokens=6)
    expected = [generate_text(model, make_tokenizer(), text, max_new_tokens=6) for text in TEXTS]
    assert [summary.text for summary in summaries] == expected


@pytest.mark.parametrize("fields", [{"tie_word_embeddings": False}, {"activation_function": "mish"}], ids=str)
def test_unimplemented_variant_falls_back(tmp_path, fields):
    assert_matches_transformers(save_checkpoint(tmp_path, make_hf_model("bart", torch.float32, **fields)))


def test_unimplemented_saved_option_falls_back_and_applies(tmp_path):
    directory = save_checkpoint(tmp_path, make_hf_model("bart", torch.float32))
    update_json(directory / "generation_config.json", encoder_repetition_penalty=5.0)
    assert_matches_transformers(directory)


@pytest.mark.parametrize("make_model", [lambda: make_hf_model("bart"), make_marian], ids=["own family", "other"])
def test_missing_weight_is_an_error(tmp_path, make_model):
    path = save_checkpoint(tmp_path, make_model()) / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if "0.fc1.bias" not in name}, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"fc1\.bias") as error:
        Summarizer.from_pretrained(tmp_path)
    assert ("transformers cannot load" in str(error.value)) == (make_model is make_marian)


def test_missing_tokenizer_is_an_error(tmp_path):
    make_patched_model("bart").save_pretrained(tmp_path)
    with pytest.raises((FileNotFoundError, ValueError), match="tokenizer"):
        Summarizer.from_pretrained(tmp_path)


def test_remote_code_is_never_run(tmp_path):
    directory, marker = save_checkpoint(tmp_path / "model", make_llama()), tmp_path / "marker"
    (directory / "custom_generate").mkdir()
    for name in "custom.py", "custom_generate/generate.py":
        (directory / name).write_text(f"open({str(marker)!r}, 'w').close()")
    update_json(directory / "config.json", auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"})
    Summarizer.from_pretrained(directory).summarize(TEXTS, max_new_tokens=1)
    update_json(directory / "config.json", model_type="custom")
    with pytest.raises(ValueError, match="needs code from its repository, which is never run"):
        Summarizer.from_pretrained(directory)
    assert not marker.exists()


@pytest.mark.slow
def test_hub_model_is_downloaded_only_if_it_generates_text(chat_directory, chat_summarizer, tmp_path, monkeypatch):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(chat_directory)["config.json"] = b'{"model_type": "bert", "architectures": ["BertForMaskedLM"]}'
        with pytest.raises(ValueError, match="'bert' model, which does not generate text"):
            Summarizer.from_pretrained(REPOSITORY)
        assert hub.downloads == ["config.json"]
        hub.publish(chat_directory, "v2")
        summarizer = Summarizer.from_pretrained(REPOSITORY, revision="v2", device="cpu")
    assert summarizer.summarize(TEXTS) == chat_summarizer.summarize(TEXTS)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"tgt_lang": "fr"}, {"radius": 3}], ids=str)
def test_inapplicable_option_is_rejected(chat_directory, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Summarizer.from_pretrained(chat_directory, **options)


def test_error_without_transformers_names_the_extra(chat_directory, run_cli, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    assert "needs the transformers extra" in run_cli("summarize", chat_directory, "--text", "w5").stderr


@pytest.mark.slow
def test_commands_say_so_in_one_line(chat_directory, chat_summarizer, run_cli_checked, write_jsonl):
    expected = [summary.text for summary in chat_summarizer.summarize(TEXTS)]
    rows = write_jsonl([(text, "w5 w6") for text in TEXTS])
    result = run_cli_checked("summarize", chat_directory, rows)
    assert [json.loads(line)["summary"] for line in result.stdout.splitlines()] == expected
    assert result.stderr.splitlines() == [
        "Running through transformers, because summ_ops.models does not implement the model type 'llama'."
    ]
    scores = json.loads(run_cli_checked("evaluate", rows, "--model", chat_directory, "--json").stdout)
    assert (scores["rows"], scores["settings"]["search"]["num_beams"]) == (3, 1)


@pytest.mark.download
def test_real_chat_model_equals_transformers():
    summarizer = Summarizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    texts = ["The council voted on Monday to close the old bridge. Repairs will take two years.", "Rain is due."]
    model, tokenizer = summarizer.model, summarizer.tokenizer.hf_tokenizer
    expected = [generate_text(model, tokenizer, x, "Summarize the following text.", max_new_tokens=16) for x in texts]
    assert [summary.text for summary in summarizer.summarize(texts, max_new_tokens=16)] == expected


@pytest.mark.download
def test_short_source_is_not_padded_with_invented_text():
    summarizer = Summarizer.from_pretrained("facebook/bart-large-cnn", device="cpu")
    assert isinstance(summarizer.model, Bart)
    (summary,) = summarizer.summarize("Thanks, see you Monday.")
    assert len(summary.ids) < 56
