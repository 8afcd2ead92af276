"""Generates tiny input files for the commands in the manual."""

import csv
import io
import json
from pathlib import Path

import pyarrow.parquet

from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.geometry.solutions import generate_rows

ROW_COUNT = 12
PAIRS = generate_pairs(ROW_COUNT)


def write_inputs(options):
    """Writes each missing input file that a command's parsed `options` name."""
    for option in ("file", "files", "valid", "target_file", "valid_target_file", "prediction_file"):
        names = options.get(option) or []
        for name in names if isinstance(names, list | tuple) else [names]:
            write_input(Path(name), options, side="source" if option in ("file", "files", "valid") else "target")


def write_input(path, options=None, side="source"):
    """Writes a table for a table suffix, a directory for no suffix, and otherwise one line per row's `side` column."""
    if path.exists() or path == Path("-"):
        return None
    options = {"source": "source", "target": "target"} | (options or {})
    if not isinstance(options["target"], str):  # the option can be repeated
        options["target"] = next(iter(options["target"] or ()), "target")
    rows, text = _make_rows(options), io.StringIO()
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case "":
            return write_input(path / "first.txt", options)
        case ".parquet":
            return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        case ".jsonl":
            text.writelines(json.dumps(row) + "\n" for row in rows)
        case ".json":
            json.dump(rows, text)
        case ".csv" | ".tsv":
            table = csv.DictWriter(text, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(rows)
        case _:
            text.writelines(row[options[side]] + "\n" for row in rows)
    return path.write_bytes(text.getvalue().encode(options.get("encoding") or "utf-8"))


def _make_rows(options):
    if options.get("model_source") == "pointer-network":
        return list(generate_rows(options["task"] or "tsp", ROW_COUNT, 5, 6))
    rows = []
    for number, (source, summary) in enumerate(PAIRS):
        targets = {
            "classification": ("good", "bad")[number % 2],
            "tagging": " ".join("name" if word.istitle() else "other" for word in source.split()),
            "spans": summary.split()[0],
        }
        row = {options["source"]: source, options["target"]: targets.get(options.get("task"), summary)}
        if (
            options.get("second_column")
            or options.get("model_source") == "ms-pointer"
            or options.get("task") == "spans"
        ):
            row[options["second_column"] or ("question" if options.get("task") else "knowledge")] = summary
        if "metric" in options and options["prediction"]:  # evaluate reads this column; summarize writes it
            row[options["prediction"]] = source
        is_book = options.get("level") or options.get("book_model")
        rows.append({"chapters": [row, row], options["target"]: summary} if is_book else row)
    return rows
