"""The CUDA kernels at realistic sizes. Each test asserts that they were launched, to rule out a Triton fallback."""

import pytest
import torch

import summ_ops
from tests.kernels.cuda_cases import (
    DECODER_KERNELS,
    LSTM_KERNELS,
    POINTER_KERNELS,
    check_decode_step,
    check_decoder,
    check_lstm,
    check_pointer_attention,
)
from tests.support import inputs
from tests.support.accuracy import assert_identical, make_leaf_tensors, run_forward_backward
from tests.support.gpu import HALF_DTYPE, HAS_GPU, clamp_sizes_for_dry_run
from tests.support.process import run_python

library = pytest.importorskip("summ_ops.kernels.cuda.library")
from tests.kernels.cuda_emulation import install_emulator  # noqa: E402

pytestmark = [pytest.mark.needs_gpu, pytest.mark.skipif(not library.find_nvcc(), reason="needs nvcc")]
PAPER = {"B": 16, "T": 20, "S": 400, "A": 512}
PAPER_DECODER = PAPER | {"C": 512, "D": 128, "E": 128, "H": 256}


@pytest.fixture
def launched_kernels(monkeypatch):
    """The names of the launched kernels, in order. A dry run uses the host emulation."""
    if HAS_GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("these sizes need clusters")
    names, try_launch = [], library.try_launch if HAS_GPU else install_emulator(monkeypatch)

    def record_launch(name, *arguments):
        if was_launched := try_launch(name, *arguments):
            names.append(name)
        return was_launched

    monkeypatch.setattr(library, "try_launch", record_launch)
    with summ_ops.backend("cuda" if HAS_GPU else "auto"):
        yield names


@pytest.mark.parametrize(
    "sizes",
    [
        PAPER | {"mask": "ragged"},
        {"B": 140, "T": 5, "S": 400, "A": 128},
        {"B": 3, "K": 4, "T": 11, "S": 131, "A": 97},
        {"B": 1, "T": 100, "S": 2_048, "A": 64, "mask": None},
    ],
    ids=["paper", "full", "odd", "long"],
)
def test_pointer_attention(launched_kernels, device, dtype, sizes):
    check_pointer_attention(dtype, device, **clamp_sizes_for_dry_run(sizes))
    assert launched_kernels == POINTER_KERNELS


@pytest.mark.parametrize(
    "sizes",
    [
        PAPER_DECODER | {"mask": "ragged"},
        {"B": 140, "T": 5, "S": 200, "A": 256, "C": 256, "D": 128, "E": 128, "H": 128},
        {"B": 3, "K": 4, "T": 11, "S": 131, "A": 97, "C": 50, "D": 33, "E": 133, "H": 67},
        {"B": 1, "T": 30, "S": 2_048, "A": 64, "mask": None, "lengths": False, "state": False},
        {"B": 5, "T": 3, "S": 50, "A": 1_024, "E": 256, "H": 512},
    ],
    ids=["paper", "full", "odd", "long", "streamed"],
)
def test_decoder(launched_kernels, device, dtype, sizes):
    check_decoder(dtype, device, **clamp_sizes_for_dry_run(sizes))
    assert launched_kernels == DECODER_KERNELS


@pytest.mark.parametrize(
    "options",
    [
        {"B": 16, "T": 50, "E": 128, "H": 256},
        {"B": 140, "T": 9, "E": 64, "H": 128, "gru": True},
        {"B": 5, "T": 11, "E": 33, "H": 67, "D": 1, "mask": None},
        {"B": 70, "T": 4, "E": 8, "H": 512},
    ],
    ids=["paper", "full", "odd", "streamed"],
)
def test_lstm(launched_kernels, device, dtype, options):
    check_lstm(dtype, device, **options | clamp_sizes_for_dry_run({"B": options["B"], "T": options["T"]}))
    assert launched_kernels == LSTM_KERNELS


@pytest.mark.needs_gpu(dry_run=False)
@pytest.mark.parametrize("layer_class", [summ_ops.nn.BidirectionalLSTM, summ_ops.nn.BidirectionalGRU])
def test_compiled_recurrent_layers_match_eager_under_autocast(launched_kernels, layer_class):
    layer, mask = layer_class(32, 64).cuda(), inputs.make_source_mask(9, 40, "holes").cuda()
    embedded = torch.randn(9, 40, 32, device="cuda").masked_fill(~mask[..., None], torch.nan)

    def compute_grads(module):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.autograd.grad(module(embedded, mask)[0].sum(), list(layer.parameters()))

    expected = compute_grads(layer)
    assert_identical(compute_grads(torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)
    assert launched_kernels == LSTM_KERNELS * 2


@pytest.mark.parametrize("source_count", [1, 16, 64])
@pytest.mark.parametrize("mode", ["gate", "shared", "vocabulary"])
def test_decode_step(launched_kernels, device, mode, source_count):
    check_decode_step(
        mode, HALF_DTYPE, 8, device, **clamp_sizes_for_dry_run({"B": source_count, "K": 4, "V": 50_265, "S": 400})
    )
    assert launched_kernels == ["decode_step"]


@pytest.mark.parametrize(
    ("name", "sizes", "kernels"),
    [("pointer_attention", PAPER, POINTER_KERNELS), ("attention_decoder", PAPER_DECODER, DECODER_KERNELS)],
)
def test_results_are_deterministic(launched_kernels, device, name, sizes, kernels):
    arguments = make_leaf_tensors(getattr(inputs, name)(device, **clamp_sizes_for_dry_run(sizes)), HALF_DTYPE)
    repeat_count = 20 if HAS_GPU else 1
    expected = run_forward_backward(getattr(summ_ops, name), arguments)
    for _ in range(repeat_count):
        assert_identical(run_forward_backward(getattr(summ_ops, name), arguments), expected)
    assert launched_kernels == kernels * (repeat_count + 1)


def test_for_the_sanitizer(launched_kernels, device):
    """Launches every kernel with a cluster of several blocks."""
    arguments = inputs.pointer_attention("cpu", B=1, T=3, S=1_030, A=8, values=False)
    results = run_forward_backward(summ_ops.pointer_attention, inputs.move_to_device(arguments, device))
    initial_coverage = arguments["coverage"][arguments["source_mask"]].sum().item()
    assert results["coverage"].sum().item() == pytest.approx(initial_coverage + 3, rel=1e-4)
    check_decode_step("gate", device=device, V=4_200)
    check_decoder(device=device, B=1, T=3, S=300, A=180, H=20)
    check_lstm(device=device, D=1, B=1, T=3, H=130)
    assert launched_kernels == [*POINTER_KERNELS, "decode_step", *DECODER_KERNELS, *LSTM_KERNELS]


def test_offsets_above_32_bits(launched_kernels, device):
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB")
    arguments = make_leaf_tensors(inputs.pointer_attention(device, B=3, mask=None), HALF_DTYPE)
    batch_stride = 2**30 if HAS_GPU else 2**10
    keys = arguments["keys"].detach()
    storage = keys.new_empty(2 * batch_stride + keys[0].numel())
    strided_keys = storage.as_strided(keys.shape, (batch_stride, *keys.stride()[1:])).copy_(keys)
    assert_identical(
        run_forward_backward(summ_ops.pointer_attention, arguments | {"keys": strided_keys}),
        run_forward_backward(summ_ops.pointer_attention, arguments),
    )
    assert launched_kernels == POINTER_KERNELS * 2


@pytest.mark.needs_gpu(dry_run=False)
def test_the_current_stream_of_the_tensors_device_is_used(launched_kernels):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    arguments, stream = inputs.pointer_attention(device, values=False), torch.cuda.Stream(device)
    expected, query = summ_ops.pointer_attention(**arguments).attention, torch.zeros_like(arguments["query"])
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernel would read the zeros
        actual = summ_ops.pointer_attention(**arguments | {"query": query.copy_(arguments["query"])}).attention
    stream.synchronize()
    assert_identical(actual, expected)
    assert launched_kernels == ["pointer_forward"] * 2


@pytest.mark.needs_gpu(dry_run=False)
def test_an_out_of_range_source_id_fails_a_device_assertion(launched_kernels):
    code = """
import torch
from summ_ops.decoding import Prediction, decode_step
zeros = torch.zeros(1, 1, 2, device="cuda")
decode_step(Prediction(zeros, zeros, zeros[0].long() + 9), zeros[0, :, :1], zeros.long(), 1)
torch.cuda.synchronize()
"""
    assert "past extended_size" in run_python(code, SUMM_OPS_BACKEND="cuda").stderr
