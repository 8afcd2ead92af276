"""Writes docs/reference/python-api.md from the docstrings. `make docs` runs this, and a test checks the result."""

import importlib
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

OUTPUT_PATH = Path(__file__).parent / "reference" / "python-api.md"
# Each module's public names. None selects its `__all__`.
PUBLIC_NAMES = {
    "summ_ops": None,
    "summ_ops.nn": None,
    "summ_ops.nn.padding": ["declare_valid_count"],
    "summ_ops.decoding": None,
    "summ_ops.models": None,
    "summ_ops.models.stepping": ["RecurrentDecoder", "CachedDecoder"],
    "summ_ops.integrations": None,
    "summ_ops.recipes": None,
    "summ_ops.recipes.training": ["train"],
    "summ_ops.recipes.settings": ["Limits"],
    "summ_ops.recipes.checkpoint": ["holds_a_run"],
    "summ_ops.recipes.cli": ["run"],
    "summ_ops.recipes.subwords": ["SubwordTokenizer"],
    "summ_ops.recipes.noise": [
        "SentencePermutation",
        "TokenMasking",
        "TokenDeletion",
        "TextInfilling",
        "DocumentRotation",
        "Vocabulary",
    ],
    "summ_ops.recipes.importance": ["importance_labels"],
    "summ_ops.recipes.demo.copying": ["generate_pairs"],
}
INTRODUCTION = """\
# Python API

This page lists every public class and function. `make docs` generates it from the docstrings. [Ops](ops.md) defines
the letters in the shapes. Inherited methods and config fields are listed under the base class that defines them.
"""

type Definition = Callable[..., Any]


def list_base_classes(definition: Definition) -> list[type]:
    """The base classes that belong to this package and have documentation of their own, nearest first."""
    bases = definition.__mro__[1:] if inspect.isclass(definition) else ()
    return [base for base in bases if base.__module__.startswith("summ_ops") and (base.__doc__ or list_methods(base))]


def list_methods(owner: type) -> list[Definition]:
    """The public methods that `owner` itself defines and documents."""
    methods = [getattr(owner, name) for name in vars(owner) if not name.startswith("_") or name == "__call__"]
    return [method for method in methods if callable(method) and not inspect.isclass(method) and method.__doc__]


def load_public_definitions() -> dict[str, list[Definition]]:
    """Each section's classes and functions. The last section has the base classes that no module exports."""
    sections = {}
    for path, names in PUBLIC_NAMES.items():
        module = importlib.import_module(path)
        sections[f"`{path}`"] = list(filter(callable, (getattr(module, name) for name in names or module.__all__)))
    exported = [definition for definitions in sections.values() for definition in definitions]
    bases = {base for definition in exported for base in list_base_classes(definition)}.difference(exported)
    return sections | {"Base classes": sorted(bases, key=lambda base: base.__name__)}


def list_parameters(definition: Definition) -> list[inspect.Parameter]:
    """Omits the annotations, whose text differs between versions of Python and torch."""
    is_protocol = Protocol in getattr(definition, "__bases__", ())
    parameters = () if is_protocol else inspect.signature(definition).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def format_entry(definition: Definition, heading: str) -> str:
    signature = f"{definition.__name__}{inspect.Signature(list_parameters(definition))}"
    lines = textwrap.fill(signature, 116, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    docstring = textwrap.indent(inspect.cleandoc(definition.__doc__ or ""), "    ")
    links = ", ".join(f"[`{base.__name__}`](#{base.__name__.lower()})" for base in list_base_classes(definition))
    inheritance = f"Inherits from {links}.\n\n" if links else ""
    return f"{heading}\n\n{inheritance}```text\n{lines}\n\n{docstring}\n```\n"


def render_page() -> str:
    entries = [INTRODUCTION]
    for title, definitions in load_public_definitions().items():
        entries.append(f"## {title}\n")
        for definition in definitions:
            entries.append(format_entry(definition, f"### `{definition.__name__}`"))
            for method in list_methods(definition) if inspect.isclass(definition) else ():
                entries.append(format_entry(method, f"#### `{definition.__name__}.{method.__name__}`"))
    return "\n".join(entries)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
