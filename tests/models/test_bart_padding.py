"""The BART family gives the same results for either padding side."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.model_factories import HEAD_MODELS, make_batch, make_model

GENERATORS = ("bart", "translator", "language-model", "two-streams", "mbart", "pegasus", "led", "t5")
LENGTHS = (3, 11, 7)


def roll_rows(tensor, shifts, dim=0):
    return torch.stack([row.roll(shift, dim) for row, shift in zip(tensor, shifts, strict=True)])


def pad_on_the_left(inputs):
    shifts = (~inputs["attention_mask"]).sum(1).tolist()
    return inputs | {name: roll_rows(inputs[name], shifts) for name in ("input_ids", "attention_mask")}, shifts


@pytest.mark.parametrize("name", GENERATORS)
def test_left_padding_gives_the_right_padded_result(name, device):
    model = make_model(name, device)
    inputs, sources = make_batch(model, LENGTHS), make_batch(model, LENGTHS, labels=False)
    assert_close(model(**pad_on_the_left(inputs)[0]).loss, model(**inputs).loss)
    options = {"num_beams": 2, "max_new_tokens": 3, "return_dict_in_generate": True}
    assert_close(model.generate(**pad_on_the_left(sources)[0], **options), model.generate(**sources, **options))


@pytest.mark.parametrize("name", HEAD_MODELS)
def test_left_padding_only_shifts_the_logits_of_a_head(name, device):
    model = make_model(name, device)
    inputs = make_batch(model, LENGTHS, labels=False)
    inputs["input_ids"][range(len(LENGTHS)), [length - 1 for length in LENGTHS]] = model.config.eos_token_id
    left_padded, shifts = pad_on_the_left(inputs)
    expected = model(**inputs).logits
    if name != "bart-classifier":
        expected = roll_rows(expected, shifts, dim=int(name == "bart-spans"))
    assert_close(model(**left_padded).logits, expected)
