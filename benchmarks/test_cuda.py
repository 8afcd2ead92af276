"""The CUDA backend against the Triton backend. A smoke run on a CPU uses the default backend for both."""

import dataclasses
import functools

import pytest
import torch

import summ_ops
from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    DEVICE,
    GRAPH,
    EndToEndCase,
    Work,
    create_gpu_rows,
    create_gpu_target,
    include_on_gpu,
    parametrize_rows,
)
from benchmarks.harness.comparisons import assert_same_formula
from benchmarks.harness.measurement import Call, capture_cuda_graph, cast_inputs, collect_tensors
from benchmarks.harness.roofline import count_additive_attention_work, count_linear_work, count_matrix_weights
from benchmarks.recurrent import DECODER_SHAPE, create_decoder_problem
from summ_ops.backends import get_unavailable_reason
from summ_ops.decoding import Prediction, decode_step

IMPLEMENTATIONS = ("ours", "triton", *include_on_gpu("ours" + GRAPH, "triton" + GRAPH))


def parametrize_against_triton(shape, **fields):
    rows = create_gpu_rows("paper", shape, 128, create_gpu_target(1), **fields)
    return parametrize_rows(*(dataclasses.replace(row, gpu_only=True) for row in rows), implementations=IMPLEMENTATIONS)


def create_case(row, implementation, function, arguments, token_count, work):
    if DEVICE == "cuda" and (reason := get_unavailable_reason("cuda")):
        pytest.skip(reason)
    backend = "auto" if DEVICE == "cpu" else "cuda" if implementation.startswith("ours") else "triton"
    arguments = cast_inputs(arguments, row.dtype)
    call = summ_ops.backend(backend)(Call(function, arguments, row.backward))
    if implementation.endswith(GRAPH):
        call = capture_cuda_graph(call)
    byte_count = sum(tensor.nbytes for tensor in collect_tensors(arguments).values())
    return EndToEndCase(
        call, functools.partial(assert_same_formula, dtype=row.dtype), token_count, lambda _: [(work, byte_count)]
    )


@parametrize_against_triton("B16 T100 S400 A512")
def test_cuda_scan(row, implementation, compare_end_to_end):
    B, T, S, A = row.get_sizes("BTSA")
    shapes = {"query": (B, T, A), "keys": (B, S, A), "values": (B, S, A), "coverage_weight": (A,)}
    arguments = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    arguments["score_weight"] = torch.randn(A) * A**-0.5
    work = count_additive_attention_work(B * T * S, A, A, True)
    compare_end_to_end(create_case(row, implementation, summ_ops.pointer_attention, arguments, B * T, work))


@parametrize_against_triton("B16 K4 T50 S400 V50000", backward=False)
def test_cuda_step(row, implementation, compare_end_to_end):
    def run_step(beam_scores, histories, **mixture):
        candidates = decode_step(Prediction(**mixture), beam_scores, histories, 2 * K, no_repeat_ngram_size=3)
        return {"scores": candidates.scores}

    B, K, T, S, V = row.get_sizes("BKTSV")
    shapes = {"logits": (B * K, 1, V), "copy_scores": (B * K, 1, S), "gate": (B * K, 1), "beam_scores": (B, K)}
    arguments = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    arguments |= {"source_ids": inputs.make_source_ids(B, S, V, None), "histories": torch.randint(V, (B, K, T))}
    compare_end_to_end(create_case(row, implementation, run_step, arguments, B, Work(transcendentals=B * K * V)))


@parametrize_against_triton(DECODER_SHAPE)
def test_cuda_decoder(row, implementation, compare_end_to_end):
    problem = create_decoder_problem(row)
    case = create_case(row, implementation, problem.function, problem.inputs, problem.token_count, problem.work)
    compare_end_to_end(case)


@parametrize_against_triton("B16 S400 E128 H256")
def test_cuda_lstm(row, implementation, compare_end_to_end):
    """With padding. The Triton backend has no LSTM kernel, and calls cuDNN once for each direction."""
    B, S, E, H = row.get_sizes("BSEH")
    layer, mask = summ_ops.nn.BidirectionalLSTM(E, H), inputs.make_length_mask(B, S, ragged=True)
    arguments, token_count = {"layer": layer, "inputs": torch.randn(B, S, E), "mask": mask}, int(mask.sum())
    work = count_linear_work(token_count, count_matrix_weights(layer), row.backward)
    case = create_case(row, implementation, lambda layer, **batch: layer(**batch)[0], arguments, token_count, work)
    compare_end_to_end(case)
