"""Runs the CUDA kernels in the host emulation, and compares them with the float64 formulas."""

import functools
import math
import re
import shutil

import pytest
import torch

import summ_ops
from summ_ops.decoding import Prediction, decode_step
from summ_ops.kernels import native
from tests.support import formulas, inputs
from tests.support.accuracy import assert_identical, assert_matches_formula, run_forward_backward
from tests.support.decode_steps import check_token_rules

pytest.importorskip("triton")
from tests.kernels.cuda_cases import (
    DECODER_KERNELS,
    LSTM_KERNELS,
    POINTER_KERNELS,
    check_decode_step,
    check_decoder,
    check_lstm,
    check_pointer_attention,
)
from tests.kernels.cuda_emulation import DeviceProperties, SanitizerError, install_emulator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda_gpu.py runs the real kernels"),
    pytest.mark.usefixtures("poisoned_outputs"),
]
A100, ONE_SM = DeviceProperties(108, 163 << 10, 1), DeviceProperties(sm_count=1)


@pytest.fixture
def start_emulator(monkeypatch):
    return functools.partial(install_emulator, monkeypatch)


@pytest.mark.parametrize(
    ("properties", "dtype", "sizes"),
    [
        (DeviceProperties(), torch.float32, {"B": 2, "K": 2, "T": 5, "S": 70, "A": 37}),
        (DeviceProperties(), torch.bfloat16, {"B": 1, "T": 3, "S": 259, "A": 20, "mask": "ragged"}),
        (DeviceProperties(), torch.float16, {"B": 2, "T": 9, "S": 13, "A": 8, "coverage": False, "values": False}),
        (DeviceProperties(), torch.float32, {"B": 1, "T": 2, "S": 1, "A": 1, "mask": None}),
        (A100, torch.float32, {"B": 1, "T": 2, "S": 5, "A": 530, "mask": None}),
        (ONE_SM, torch.float32, {"B": 1, "T": 3, "S": 1_100, "A": 3}),
    ],
    ids=["beams", "bfloat16", "float16", "one", "wide", "long"],
)
def test_pointer_attention(start_emulator, properties, dtype, sizes):
    calls = start_emulator(properties).calls
    check_pointer_attention(dtype, **sizes)
    assert calls == [(name, True) for name in POINTER_KERNELS]


def test_pointer_attention_ignores_padding_and_supports_strides(start_emulator):
    calls, arguments = start_emulator().calls, inputs.pointer_attention("cpu", B=2, T=3, S=9, A=6)
    arguments["source_mask"][1] = False
    expected, padding = run_forward_backward(summ_ops.pointer_attention, arguments), ~arguments["source_mask"]
    for name in ("keys", "values", "coverage"):
        arguments[name][padding] = math.nan
    arguments["query"][1] = math.nan
    strided = {name: torch.stack([value, value], -1)[..., 1] for name, value in arguments.items()}
    assert_identical(run_forward_backward(summ_ops.pointer_attention, strided), expected)
    assert calls == [(name, True) for name in POINTER_KERNELS] * 2


def test_deferred_gradients_of_a_step_loop_use_the_cuda_kernel(start_emulator):
    def run_step_loop(query, keys, values, score_weight, source_mask):
        memory = summ_ops.nn.PointerMemory(keys, values, score_weight, source_mask=source_mask)
        return torch.cat([memory.attend(step).context for step in query.split(1, 1)], 1)

    def run_formula(**arguments):
        return formulas.pointer_attention(**arguments)[0]

    calls = start_emulator().calls
    arguments = inputs.pointer_attention("cpu", B=2, T=3, coverage_weight=False, coverage=False)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    assert_matches_formula(run_step_loop, run_formula, arguments, torch.float32)
    assert calls == [("pointer_scores_backward", True)]


# With 2 SMs, a large step gets a cluster of 2 blocks, and several rows share a cluster.
TWO_SMS, SMALL_SHARED_MEMORY = DeviceProperties(2, max_cluster_size=2), DeviceProperties(2, 24 << 10, 2)


@pytest.mark.parametrize(
    ("properties", "dtype", "sizes"),
    [
        (TWO_SMS, torch.float32, {"B": 2, "K": 2, "T": 3}),
        (
            TWO_SMS,
            torch.bfloat16,
            {"B": 11, "T": 2, "S": 3, "state": False, "lengths": False, "coverage_weight": False},
        ),
        (SMALL_SHARED_MEMORY, torch.float16, {"B": 1, "T": 3, "S": 70, "A": 130, "E": 35, "H": 41, "mask": "ragged"}),
        (DeviceProperties(), torch.float32, {"B": 1, "T": 2, "S": 300, "A": 140, "E": 133, "H": 18}),
    ],
    ids=["beams", "rows", "streamed", "cluster"],
)
def test_decoder(start_emulator, properties, dtype, sizes):
    calls = start_emulator(properties).calls
    check_decoder(dtype, **sizes)
    assert calls[:2] == [(name, True) for name in DECODER_KERNELS[:2]]


def test_decoder_ignores_padding_and_supports_strides(start_emulator):
    calls, arguments = start_emulator(TWO_SMS).calls, inputs.attention_decoder("cpu", B=2, T=3, A=8)
    arguments["source_mask"][1, :4] = True
    arguments["target_lengths"] = torch.tensor([2, 0])
    expected = run_forward_backward(summ_ops.attention_decoder, arguments)
    for name in ("keys", "values", "coverage"):
        arguments[name][~arguments["source_mask"]] = math.nan
    arguments["embedded"][:, 2] = arguments["embedded"][1] = math.nan
    strided = {name: torch.stack([value, value], -1)[..., 1] for name, value in arguments.items()}
    torch.testing.assert_close(run_forward_backward(summ_ops.attention_decoder, strided), expected)
    assert calls == [(name, True) for name in DECODER_KERNELS] * 2


@pytest.mark.parametrize(
    ("properties", "dtype", "options"),
    [
        (TWO_SMS, torch.float32, {"B": 11, "T": 3}),
        (TWO_SMS, torch.float16, {"gru": True, "T": 3}),
        (SMALL_SHARED_MEMORY, torch.float32, {"D": 1, "B": 2, "T": 3, "H": 67, "mask": None}),
        (DeviceProperties(), torch.bfloat16, {"D": 1, "B": 1, "T": 2, "H": 130, "mask": None}),
    ],
    ids=["rows", "gru", "streamed", "cluster"],
)
def test_lstm(start_emulator, properties, dtype, options):
    calls = start_emulator(properties).calls
    check_lstm(dtype, **options)
    assert calls == [(name, True) for name in LSTM_KERNELS]


def test_shapes_that_do_not_fit_fall_back(start_emulator):
    calls = start_emulator(A100).calls
    check_pointer_attention(B=1, T=2, S=1_100, A=3)
    check_decode_step("gate", V=50_000)
    assert calls == [(name, False) for name in [*POINTER_KERNELS, "decode_step"]]
    check_decoder(B=1, T=2)
    assert calls[4:] == [("decoder_forward", False), ("decoder_backward", False), ("pointer_scores_backward", True)]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("gate", {"B": 3, "dtype": torch.bfloat16}),
        ("gate", {"V": 4_200, "S": 600}),
        ("shared", {"B": 2, "dtype": torch.float16}),
        ("pointer", {"B": 2, "V": 20, "S": 6, "k": 30}),
        ("vocabulary", {"V": 2_501, "k": 1}),
    ],
)
def test_decode_step(start_emulator, mode, options):
    calls = start_emulator().calls
    check_decode_step(mode, **options)
    assert calls == [("decode_step", True)]


@pytest.mark.parametrize(("mode", "sizes"), [("gate", {}), ("vocabulary", {"K": 1})])
def test_decode_step_token_rules(start_emulator, mode, sizes):
    calls = start_emulator().calls
    check_token_rules(mode, **sizes)
    assert calls == [("decode_step", True)]


def test_decode_step_edge_cases(start_emulator):
    def select_top_3(logits, scores, ids, gate, beam_scores=(0.0,)):
        prediction = Prediction(*map(torch.tensor, ([[logits]], [[scores]], [ids], [[gate]])))
        return decode_step(prediction, torch.tensor([beam_scores]), torch.zeros(1, 1, 0).long(), 3)

    start_emulator()
    assert select_top_3([0.0, -math.inf], [0.0], [2], 100.0).scores[0].tolist() == pytest.approx([0, -100, -math.inf])
    repeated_id = select_top_3([0.0], [0.0] * 4_096, [1] * 4_096, 0.0)
    assert repeated_id.scores[0, :2].exp().tolist() == pytest.approx([0.5, 0.5])
    assert select_top_3([0.0, 0.0], [-math.inf], [-7], -9.0).scores[0, :2].exp().tolist() == pytest.approx([0.5, 0.5])
    assert select_top_3([0.0, math.nan], [0.0], [2], 0.0).scores[0, 0].isnan()
    assert select_top_3([0.0, 0.0], [math.nan], [1], 0.0).scores[0, 0].isnan()
    with pytest.raises(SanitizerError, match="past extended_size"):
        select_top_3([0.0], [0.0], [2], 0.0)


RACE_WORKLOADS = {
    "pointer": functools.partial(check_pointer_attention, B=1, T=17, S=140, A=8, mask=None),
    "long-pointer": functools.partial(check_pointer_attention, B=1, T=3, S=1_030, A=2, mask=None),
    "decode-step": functools.partial(check_token_rules, "gate", B=1, K=1, V=2_100, S=300, mask=None),
    "decoder": functools.partial(check_decoder, B=1, T=3, S=300, A=180, H=20, lengths=False, mask=None),
    "lstm": functools.partial(check_lstm, D=1, B=1, T=3, H=70, mask=None),
}
# The workload that exercises a source file's barriers, by the file's stem or else its directory's name.
WORKLOAD_NAMES = {"decode_step": "decode-step", "steps_backward": "long-pointer", "pointer": "pointer"}
WORKLOAD_NAMES |= {"cuda": "pointer", "decoder": "decoder", "lstm": "lstm", "recurrent": "lstm"}


@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(name, marks=() if name in ("decode-step", "lstm") else pytest.mark.thorough)
        for name in RACE_WORKLOADS
    ],
)
def test_there_are_no_data_races(start_emulator, workload):
    calls = start_emulator(DeviceProperties(sm_count=2), "thread").calls
    RACE_WORKLOADS[workload]()
    assert calls
    assert all(was_launched for _, was_launched in calls)


def list_barriers():
    """Every line with a `// barrier: NAME` comment. One is tested by default, and the rest with `-m thorough`."""
    for path in sorted((native.SOURCE_DIRECTORY / "cuda").rglob("*.cu*")):
        for name in re.findall(r"// barrier: (.*)", path.read_text()):
            test_id = f"{path.parent.name}-{path.stem}-{name}"
            marks = () if test_id == "pointer-forward-loaded" else pytest.mark.thorough
            yield pytest.param(path, name, id=test_id, marks=marks)


@pytest.mark.parametrize(("path", "barrier"), list(list_barriers()))
def test_removing_a_barrier_is_detected(start_emulator, tmp_path, path, barrier):
    shutil.copytree(native.SOURCE_DIRECTORY / "cuda", tmp_path / "cuda")
    # A barrier with overlapped work is replaced by that work alone.
    source = re.sub(rf"cluster::sync_with_overlap(.*// barrier: ){barrier}\n", r"std::invoke\1\n", path.read_text())
    source = re.sub(rf".*// barrier: {barrier}\n", "", source)
    (tmp_path / path.relative_to(native.SOURCE_DIRECTORY)).write_text(source)
    start_emulator(DeviceProperties(sm_count=2), "thread", source_directory=tmp_path)
    with pytest.raises(SanitizerError, match="ThreadSanitizer"):
        RACE_WORKLOADS[WORKLOAD_NAMES.get(path.stem) or WORKLOAD_NAMES[path.parent.name]]()
