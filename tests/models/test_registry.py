"""The extension points: the architecture registry, checkpoint converters and position modules."""

import importlib
import json
import pkgutil

import pytest
import torch
from torch.testing import assert_close

from summ_ops import models
from summ_ops.models import ARCHITECTURES, Bart, BartConfig, Model, load_model
from summ_ops.models.serialization.bart_converter import BartConverter
from summ_ops.models.serialization.converters import CONVERTERS, find_architecture, register_converter
from tests.support.transformer_factories import BART_FIELDS, make_seq2seq_batch, randomize_weights


class NoPositions(torch.nn.Module):
    def forward(self, embedded, positions=None):
        return embedded


class CustomConverter(BartConverter):
    model_type = "custom"
    hf_class_name = "CustomForConditionalGeneration"


class CustomBart(Bart):
    architecture = "custom-bart"

    def _build_positions(self):
        return NoPositions()


def test_every_model_file_is_registered_and_exported():
    model_classes = set()
    for module_info in pkgutil.iter_modules(models.__path__, "summ_ops.models."):
        module = importlib.import_module(module_info.name)
        assert set(getattr(module, "__all__", ())) <= set(models.__all__)
        classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Model)]
        model_classes |= {value for value in classes if hasattr(value, "architecture")}
    assert not [name for name in models.__all__ if name.startswith("_")]
    assert model_classes == set(ARCHITECTURES.values())
    assert {model_class.config_class.__name__ for model_class in model_classes} <= set(models.__all__)


@pytest.mark.parametrize(
    ("model_type", "hf_class_names", "expected"),
    [
        ("bart", [], "bart"),
        ("bart", ["BartModel"], "bart"),
        ("bart", ["BartForQuestionAnswering"], "bart-spans"),
        ("gpt2", ["BartForQuestionAnswering"], None),
    ],
)
def test_architecture_is_selected_by_model_type_and_class_name(model_type, hf_class_names, expected):
    assert find_architecture(model_type, hf_class_names) == expected


def test_new_family_uses_its_converter_and_position_module(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, CustomBart.architecture, CustomBart)
    monkeypatch.setitem(CONVERTERS, CustomBart.architecture, None)  # so that the entry is removed after the test
    register_converter(CustomConverter())(CustomBart)
    model, inputs = randomize_weights(CustomBart(BartConfig(**BART_FIELDS))), make_seq2seq_batch((7,))
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)

    assert json.loads((tmp_path / "config.json").read_bytes())["model_type"] == "custom"
    assert type(loaded) is CustomBart
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any("positions" in name for name in loaded.state_dict())
    # Without positions, the order of the source tokens has no effect.
    assert_close(loaded(inputs["input_ids"].flip(1), labels=inputs["labels"]).loss, model(**inputs).loss)
    assert loaded.generate(inputs["input_ids"], min_new_tokens=2, max_new_tokens=2).shape == (1, 3)
