"""Formats the scores of `summ-ops evaluate`."""

from typing import Any

_WORD_MODE_DESCRIPTIONS = {
    "ascii": "rouge-score's own, which drops letters other than a-z",
    "mixed": "rouge-score's own for Latin letters, and whole words in other scripts",
    "unicode": "any script; Chinese, Japanese, Thai and the like by character",
}


def round_scores(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: round_scores(item) for key, item in value.items()}
    return round(value, 4) if isinstance(value, float) else value


def format_table(scores: dict[str, Any]) -> str:
    """Returns one line per metric. For ROUGE, it adds the baseline and reference columns, and the settings."""
    settings, columns = scores.get("settings"), {"predictions": scores}
    if "lead" in scores:
        columns[f"lead-{scores['settings']['lead']}"] = scores["lead"]
    if "references" in scores:
        columns["references"] = scores["references"]
    names = [name for name, value in scores.items() if not isinstance(value, dict)]
    rows = [["", *columns]] if settings else []
    rows += [[name, *(_format_cell(name, column) for column in columns.values())] for name in names]
    width = max(map(len, names))
    lines = [(name.ljust(width) + "".join(cell.rjust(13) for cell in cells)).rstrip() for name, *cells in rows]
    return "\n".join([*lines, "", *_format_settings(settings)] if settings else lines)


def _format_cell(name: str, column: dict[str, Any]) -> str:
    if (value := column.get(name)) is None:
        return "-" if name in column else ""
    return str(value) if name == "rows" else f"{value:.{3 if name.endswith('length') else 2}f}"


def _format_settings(settings: dict[str, Any]) -> list[str]:
    stems = "with Porter stems" if settings["stem"] else "without stemming"
    lines = [
        f"ROUGE: mean F1 from rouge-score {settings['rouge_score']}, {stems}",
        f"Words: {settings['words']} ({_WORD_MODE_DESCRIPTIONS[settings['words']]})",
        "Sentences: " + ", ".join(f"{column} by {mode}" for column, mode in settings["sentences"].items()),
    ]
    if "search" in settings:
        lines.append("Search: " + ", ".join(f"{name}={value}" for name, value in settings["search"].items()))
    return [*lines, "repeatedN, novelN: % of N-grams that come earlier in the same summary, or are not in its source"]
