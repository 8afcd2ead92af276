import pytest

from summ_ops.recipes.tokenization.word_splitting import split_words
from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer

TARGETS = [
    "#Guest1# greets #Guest2#.",
    "#Guest2# thanks #Guest1# and #Guest3# again.",
    "A well-known fix - or not - takes 3-5 days at -4 degrees.",
    "AT&T buys Smith & Sons for C++ and A + B.",
    "The boys' coach said 'go' at 10:30: 5 left.",
    "We bound $x$ by $y + 1$ for $5 and *much* less.",
]


def learn_tokenizer(directory):
    targets = list(split_words(TARGETS))
    CopyTokenizer.learn([[]] * len(targets), targets, vocab_size=200, min_documents=1).save_pretrained(directory)
    return CopyTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("text", [*TARGETS, "#Guest3# buys #Guest1# days."])
def test_symbols_are_spaced_as_in_the_targets(tmp_path, text):
    tokenizer = learn_tokenizer(tmp_path)
    encoding, source = tokenizer.encode([text, "unrelated"])
    assert tokenizer.decode(encoding.ids, source).lower() == text.lower()
