"""The tables and the chart in docs/performance/ must match the saved measurements."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import publish
from benchmarks.harness.cases import Target, create_gpu_target
from benchmarks.publish import publish_results
from tests.benchmarks.summaries import create_summary

FILE_NAMES = ("measured.csv", "measured-gpu.json", "performance.md", "speedups.svg")
ZEN_3, ZEN_5 = ({"brand_raw": "AMD EPYC", "family": family, "model": model} for family, model in ((25, 1), (26, 2)))
GPU_TIMES = {"ours": 0.008, "eager": 0.005, "compiled": 0.004, "ours+graph": 0.001, "compiled+graph": 0.003}


@pytest.fixture
def docs(tmp_path):
    publish.write_measurements(tmp_path / "measured.csv", [])
    (tmp_path / "measured-gpu.json").write_text("[]")
    names = "targets", "wide", "slowdowns", "gpu_slowdowns", "gpu"
    tables = "".join(f"<!-- table: {name} -->\nstale\n<!-- end -->\n" for name in names)
    (tmp_path / "performance.md").write_text(f"Prose.\n{tables}More prose.\n")
    return tmp_path


def create_cpu_row(name, seconds=0.002, target=None):
    return create_summary({"ours": seconds, "eager": 0.008, "compiled": 0.004}, target, name=name)


def publish_cpu_run(directory, rows, *, cpu=ZEN_5, threads=2, torch="2.13", smoke=False, **options):
    machine = {"cpu": cpu, "summ_ops": {"device": "AVX2", "threads": threads, "torch": torch}}
    (path := directory / "run.json").write_text(json.dumps({"machine_info": machine, "rows": rows, "smoke": smoke}))
    publish_results([path], directory, **options)
    return (directory / "performance.md").read_text()


def publish_gpu_run(directory, commit, times_by_row, *, device="H100", dry_run=False):
    environment = {"device": device, "backend": "cuda", "python": "3.12.3", "torch": "2.11", "triton": "3.6"}
    rows = [
        create_summary(times, create_gpu_target(2), "cuda", implementations=GPU_TIMES, name=name)
        for name, times in times_by_row.items()
    ]
    counts = [{"work": "launches", "count": "900", "target": "under 1,000", "met": True}]
    path = directory / "summary.json"
    path.write_text(json.dumps({"environment": environment, "dry_run": dry_run, "rows": rows, "counts": counts}))
    publish_results([], directory, [path], commit)
    return (directory / "performance.md").read_text()


def read_chart_text(directory):
    return "".join(ElementTree.parse(directory / "speedups.svg").getroot().itertext())


def test_the_docs_are_up_to_date(tmp_path):
    for name in FILE_NAMES:
        shutil.copy(publish.DOCS_DIRECTORY / name, tmp_path)
    publish_results([], tmp_path)
    for name in FILE_NAMES:
        expected = (tmp_path / name).read_bytes()
        assert (publish.DOCS_DIRECTORY / name).read_bytes() == expected, "run python -m benchmarks.publish"


def test_a_cpu_run_replaces_only_the_rows_that_it_measured(docs):
    wide_rows = [create_cpu_row("op wide-odd", 0.00401), create_cpu_row("op wide-one", 0.008)]
    publish_cpu_run(docs, [create_cpu_row("copy_loss paper", 0.004, Target(2)), *wide_rows])
    publish_cpu_run(docs, [create_cpu_row("op wide-odd")], threads=1)
    text = publish_cpu_run(docs, [create_cpu_row("copy_loss paper", 0.0016, Target(2, memory=1 / 10))])

    assert text.startswith("Prose.\n")
    assert text.endswith("More prose.\n")
    assert "stale" not in text
    assert "| `copy_loss paper` | B1 | 1.6 | 2.5x compiled | 20% | 62% | 2x: missed |" in text  # the memory limit
    assert "2 threads, torch 2.13 | 2 | 2 | 0.50x | 0.74x | 0.99x |" in text
    assert "1 thread, torch 2.13 | 1 | 0 | 2.0x | 2.0x | 2.0x |" in text
    assert "2 of the 4 rows" in text
    assert "| `op wide-one` | 0.50x | 1 of 3 | AMD EPYC (Zen 5), AVX2, 2 threads, torch 2.13 |" in text
    assert "2.5xtorch.compile" in read_chart_text(docs)


@pytest.mark.parametrize("replace_benchmarks", [False, True])
def test_each_row_is_labeled_with_its_cpu_and_torch_version(docs, replace_benchmarks):
    rows = [create_cpu_row(name, target=Target(2)) for name in ("copy_loss paper", "pointer_generator paper")]
    publish_cpu_run(docs, rows)
    publish_cpu_run(docs, [create_cpu_row("pointer_generator wide-odd")], threads=1)
    text = publish_cpu_run(docs, rows[1:], cpu=ZEN_3, torch="2.16", replace_benchmarks=replace_benchmarks)

    zen_5_text, zen_3_text = text.split("AMD EPYC (Zen 3), AVX2, 2 threads, torch 2.16:")
    assert "AMD EPYC (Zen 5), AVX2, 2 threads, torch 2.13:" in zen_5_text
    assert "`copy_loss paper`" in zen_5_text
    assert "`pointer_generator paper`" in zen_3_text
    assert ("`pointer_generator paper`" not in zen_5_text) == replace_benchmarks
    assert ("wide-odd" not in (docs / "measured.csv").read_text()) == replace_benchmarks
    assert ("training step*" in read_chart_text(docs)) == replace_benchmarks
    assert ("* AMD EPYC (Zen 3)" in read_chart_text(docs)) == replace_benchmarks


@pytest.mark.parametrize(("device", "saved_row_count"), [("H100", 2), ("H200", 3)])
def test_a_partial_gpu_run_keeps_the_other_rows_under_their_commit(docs, device, saved_row_count):
    publish_gpu_run(docs, "aaaaaaa", {"a one": GPU_TIMES, "b one": GPU_TIMES})
    text = publish_gpu_run(docs, "bbbbbbb", {"b one": GPU_TIMES | {"ours": 0.002}}, device=device)

    newer, older = text.split("H100, commit `aaaaaaa`")
    assert f"{device}, commit `bbbbbbb`, the `cuda` backend, Python 3.12.3, torch 2.11, Triton 3.6" in newer
    assert "| `b one` | B1 | 2 | 2.0x compiled | 1 | 3.0x compiled | 20% | 2x: met |" in newer
    assert "| launches | 900 | under 1,000: met |" in newer
    assert "| `a one` | B1 | 8 | 0.50x compiled | 1 | 3.0x compiled | 20% | 2x: missed |" in older
    assert "`b one`" not in older
    assert "launches" not in older
    assert "| `a one` | 0.50x compiled | 3.0x compiled | H100, `aaaaaaa` |" in text
    assert "| `b one` | 0.50x" not in text
    assert sum(len(run["rows"]) for run in json.loads((docs / "measured-gpu.json").read_text())) == saved_row_count


@pytest.mark.parametrize("untimed", ["compiled", "ours+graph"])
def test_an_incomplete_gpu_row_does_not_replace_a_complete_one(docs, untimed, capsys):
    publish_gpu_run(docs, "aaaaaaa", {"a one": GPU_TIMES})
    text = publish_gpu_run(docs, "bbbbbbb", {"a one": {k: v for k, v in GPU_TIMES.items() if k != untimed}})
    assert "`a one`" in text.split("commit `aaaaaaa`")[1]
    assert f"Skipped a one: the new run did not time {untimed}" in capsys.readouterr().err


@pytest.mark.parametrize(("dry_run", "commit", "message"), [(True, "aaaaaaa", "dry run"), (False, "HEAD", "hash")])
def test_a_dry_run_and_an_invalid_commit_are_rejected(docs, dry_run, commit, message):
    with pytest.raises(ValueError, match=message):
        publish_gpu_run(docs, commit, {}, dry_run=dry_run)


def test_a_smoke_run_is_rejected_and_changes_nothing(docs):
    expected = (docs / "performance.md").read_text()
    with pytest.raises(ValueError, match="smoke run"):
        publish_cpu_run(docs, [], smoke=True)
    assert (docs / "performance.md").read_text() == expected
