"""A random model with the sizes of led-base-16384, against transformers. The first token is global."""

import functools

import pytest
import torch

from benchmarks.harness.cases import DEVICE, EndToEndCase, Row, Target, parametrize_rows
from benchmarks.harness.comparisons import assert_same_loss
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import shapes
from summ_ops.models import LED, LEDConfig

transformers = pytest.importorskip("transformers")
BASE = "N16384 R512 L6 E768 H12 V50265"
TARGET = Target(speedup=3, memory=1 / 2)
IMPLEMENTATIONS = "ours", "transformers"


@pytest.fixture
def model(row, implementation, tmp_path):
    model = LED(LEDConfig(**shapes.get_config_fields(row), attention_window=2 * row.get_sizes("R")[0]))
    if implementation == "transformers":
        model.save_pretrained(tmp_path)
        model = transformers.LEDForConditionalGeneration.from_pretrained(tmp_path)
    return model.to(DEVICE, row.dtype)


def sample_ids(row, length_letter):
    B, length, V = row.get_sizes(f"B{length_letter}V")
    return torch.randint(4, V, (B, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def build_source(row):
    input_ids = sample_ids(row, "N")
    mask = torch.ones_like(input_ids)
    return {"input_ids": input_ids, "attention_mask": mask, "global_attention_mask": (mask.cumsum(1) == 1).long()}


@parametrize_rows(
    Row("base", f"B1 K4 T128 {BASE}", backward=False, target=TARGET, slow=True), implementations=IMPLEMENTATIONS
)
def test_led_search(row, implementation, model, compare_end_to_end):
    """Beam search for exactly T tokens."""
    (B, N, K, T), source = row.get_sizes("BNKT"), build_source(row)
    options = {"num_beams": K, "min_new_tokens": T, "max_new_tokens": T, "return_dict_in_generate": True}
    options |= {"output_scores": True} if implementation == "transformers" else {}

    def run_search():
        """Returns the score, because a random model's hypotheses are nearly tied."""
        return model.generate(**source, **options).sequences_scores.tolist()

    def list_phases(_):
        return shapes.list_search_phases(model.config, [N] * B, [T] * B, K, row.dtype)

    compare_end_to_end(EndToEndCase(run_search, functools.partial(assert_same_loss, row.dtype), B * N, list_phases))


@parametrize_rows(Row("base", f"B1 T256 {BASE}", target=TARGET, slow=True), implementations=IMPLEMENTATIONS)
def test_led_training(row, model, compare_end_to_end):
    """Forward and backward with dropout. Both use activation checkpointing, as LED is trained at this length."""
    (B, N, T), batch = row.get_sizes("BNT"), build_source(row) | {"labels": sample_ids(row, "T")}
    model.gradient_checkpointing_enable()
    with torch.no_grad():
        loss = model.eval()(**batch).loss.item()

    def run_step():
        model.train()(**batch).loss.backward()
        model.zero_grad()
        return loss

    def list_phases(_):
        """The roofline excludes recomputation."""
        config = model.config
        work = count_linear_work(B * T, shapes.count_step_weights(config), True)
        work += shapes.count_attention_work(config, B * T * (N + T // 2), True) * config.decoder_layers
        return [(work + shapes.count_source_work(config, [N] * B, True), 0)]

    compare_end_to_end(EndToEndCase(run_step, functools.partial(assert_same_loss, row.dtype), B * N, list_phases))
