"""Formats the tables and numbers of the docs as Markdown."""


def format_milliseconds(time):
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def format_ratio(speedup):
    """Near 1, it rounds down to two decimals, so that a slowdown is never shown as 1.0x."""
    return f"{speedup:.1f}x" if speedup >= 1.095 else f"{int(speedup * 100) / 100:.2f}x"


def format_verdict(result):
    """A row that exceeds its memory limit misses its target, whatever its speed."""
    return {True: "met", False: "missed", None: ""}[result["met"] and result.get("memory_met") is not False]


def format_table(lines):
    """Returns a table of dicts that have the same keys, without its empty columns."""
    columns = [name for name in lines[0] if any(line[name] for line in lines)] if lines else []
    cells = [columns, ["---"] * len(columns), *([line[name] or "" for name in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if lines else "None."
