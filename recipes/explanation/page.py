"""Renders explanations as one self-contained HTML page."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from torch import Tensor

from summ_ops.models import Model, MSPointer
from summ_ops.recipes.explanation.explainer import Explanation, Step
from summ_ops.recipes.utils.console import escape_control_characters, format_count

_MAX_HIGHLIGHTS = 50  # per word, so that the page size is not the product of the source and summary lengths
_DIGITS = 4


def render_page(
    name: str, model: Model, rows: Sequence[tuple[str, Sequence[Explanation]]], omitted_count: int = 0
) -> str:
    """Each of `rows` is a heading, and the explanation of each part of a summary."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"escape_controls": escape_control_characters, "format_count": format_count}
    return environment.get_template("page.html").render(
        name=name,
        architecture=model.architecture,
        copies=model.copies,
        has_knowledge=isinstance(model, MSPointer),
        document_count=len(rows),
        rows=[
            _build_row_context(f"{heading}, part {number} of {len(parts)}" if len(parts) > 1 else heading, part)
            for heading, parts in rows
            for number, part in enumerate(parts, start=1)
        ],
        omitted_count=omitted_count,
    )


def _build_row_context(heading: str, explanation: Explanation) -> dict[str, Any]:
    source, length = explanation.source, explanation.source_length
    input_words = [
        (source.get_preceding_whitespace(i) * (i != length), source.get_surface_form(i), coverage)
        for i, coverage in enumerate(explanation.coverage.round(decimals=2).tolist())
    ]
    word_steps = zip(explanation.words, explanation.steps, strict=True)
    return {
        "heading": heading,
        "notes": list(_generate_notes(explanation)),
        "words": [_build_word_context(*word, step, length) for word, step in word_steps],
        "source": input_words[:length],
        "knowledge": input_words[length:],
    }


def _build_word_context(space: str, text: str, step: Step, source_length: int) -> dict[str, Any]:
    return {
        "space": space,
        "text": text,
        "probability": f"{step.probability:.{_DIGITS}g}",
        "fraction": round(float(step.copied.sum()), _DIGITS),
        "knowledge": round(float(step.copied[source_length:].sum()), _DIGITS),
        "copied": _serialize_top_weights(step.copied),
        "attention": _serialize_top_weights(step.attention),
    }


def _serialize_top_weights(weights: Tensor) -> str:
    """Returns JSON pairs of a position and its nonzero weight, in descending order of weight."""
    values, positions = weights.round(decimals=_DIGITS).topk(min(_MAX_HIGHLIGHTS, len(weights)))
    pairs = zip(positions.tolist(), values.tolist(), strict=True)
    return json.dumps([pair for pair in pairs if pair[1]], separators=(",", ":"))


def _generate_notes(explanation: Explanation) -> Iterator[str]:
    summary, length = explanation.summary, explanation.source_length
    if summary.tokens_read > length:
        token_count = format_count(summary.tokens_read, "token")
        yield f"The document's {token_count} were read in chunks. The source shown is one chunk, or chunk summaries."
    if explanation.is_truncated:
        yield f"Only the first {format_count(length, 'token')} were read."
    if summary.finish_reason == "length":
        chunk_note = ", or that of a chunk" if summary.tokens_read > length else ""
        yield f"The length limit ended the summary{chunk_note}."
    if not explanation.steps:
        yield "The summary is empty." if length else "The source is empty."
