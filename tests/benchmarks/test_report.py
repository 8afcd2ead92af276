import pytest

from benchmarks.harness import report
from benchmarks.harness.cases import Target, create_gpu_target
from tests.benchmarks.summaries import create_summary


def test_a_target_is_judged_against_the_fastest_baseline():
    row = create_summary({"ours": 1, "eager": 8, "compiled": 4}, Target(speedup=5, memory=1 / 10), roofline=0.25)
    assert (row["peer"], row["speedup"], row["met"]) == ("compiled", 4, False)
    assert (row["memory"], row["memory_met"]) == (0.2, False)
    assert (row["floor_share"], row["bound"]) == (0.25, "gemm")
    assert report.format_results([row]).count("MISSED") == 2


@pytest.mark.parametrize(
    ("times", "options", "met"),
    [
        ({"ours": 1, "eager": 8, "compiled": 5}, {"target": Target(5)}, True),
        ({"ours": 1, "eager": 8}, {"target": Target(5)}, None),  # the strongest baseline is missing
        ({"ours": 1.3, "eager": 2, "compiled": 2}, {"target": Target(2, roofline_ratio=1.4), "roofline": 1}, True),
        ({"ours": 1.5, "eager": 2, "compiled": 2}, {"target": Target(2, roofline_ratio=1.4), "roofline": 1}, False),
        ({"ours": 1.3, "eager": 2, "compiled": 0.9}, {"target": Target(2, roofline_ratio=1.4), "roofline": 1}, False),
        ({"ours": 2, "eager": 3, "compiled": 2}, {}, True),
        ({"ours": 2, "eager": 3, "compiled": 1}, {}, False),
        ({"ours": 2e-3, "eager": 1e-3}, {}, False),
        ({"ours": 2e-4, "eager": 1e-4}, {}, None),
        ({"ours": 3, "ours+graph": 1, "eager": 2}, {"device": "cuda"}, False),  # a replay is not compared with a call
        ({"ours": 1}, {}, None),
        (
            {"ours": 1, "eager": 20, "compiled": 3},
            {"target": create_gpu_target(3, eager_speedup=20), "device": "cuda"},
            True,
        ),
        (
            {"ours": 1, "eager": 19, "compiled": 3},
            {"target": create_gpu_target(3, eager_speedup=20), "device": "cuda"},
            False,
        ),
        (
            {"ours": 1, "eager": 9, "compiled": 3, "varlen": 1},
            {"target": create_gpu_target(2), "device": "cuda"},
            False,
        ),
        ({"ours": 1, "eager": 2, "compiled": 2}, {"target": create_gpu_target(3)}, True),  # on a CPU the target is 1x
    ],
)
def test_verdicts(times, options, met):
    row = create_summary(times, **options)
    assert row["met"] is met
    assert ("MISSED" in report.format_results([row])) == (met is False)


@pytest.mark.parametrize(
    ("changes", "called_met", "replayed_met", "met"),
    [
        ({}, True, True, True),
        ({"ours": 5}, False, True, False),
        ({"reduce-overhead": 7}, False, True, False),
        ({"cudnn+graph": 1.5}, True, False, False),
        ({"compiled": None}, True, True, True),
        ({"compiled+graph": None}, True, None, None),
        ({"ours+graph": None}, True, None, None),
        ({"ours+graph": None, "ours": 5}, False, None, False),
    ],
)
def test_a_gpu_row_is_judged_called_and_replayed(changes, called_met, replayed_met, met):
    times = {"ours": 4, "eager": 9, "compiled": 8, "ours+graph": 1, "compiled+graph": 2} | changes
    measured = {name: time for name, time in times.items() if time}
    row = create_summary(measured, create_gpu_target(2), "cuda", implementations=times)
    assert (row["called_met"], row["replayed_met"], row["met"]) == (called_met, replayed_met, met)
    assert row["missing_peers"] == [name for name in times if name not in measured and name != "ours+graph"]
