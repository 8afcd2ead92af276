import functools

import pytest
import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    DEVICE,
    EndToEndCase,
    Row,
    create_gpu_rows,
    create_gpu_target,
    create_wide_model_rows,
    parametrize_rows,
)
from benchmarks.harness.comparisons import assert_same_loss, prepare_model
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import shapes
from summ_ops.models import Bart, BartConfig

transformers = pytest.importorskip("transformers")
LARGE, BASE, SMALL = "L12 E1024 H16 V50265", "L6 E768 H12 V50265", "L3 E256 H4 V8000"


def create_model(row, implementation, directory):
    """Both libraries get the same random weights."""
    with torch.device(DEVICE):
        model = Bart(BartConfig(**shapes.get_config_fields(row)))
    if implementation != "ours":
        model.save_pretrained(directory)
        model = transformers.BartForConditionalGeneration.from_pretrained(directory)
    return prepare_model(row, model)


def make_sources(row):
    B, S, V = row.get_sizes("BSV")
    mask = inputs.make_length_mask(B, S, row.ragged)
    input_ids = inputs.make_source_ids(B, S, V, mask, extended=False)
    return input_ids, (input_ids != 1).sum(1).tolist()


@parametrize_rows(
    Row("base", f"B2 S1024 T128 {BASE}", slow=True),
    Row("ragged", f"B16 S256 T32 {SMALL}", ragged=True),
    *create_wide_model_rows(shapes.WIDE_SHAPE),
    implementations=("ours", "transformers"),
)
def test_bart(row, implementation, compare_end_to_end, tmp_path):
    """A training step's forward and backward, with the default dropout."""
    (input_ids, lengths), (T, V) = make_sources(row), row.get_sizes("TV")
    labels = inputs.make_target_ids(input_ids, T, V, row.ragged)
    target_lengths = (labels != inputs.IGNORE_INDEX).sum(1).tolist()
    model = create_model(row, implementation, tmp_path)
    run_model = shapes.create_training_call(model, input_ids, labels)

    config = model.config
    pair_count = sum(t * (t + 1) // 2 + t * s for t, s in zip(target_lengths, lengths, strict=True))
    work = shapes.count_source_work(config, lengths, True)
    work += shapes.count_attention_work(config, pair_count, True) * config.decoder_layers
    work += count_linear_work(sum(target_lengths), shapes.count_step_weights(config), True)
    case = EndToEndCase(
        run_model, functools.partial(assert_same_loss, row.dtype), sum(target_lengths), lambda _: [(work, 0)]
    )
    compare_end_to_end(case)


@parametrize_rows(
    Row("small", f"B3 K4 S200 T40 {SMALL}", ragged=True, backward=False),
    Row("greedy", f"B1 K1 S100 T30 {BASE}", backward=False, slow=True),
    *create_gpu_rows("large", f"B32 K4 S512 T64 {LARGE}", 128, create_gpu_target(12), backward=False, gpu_only=True),
    *create_wide_model_rows(f"K4 {shapes.WIDE_SHAPE}", backward=False),
    implementations=("ours", "transformers"),
)
def test_bart_search(row, implementation, compare_end_to_end, tmp_path):
    """Random weights, and a fixed length."""
    (input_ids, lengths), (B, K, T) = make_sources(row), row.get_sizes("BKT")
    model, input_ids = create_model(row, implementation, tmp_path).eval(), input_ids.to(DEVICE)
    options = {"num_beams": K, "min_new_tokens": T, "max_new_tokens": T}

    def run_model():
        return model.generate(input_ids, attention_mask=input_ids != 1, **options).tolist()

    def assert_same_result(actual, expected):
        assert [len(ids) for ids in actual] == [len(ids) for ids in expected]
        assert actual == expected or row.dtype != torch.float32  # in half precision, rounding breaks near ties

    phases = shapes.list_search_phases(model.config, lengths, [T] * B, K, row.dtype)
    compare_end_to_end(EndToEndCase(run_model, assert_same_result, B * T, lambda _: phases))
