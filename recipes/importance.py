"""Training labels for the Top-Down Transformer's importance tagger."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from summ_ops.recipes.tokenization.word_splitting import normalize_word, split_words
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

with require_train_extra("simplemma", "adaptive pooling"):
    import simplemma

# English function words, as lemmas, and the stems of contractions.
_STOP_WORDS = frozenset(
    """
    a an the this that these those each every either neither some any no all both few many much more most other another
    such own same i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she
    her hers herself it its itself they them their theirs themselves who whom whose which what when where why how there
    here be have do can could may might must shall should will would not nor and or but so yet if then than because
    while although though unless until whether as of in on at by for with without about against between among into
    onto through during before after above below to from up down out off over under upon within again once also just
    only too very don doesn didn isn aren wasn weren hasn haven hadn couldn shouldn wouldn
    """.split()  # noqa: SIM905
)


def importance_labels(source: str, target: str, offsets: Sequence[tuple[int, int]]) -> Tensor:
    """Labels the source tokens that overlap a word whose English lemma occurs in the target and is not a stop word.

    Args:
        source: The document.
        target: Its reference summary.
        offsets: The character range in `source` of each of its S tokens.

    Returns:
        A boolean tensor [S].
    """
    document, summary = split_words([source, target])
    target_lemmas = set(map(_get_content_lemma, summary.words)) - {None}
    is_marked = np.zeros(len(source) + 1, dtype=np.int64)
    for word, (start, end) in zip(document.words, document.offsets, strict=True):
        if _get_content_lemma(word) in target_lemmas:
            is_marked[start + 1 : end + 1] = 1
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    marked_counts = is_marked.cumsum()
    return torch.from_numpy(marked_counts[ends] > marked_counts[starts])


@functools.lru_cache(maxsize=1 << 18)
def _get_content_lemma(word: str) -> str | None:
    if not word[0].isalnum() or word in _STOP_WORDS:
        return None
    lemma = normalize_word(simplemma.lemmatize(word, lang="en"))
    return None if lemma in _STOP_WORDS else lemma
