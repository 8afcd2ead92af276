"""Prepares references and predictions for scoring."""

import re
from collections.abc import Sequence

from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR

References = Sequence[str | Sequence[str]]  # one reference for each row, or several

# Released outputs and data sets mark sentences with these: CNN/DailyMail's, arXiv's, PreSumm's, Pegasus's and UniLM's.
_SENTENCE_TAG = re.compile(r"</?[tsS]>|<[qn]>|\[X_SEP\]")


def replace_sentence_tags(text: str) -> str:
    """Turns each sentence tag into a sentence boundary."""
    return _SENTENCE_TAG.sub(SENTENCE_SEPARATOR, text)


def group_references(references: References, *, remove_tags: bool = False) -> list[list[str]]:
    """Returns the list of each row's references."""
    groups = [[group] if isinstance(group, str) else list(group) for group in references]
    return [list(map(replace_sentence_tags, group)) for group in groups] if remove_tags else groups
