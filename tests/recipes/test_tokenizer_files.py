"""A checkpoint's tokenizer gives the ids of transformers on the same directory, before and after training."""

import json
import shutil

import pytest
from tokenizers import AddedToken

from summ_ops.recipes.checkpoint import load_checkpoint, save_checkpoint
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.subwords import SubwordTokenizer
from summ_ops.recipes.training import train
from tests.support.corruption import update_json
from tests.support.family_factories import make_hf_tokenizer
from tests.support.transformer_factories import make_tiny_bart

transformers = pytest.importorskip("transformers")

TEXTS = ["One.<sep>Two.", "the cat <sep> sat on covid19, <x>.", "Café 北京 the cats"]
BERT_VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *"北京欢迎你。.",
    "the",
    "cat",
    "##s",
    "cafe",
    "Café",
    "2008",
]


def write_json(path, content):
    path.write_text(json.dumps(content))


def load_hf_tokenizer(directory):
    return transformers.AutoTokenizer.from_pretrained(directory)


def assert_ids_match(directory, expected_directory=None):
    expected = load_hf_tokenizer(expected_directory or directory)(TEXTS).input_ids
    assert [source.ids for source in SubwordTokenizer.from_pretrained(directory).encode(TEXTS)] == expected
    assert load_hf_tokenizer(directory)(TEXTS).input_ids == expected


@pytest.fixture
def directory(tmp_path):
    make_tiny_bart(vocab_size=290).save_pretrained(tmp_path / "model")
    SubwordTokenizer.learn(["the cat sat on the mat. One. Two."] * 2, 279).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def use_bpe_files(directory):
    SubwordTokenizer.from_pretrained(directory).backend_tokenizer.model.save(str(directory))
    (directory / "tokenizer.json").unlink()


def use_bert_vocabulary(directory, **options):
    make_tiny_bart(bos_token_id=2, eos_token_id=3, pad_token_id=0).save_pretrained(directory)
    update_json(directory / "config.json", tokenizer_class="BertTokenizer")
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.txt").write_text("\n".join(BERT_VOCABULARY) + "\n", encoding="utf-8")
    write_json(directory / "tokenizer_config.json", options)


@pytest.mark.parametrize(
    "special_tokens",
    [
        {"additional_special_tokens": ["<sep>"]},
        {"additional_special_tokens": [AddedToken("<sep>", lstrip=True, rstrip=True, special=True)]},
        {"sep_token": "<sep>"},
    ],
    ids=["additional", "stripping", "named"],
)
def test_added_token_is_one_token_and_a_control_token_stays_text(directory, special_tokens):
    hf_tokenizer = load_hf_tokenizer(directory)
    hf_tokenizer.add_special_tokens(special_tokens), hf_tokenizer.add_tokens(["covid19"])
    hf_tokenizer.save_pretrained(directory)
    assert_ids_match(directory)
    _, tokenizer = load_checkpoint(directory)
    source, literal = tokenizer.encode([TEXTS[0], "a </s> b <pad>"])
    (target,) = tokenizer.encode_targets(TEXTS[:1])
    assert target.ids == [*source.ids[:-1], 2]
    assert (tokenizer.decode(source.ids), tokenizer.decode(literal.ids)) == ("One.Two.", literal.text)


@pytest.mark.parametrize("class_name", ["T5Tokenizer", "PegasusTokenizer", "MBartTokenizer"])
def test_added_token_in_other_families(class_name, tmp_path):
    hf_tokenizer, text = make_hf_tokenizer(class_name), "the cat.<sep>the sum <sep> cat"
    hf_tokenizer.add_tokens(["<sep>"], special_tokens=True)
    hf_tokenizer.save_pretrained(tmp_path)
    (source,) = SubwordTokenizer.from_pretrained(tmp_path).encode([text])
    assert source.ids == load_hf_tokenizer(tmp_path)(text).input_ids


SIDE_FILES = {
    "added-tokens": {
        "added_tokens.json": {"covid19": 280, "<sep>": 279},
        "special_tokens_map.json": {"additional_special_tokens": ["<sep>", "<x>"]},
    },
    "decoder": {"tokenizer_config.json": {"added_tokens_decoder": {"279": {"content": "<sep>", "lstrip": True}}}},
    "prefix-space": {"tokenizer_config.json": {"add_prefix_space": True}},
}


@pytest.mark.parametrize("has_json", [True, False])
@pytest.mark.parametrize("name", SIDE_FILES)
def test_side_files_apply_and_are_saved_again(directory, name, has_json, tmp_path):
    if not has_json:
        use_bpe_files(directory)
    for file_name, content in SIDE_FILES[name].items():
        write_json(directory / file_name, content)
    assert_ids_match(directory)
    save_checkpoint(tmp_path / "copy", *load_checkpoint(directory))
    assert_ids_match(tmp_path / "copy", directory)
    (source,) = load_checkpoint(tmp_path / "copy")[1].encode(["the cat"])
    assert source.offsets[1][0] == 0


@pytest.mark.parametrize("options", [{}, {"do_lower_case": False}, {"tokenize_chinese_chars": False}])
def test_bert_vocabulary(directory, options):
    use_bert_vocabulary(directory, **options)
    assert_ids_match(directory)


@pytest.mark.slow
def test_train_carries_the_side_files(directory, tmp_path):
    use_bert_vocabulary(directory, do_lower_case=False)
    write_json(directory / "added_tokens.json", {"<sep>": len(BERT_VOCABULARY)})
    train(directory, [("the cats 北京", "北京")] * 2, tmp_path / "run", limits=Limits(max_steps=1), device="cpu")
    for name in "vocab.txt", "added_tokens.json":
        assert (tmp_path / "run" / name).read_bytes() == (directory / name).read_bytes()
    assert_ids_match(tmp_path / "run", directory)
    assert load_checkpoint(tmp_path / "run")[1].unknown_id == 1


def test_corrupt_side_file_is_rejected(directory):
    write_json(directory / "tokenizer_config.json", {"added_tokens_decoder": [1]})
    with pytest.raises(ValueError, match="tokenizer is corrupt"):
        load_checkpoint(directory)


def test_chinese_has_no_spaces(directory):
    use_bert_vocabulary(directory)
    tokenizer, texts = SubwordTokenizer.from_pretrained(directory), ["北京2008欢迎你。北京", "the cats 北京"]
    assert [tokenizer.decode(source.ids) for source in tokenizer.encode(texts)] == texts


def test_cut_character_is_dropped(directory):
    tokenizer = SubwordTokenizer.from_pretrained(directory)
    ids = next(tokenizer.encode(["京 北"])).ids[1:-1]
    assert [tokenizer.decode(ids[:end]) for end in range(3, 8)] == ["京"] * 4 + ["京 北"]


def test_tokenizer_of_another_run_is_rejected(directory, tmp_path):
    save_checkpoint(directory, *load_checkpoint(directory))
    other = SubwordTokenizer.learn(["a dog ran by each old red barn and hid"] * 2, 279)
    assert len(other) == len(load_checkpoint(directory)[1])
    other.save_pretrained(directory)
    with pytest.raises(ValueError, match="not the one that its model was trained with"):
        load_checkpoint(directory)
    # transformers copies the digest when it saves a model, whose tokenizer it may have changed.
    transformers.AutoModelForSeq2SeqLM.from_pretrained(directory).save_pretrained(tmp_path / "resaved")
    shutil.copy(directory / "tokenizer.json", tmp_path / "resaved")
    assert str(load_checkpoint(tmp_path / "resaved")[1]) == str(other)


@pytest.mark.slow
def test_train_drops_unsupported_search_options(directory, tmp_path, run_cli_checked, write_jsonl):
    update_json(directory / "generation_config.json", num_beam_groups=2, num_beams=6, num_return_sequences=5)
    update_json(directory / "generation_config.json", repetition_penalty=1.5)
    update_json(directory / "config.json", task_specific_params={"summarization": {"penalty_alpha": 0.5}})
    rows = write_jsonl([("the cat sat", "cat")] * 2)
    result = run_cli_checked("train", directory, rows, "--out", tmp_path / "run", "--max-steps", 1, "--dropout", 0.2)
    assert result.stderr.count("not carried over: num_beam_groups, penalty_alpha") == 1
    assert "not carried over: num_return_sequences" in result.stderr  # the run searches with 4 beams
    assert load_checkpoint(tmp_path / "run")[0].generation_config.repetition_penalty == 1.5
