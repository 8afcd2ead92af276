"""Parses the manual's Markdown pages into code blocks, passages, links and anchors."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.process import ROOT

_PARSER = MarkdownIt("commonmark").enable("table")


class Block(NamedTuple):
    language: str
    code: str
    line: int


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    def read_text(self):
        return self.path.read_text(encoding="utf-8")

    def list_blocks(self):
        """A block that is indented, or whose fence has no label, has the language ""."""
        tokens = (token for token in _PARSER.parse(self.read_text()) if token.type in ("fence", "code_block"))
        return [Block(token.info.strip(), token.content, token.map[0] + 1) for token in tokens]

    def list_passages(self):
        """The text of each paragraph, heading, table cell and block."""
        return [token.content for token in _PARSER.parse(self.read_text()) if token.content]

    def list_code_spans(self):
        """The code between single backticks."""
        return [token.content for token in self._parse_tokens() if token.type == "code_inline"]

    def list_links(self):
        """The targets of links and images, in Markdown or HTML."""
        html = "".join(token.content for token in self._parse_tokens() if token.type.startswith("html"))
        targets = [
            token.attrs[name] for token in self._parse_tokens() for name in ("href", "src") if name in token.attrs
        ]
        return targets + re.findall(r'\b(?:href|src|srcset)="([^"]*)"', html)

    @functools.cache  # noqa: B019 (the pages live as long as the process)
    def list_anchors(self):
        """Returns the anchors that GitHub generates for the headings."""
        tokens, names = _PARSER.parse(self.read_text()), []
        for heading in (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"):
            title = "".join(child.content for child in heading.children)
            names.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}

    def _parse_tokens(self):
        return [token for outer in _PARSER.parse(self.read_text()) for token in (outer, *(outer.children or ()))]


_PATTERNS = "*.md", *(f"{directory}/**/*.md" for directory in ("docs", "examples", "benchmarks", "tests"))
PAGES = [Page(path) for pattern in _PATTERNS for path in sorted(ROOT.glob(pattern))]
