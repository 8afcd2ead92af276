"""A transformers model with each patch of `summ_ops.integrations`, against the unpatched model."""

import functools

import pytest
import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, create_wide_model_rows, parametrize_rows
from benchmarks.harness.comparisons import assert_same_formula, assert_same_loss
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import shapes

transformers = pytest.importorskip("transformers")
integrations = pytest.importorskip("summ_ops.integrations")
IMPLEMENTATIONS = ("ours", "transformers")
TRAINING_ROWS = (
    Row("small", "B8 S256 T64 L3 E256 H4 V50265", ragged=True),
    *create_wide_model_rows(shapes.WIDE_SHAPE, compiled=False),
)


def create_model(row, **fields):
    config = transformers.BartConfig(**shapes.get_config_fields(row), **fields)
    return transformers.BartForConditionalGeneration(config).to(DEVICE, row.dtype)


def create_training_case(row, model, assert_same_result):
    """Forward and backward, with the default dropout."""
    B, S, T, V = row.get_sizes("BSTV")
    mask = inputs.make_length_mask(B, S, row.ragged)
    input_ids = inputs.make_source_ids(B, S, V, mask, extended=False)
    labels = inputs.make_target_ids(input_ids, T, V, row.ragged)
    run_model = shapes.create_training_call(model, input_ids, labels)

    token_count = int((labels != inputs.IGNORE_INDEX).sum())
    work = shapes.count_source_work(model.config, (input_ids != 1).sum(1).tolist(), True)
    work += count_linear_work(token_count, shapes.count_step_weights(model.config), True)
    return EndToEndCase(run_model, assert_same_result, token_count, lambda _: [(work, 0)])


@parametrize_rows(*TRAINING_ROWS, implementations=IMPLEMENTATIONS)
def test_hf_fused_loss(row, implementation, compare_end_to_end):
    model = create_model(row)
    model = integrations.use_fused_loss(model) if implementation == "ours" else model
    compare_end_to_end(create_training_case(row, model, functools.partial(assert_same_loss, row.dtype)))


@parametrize_rows(*TRAINING_ROWS, implementations=IMPLEMENTATIONS)
def test_hf_copy_head(row, implementation, compare_end_to_end):
    """The baseline has no copy head, so it does less work."""

    def assert_same_result(actual, expected):
        # An untrained copy head adds at most 0.019 to the loss.
        assert expected < actual * (1 + torch.finfo(row.dtype).eps) + 0.019

    model = create_model(row)
    with torch.random.fork_rng():  # both implementations must generate the same batch
        model = integrations.add_copy_head(model) if implementation == "ours" else model
    compare_end_to_end(create_training_case(row, model, assert_same_result))


@parametrize_rows(
    Row("small", "B1 N4096 R256 L3 E256 H4 V8000"),
    *create_wide_model_rows("B2 N384 R48 L2 E192 H4 V4000", ragged=False, compiled=False),
    implementations=IMPLEMENTATIONS,
)
def test_hf_window_encoder(row, implementation, compare_end_to_end):
    """Forward and backward. The baseline is timed with the faster full attention, and checked with a band mask."""
    B, N, R, V = row.get_sizes("BNRV")
    model, input_ids = create_model(row, max_position_embeddings=N), torch.randint(4, V, (B, N)).to(DEVICE)
    positions = torch.arange(N, device=DEVICE)
    band = (positions[:, None] - positions).abs() <= R
    encoder = (integrations.use_window_attention(model, R) if implementation == "ours" else model).get_encoder()
    with torch.no_grad():
        states = encoder.eval()(input_ids, None if implementation == "ours" else band.expand(B, 1, N, N))[0]

    def run_model():
        encoder.train()(input_ids)[0].backward(states)
        encoder.zero_grad()
        return states

    def assert_same_result(actual, expected):
        assert_same_formula({"states": actual}, {"states": expected.double()}, row.dtype)

    work = shapes.count_encoder_layer_work(model.config, B * N, B * int(band.sum()), True) * model.config.encoder_layers
    compare_end_to_end(EndToEndCase(run_model, assert_same_result, B * N, lambda _: [(work, 0)]))
