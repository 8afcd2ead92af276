"""Builds row summaries from synthetic times."""

import dataclasses

from benchmarks.harness.report import summarize_records


def create_summary(times, target=None, device="cpu", roofline=0.001, implementations=(), name="op"):
    """The row declares `implementations`, as well as eager, compiled and the keys of `times`."""
    row = {"row": name, "shape": "B1", "dtype": "float32", "target": target and dataclasses.asdict(target)}
    row["implementations"] = list(dict.fromkeys(["eager", "compiled", *times, *implementations]))
    row |= {"token_count": 10, "roofline_seconds": {"gemm": roofline, "memory": roofline / 2}}
    peak_bytes = {"ours": 20, "eager": 100}
    records = [row | {"implementation": k, "seconds": v, "peak_bytes": peak_bytes.get(k)} for k, v in times.items()]
    return summarize_records(records, device)[0]
