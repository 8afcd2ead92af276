"""The API reference is current, and its docstrings describe every parameter."""

import re

import pytest

from docs import generate_api

pytestmark = pytest.mark.slow


def test_page_matches_the_docstrings():
    assert generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == generate_api.render_page(), "run make docs"


def test_docstrings_name_every_parameter():
    """A class may leave a parameter to the docstring of a base class."""
    sections, missing = generate_api.load_public_definitions(), []
    del sections["Base classes"]
    for definition in (definition for definitions in sections.values() for definition in definitions):
        assert definition.__doc__, f"{definition.__name__} has no docstring"
        text = "\n".join(owner.__doc__ or "" for owner in getattr(definition, "__mro__", [definition]))
        names = [parameter.name for parameter in generate_api.list_parameters(definition)]
        missing += [f"{definition.__name__}({name})" for name in names if not re.search(rf"\b{name}\b", text)]
    assert not missing
