"""The `.story` files of CNN/DailyMail: an article, and then each sentence of its reference after `@highlight`."""

import re

_HIGHLIGHT_MARKER = re.compile(r"^[ \t]*+@highlight\b", re.MULTILINE)


def split_story(text: str) -> tuple[str, str]:
    """Returns the article, and its highlights with one on each line."""
    article, *highlights = _HIGHLIGHT_MARKER.split(text)
    return article.strip(), "\n".join(" ".join(words) for words in map(str.split, highlights) if words)
