import pytest

from summ_ops.models import ARCHITECTURES
from tests.support.initialization import assert_reset_equals_construction
from tests.support.model_factories import GENERATIVE_MODELS, HEAD_MODELS

CONFIGS = GENERATIVE_MODELS | HEAD_MODELS
CONFIGS["adaptive-top-down"] = "top-down", CONFIGS["top-down"][1] | {"pooling": "adaptive"}


def test_every_architecture_is_covered():
    assert {architecture for architecture, _ in CONFIGS.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CONFIGS)
def test_reset_parameters_equals_the_constructor(name, monkeypatch):
    architecture, fields = CONFIGS[name]
    model_class = ARCHITECTURES[architecture]
    assert_reset_equals_construction(lambda: model_class(model_class.config_class(**fields)), monkeypatch)
