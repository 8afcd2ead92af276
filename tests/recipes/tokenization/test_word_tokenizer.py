import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from summ_ops.recipes.tokenization.word_splitting import split_words
from summ_ops.recipes.tokenization.word_tokenizer import END_ID, PAD_ID, SPECIAL_TOKENS, START_ID, UNK_ID, CopyTokenizer

TITLES = [
    "A Study of Deep Networks for End-to-End Parsing",
    "FooNet: A Network for Learning with the GPU",
    "BarNet: The Network of Graphs (and a Parser)",
    "Learning graphs with deep networks",
]
SENTENCES = ["The mayor of Paris spoke. She said the vote was fair.", "A storm hit Paris, and the apple crop failed."]


def learn_tokenizer(targets):
    targets = list(split_words(targets))
    return CopyTokenizer.learn([[]] * len(targets), targets, vocab_size=100, min_documents=1)


def encode_and_decode(tokenizer, source, summary):
    (source,), (summary,) = tokenizer.encode([source]), split_words([summary])
    return tokenizer.decode(tokenizer.encode_target_words(summary.words, source.extra_words), source)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("𠮷野家推出iPhone 15 Pro，售价¥7,999。", "𠮷 野 家 推 出 iPhone 15 Pro ， 售 价 ¥ 7,999 。"),
        ("Zork's end-to-end (v2)", "Zork 's end - to - end ( v2 )"),
        ("cafe\u0301 हिन्दी 한국어 می\u200cروم", "cafe\u0301 हिन्दी 한국어 می\u200cروم"),
        ("👨\u200d👩\u200d👧👍🏽🇫🇷🇩🇪", "👨\u200d👩\u200d👧 👍🏽 🇫🇷 🇩🇪"),
        ("น้ำที่コーヒー", "น้ำ ที่ コ ー ヒ ー"),
        ("İİ\xa0x\u3000y\r\n", "İİ x y"),
    ],
)
def test_offsets_index_the_raw_text(text, expected):
    (source,) = split_words([text])
    assert [text[start:end] for start, end in source.offsets] == expected.split(" ")


@pytest.mark.parametrize("targets", [[], SENTENCES, ["北京 今天 下雨", "发布iPhone手机，好。"]])
def test_copied_source_decodes_exactly(targets):
    text = "𠮷野家推出iPhone 15 Pro，售价¥7,999。"
    assert encode_and_decode(learn_tokenizer(targets), text, text) == text


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\n")) | st.text("aA .'s1,中\u0301\u200d\t"))
def test_any_copied_line_round_trips(text):
    assert encode_and_decode(CopyTokenizer([]), text, text).strip() == text.strip()


def test_extended_ids_belong_to_one_source():
    tokenizer = CopyTokenizer(["wins", "beats"])
    size = len(tokenizer)
    first, second = tokenizer.encode(["Zork wins", "Quux beats Blarg and Quux"])
    assert (first.ids, second.ids) == ([size, 4], [size, 5, size + 1, size + 2, size])
    assert [tokenizer.decode([START_ID, size, END_ID, PAD_ID], source) for source in (first, second)] == [
        "Zork",
        "Quux",
    ]
    with pytest.raises(ValueError, match="extended ids"):
        tokenizer.decode([size + 1], first)
    assert tokenizer.encode_target_words(["zork", "beats", "blarg"], first.extra_words) == [size, 5, UNK_ID]
    assert tokenizer.encode(["Zork wins"], copies=False)[0].ids == [UNK_ID, 4]


def test_literal_special_tokens_are_ordinary_text():
    text = " ".join(SPECIAL_TOKENS)
    tokenizer = learn_tokenizer([text])
    assert min(tokenizer.encode([text])[0].ids) >= len(SPECIAL_TOKENS)
    assert encode_and_decode(tokenizer, text, text) == text


def test_vocabulary_uses_document_frequency():
    sources = [source.words for source in split_words(["Zork Zork Zork wins big", "Quux wins big", "Blarg wins"])]
    targets = list(split_words(["Zork", "Quux", "Blarg"]))
    assert CopyTokenizer.learn(sources, targets, vocab_size=99, min_documents=2).words[4:] == ["wins", "big"]
    assert CopyTokenizer.learn(sources, targets, vocab_size=5, min_documents=2).words[4:] == ["wins"]


@pytest.mark.parametrize(
    ("targets", "source", "expected"),
    [
        (TITLES, "We build MoBiNet - a binary network. The aim: parsing.", "MoBiNet: A Binary Network for the GPU"),
        (TITLES, "Our end-to-end model of Zork's mRNA.", "End-to-End Learning of Zork's mRNA (and Graphs)"),
        (TITLES, "We study α-stable laws", "α-Stable Laws"),
        (TITLES, "We do end to\nend parsing", "End to End Parsing"),
        (
            SENTENCES,
            "Today the vote at Apple failed, eBay said.",
            "The Apple vote failed. She spoke of Paris, eBay said.",
        ),
        (SENTENCES, "The end came.", "She said the end came."),
        (SENTENCES, 'It is "no" or yes now', 'She said "yes" now'),
        (["北京今天下雨", "发布iPhone手机"], "新款Pixel上市", "北京今天发布Pixel"),
    ],
)
def test_decoding_restores_casing_and_spacing(targets, source, expected):
    assert encode_and_decode(learn_tokenizer(targets), source, expected.lower()) == expected


def test_save_and_load(tmp_path):
    whitespace_words = ["a\xa0b", "a\u3000b", "a\u2028b", "a\tb", "\n", '"']
    learned = learn_tokenizer([*TITLES, "οδός café"])
    tokenizer = CopyTokenizer([*whitespace_words, *learned.words], learned.detokenizer)
    tokenizer.save_pretrained(tmp_path)
    loaded = CopyTokenizer.from_pretrained(tmp_path)
    assert (loaded.ids, loaded.detokenizer) == (tokenizer.ids, tokenizer.detokenizer)

    text = "DEEP Networks <pad> of Zork, ΟΔΌΣ cafe\u0301"
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert ids == loaded.encode([text], copies=False)[0].ids
    assert UNK_ID not in ids[:2] + ids[-2:]

    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="corrupt"):
        CopyTokenizer.from_pretrained(tmp_path)
