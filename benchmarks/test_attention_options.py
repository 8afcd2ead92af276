"""Each option of `window_attention`, and decoding from a KV cache. In a shape, K counts the key heads."""

import dataclasses
import math

import torch

import summ_ops
from benchmarks.attention_option_baselines import (
    compute_sequence_ids,
    create_flex_baseline,
    run_blocked_attention,
    run_decoding_attention,
)
from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    DEVICE,
    Problem,
    Row,
    Target,
    create_gpu_rows,
    create_gpu_target,
    create_wide_rows,
    parametrize_rows,
)
from benchmarks.harness.roofline import count_dot_attention_work

SHAPE = "B1 H16 K16 N4096 D64 R128"
COMBINED = {"causal": True, "bias": True, "softcap": True, "sinks": True}
OPTION_ROWS = (
    Row("grouped", "B1 H16 K4 N4096 D64 R128"),
    Row("causal", "B1 H16 K16 N4096 D64 R256", options={"causal": True}),
    Row("packed", SHAPE, options={"packed": True}),
    Row("softcap", SHAPE, options={"softcap": True}),
    Row("bias", f"{SHAPE} L64", options={"bias": True}),
    Row("sinks", SHAPE, options={"sinks": True}),
    Row("combined", "B1 H16 K4 N4096 D64 R256 L64", options=COMBINED | {"packed": True}),
)


def create_target_rows(row):
    row = dataclasses.replace(row, target=Target(speedup=2.5))
    return dataclasses.replace(row, name=f"{row.name}-forward", backward=False), row


def make_arguments(row, query_count=None):
    B, H, K, N, D, R, L = row.get_sizes("BHKNDRL")
    arguments = {"q": torch.randn(B, H, query_count or N, D, device=DEVICE)}
    arguments |= {name: torch.randn(B, math.gcd(H, K), N, D, device=DEVICE) for name in "kv"}
    arguments["radius"] = R, 0 if row.options.get("causal") else R
    arguments["key_mask"] = inputs.make_length_mask(B, N, row.ragged)
    if row.options.get("packed"):  # eight sequences, whose lengths grow linearly from N/64 to 15N/64
        arguments["cu_seqlens"] = (torch.arange(9) ** 2 * N // 64).int()
    if row.options.get("bias"):
        arguments["relative_bias"] = torch.randn(H, 2 * L + 1)
    if row.options.get("softcap"):
        arguments["softcap"] = 5.0
    if row.options.get("sinks"):
        arguments["sinks"] = torch.randn(H)
    return arguments


def create_problem(row, arguments, blocked_baseline):
    (B, H, query_count, D), N, (left, right) = arguments["q"].shape, arguments["k"].shape[2], arguments["radius"]
    ids = compute_sequence_ids(N, arguments["key_mask"], arguments.get("cu_seqlens"), "cpu").expand(B, -1)
    windows = torch.nn.functional.pad(ids, (left, right), value=-1).unfold(1, left + right + 1, 1)[:, -query_count:]
    query_ids = ids[:, -query_count:, None]
    pair_count = H * int(((windows == query_ids) & (query_ids >= 0)).sum())
    has_flex = DEVICE == "cuda" or not row.backward  # FlexAttention has no backward on a CPU
    return Problem(
        arguments,
        summ_ops.window_attention,
        create_baseline=lambda compile: compile(blocked_baseline),
        token_count=int((query_ids >= 0).sum()),
        work=count_dot_attention_work(pair_count, D, row.backward),
        create_compiled_baseline=(lambda compile: create_flex_baseline(compile, **arguments)) if has_flex else None,
    )


@parametrize_rows(
    *(target_row for row in OPTION_ROWS for target_row in create_target_rows(row)),
    *create_gpu_rows("bias", "B1 H16 K16 N8192 D64 R128 L128", 4, create_gpu_target(2), options={"bias": True}),
    *create_wide_rows("B2 H6 K2 N640 D48 R80 L20", options=COMBINED),
)
def test_attention_options(row, compare_with_reference):
    compare_with_reference(create_problem(row, make_arguments(row), run_blocked_attention))


DECODING = {"backward": False, "options": {"causal": True}}


@parametrize_rows(
    Row("grouped", "B1 H32 K8 N8192 D128 R8192", **DECODING),
    Row("grouped-bfloat16", "B1 H32 K8 N8192 D128 R8192", torch.bfloat16, **DECODING),
    Row("window", "B4 H32 K8 N4096 D128 R512", **DECODING),
    Row("one-key-head", "B1 H4 K1 N8192 D256 R8192", **DECODING),
    Row("ungrouped", "B4 H12 K12 N1024 D64 R1024", ragged=True, **DECODING),
    *create_wide_rows("B2 H6 K2 N700 D48 R7000", **DECODING),
)
def test_attention_decoding(row, compare_with_reference):
    arguments = make_arguments(row, query_count=1)
    if row.ragged:
        arguments["key_mask"] = arguments["key_mask"].flip(1)  # prompts are padded on the left
    compare_with_reference(create_problem(row, arguments, run_decoding_attention))
