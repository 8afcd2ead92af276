import pytest
from tokenizers import Tokenizer, processors

from summ_ops.recipes.importance import importance_labels
from summ_ops.recipes.subwords import SubwordTokenizer

TEXTS = ["𠮷野家推出iPhone 15 Pro，售价¥7,999。", "a </s> b <s> <pad> <mask>", "tab\there\u00a0\u3000\u2028end"]


@pytest.fixture(scope="module")
def tokenizer():
    return SubwordTokenizer.learn(["the mice were running to the barn"] * 3, 280)


def test_texts_round_trip_without_special_tokens(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    loaded = SubwordTokenizer.from_pretrained(tmp_path)
    for text, source in zip(TEXTS, loaded.encode(TEXTS), strict=True):
        assert (source.ids[0], source.ids[-1], min(source.ids[1:-1]) > 4) == (0, 2, True)
        assert tokenizer.decode(source.ids) == text


def test_saved_truncation_and_padding_are_ignored(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    saved = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=99)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert list(SubwordTokenizer.from_pretrained(tmp_path).encode(TEXTS)) == list(tokenizer.encode(TEXTS))


def test_loading_legacy_and_corrupt_files(tokenizer, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        SubwordTokenizer.from_pretrained(tmp_path)
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    assert list(SubwordTokenizer.from_pretrained(tmp_path).encode(TEXTS)) == list(tokenizer.encode(TEXTS))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="tokenizer is corrupt"):
        SubwordTokenizer.from_pretrained(tmp_path)


def test_importance_labels_mark_subwords_of_shared_content_lemmas(tokenizer):
    text = "The mice were running to Zork's barn, and hid."
    (source,) = tokenizer.encode([text])
    labels = importance_labels(text, "The mouse ran, and is with ZORK's cat.", source.offsets)
    marked = [text[start:end] for (start, end), label in zip(source.offsets, labels, strict=True) if label]
    assert "".join(marked) == "micerunningZork"
    assert len(marked) > 3


@pytest.mark.parametrize(
    ("template", "prefix_ids", "suffix_ids"),
    [("<s> $A </s>", (0,), (2,)), ("$A </s>", (), (2,)), ("$A </s> <unk>", (), (2, 3)), ("<s> $A", None, None)],
)
def test_special_token_templates(tokenizer, template, prefix_ids, suffix_ids):
    backend = Tokenizer.from_str(str(tokenizer))
    special_tokens = [("<s>", 0), ("</s>", 2), ("<unk>", 3)]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special_tokens)
    if suffix_ids is None:
        with pytest.raises(ValueError, match="EOS"):
            SubwordTokenizer(backend)
        return
    tokenizer = SubwordTokenizer(backend)
    assert (tokenizer.prefix_ids, tokenizer.suffix_ids, tokenizer.eos_id) == (prefix_ids, suffix_ids, 2)
    (source,) = tokenizer.encode(["Mice ran. Cats hid. Dogs sat."])
    chunks, text_tokens = tokenizer.split_into_chunks(source, 14), slice(len(prefix_ids), -len(suffix_ids))
    assert list(map(tokenizer.decode, (chunk.ids for chunk in chunks))) == ["Mice ran.", "Cats hid.", "Dogs sat."]
    assert all(chunk.ids == [*prefix_ids, *chunk.ids[text_tokens], *suffix_ids] for chunk in chunks)
