"""A synthetic task that requires copying: news sentences about people and towns with random names."""

import random
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from summ_ops.recipes.inference.summarizer import Summarizer
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_PRESENT_TENSES = {"won": "wins", "lost": "loses", "opened": "opens", "cancelled": "cancels", "judged": "judges"}
_EVENTS = ["race", "festival", "contest", "regatta", "quiz"]
_DAYS = ["Monday", "Tuesday", "Friday", "Sunday"]
_SOURCE_TEMPLATES = [
    "On {day}, {person} {verb} the {event} in {town}, said {other}.",
    "{other} reports from {town} that {person} {verb} the {event} on {day}.",
    "In {town}, where {other} lives, {person} {verb} the {event}.",
    "{person}, a friend of {other}, {verb} the {event} in {town} on {day}.",
]
_STEP_COUNT = 300
SETTINGS: dict[str, Any] = {"embedding_size": 32, "hidden_size": 48, "dropout": 0.0, "learning_rate": 1e-2}


def _generate_unique_names(generator: random.Random) -> Iterator[str]:
    seen = set()
    while True:
        name = "".join(generator.choices(_SYLLABLES, k=3)).capitalize() + generator.choice("kxz")
        if name not in seen:
            seen.add(name)
            yield name


def generate_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Generates synthetic training data in which no name occurs in two pairs.

    Args:
        count: The number of pairs.
        seed: The random seed.

    Returns:
        Pairs of a sentence and its headline.
    """
    generator = random.Random(seed)
    names = _generate_unique_names(generator)
    pairs = []
    for _ in range(count):
        person, other, town = next(names), next(names), next(names)
        verb, event, day = (generator.choice(choices) for choices in (list(_PRESENT_TENSES), _EVENTS, _DAYS))
        template = generator.choice(_SOURCE_TEMPLATES)
        source = template.format(person=person, other=other, town=town, verb=verb, event=event, day=day)
        pairs.append((source, f"{person} {_PRESENT_TENSES[verb]} {event} in {town}"))
    return pairs


def show_copying(device: torch.device) -> None:
    pairs = generate_pairs(4_200)
    seen, unseen = pairs[:4_000], pairs[4_000:]
    print(f"\nTraining a small pointer-generator on {len(seen):,} generated sentences with made-up names", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        limits = Limits(max_steps=_STEP_COUNT, max_minutes=1)
        train("pointer-generator", seen, directory, limits=limits, device=device, **SETTINGS)
        summaries = Summarizer.from_pretrained(directory, device=device).summarize([source for source, _ in unseen])

    print("\nNew generated sentences, whose names the model has never seen:")
    for (source, _), summary in zip(unseen[:4], summaries, strict=False):
        print(f"  {source}\n    -> {summary.text}")
    correct_count = sum(summary.text == target for (_, target), summary in zip(unseen, summaries, strict=True))
    print(f"\n{correct_count} of {len(unseen)} such headlines are exact matches.")
    print("To train on your own text: summ-ops train pointer-generator FILE.jsonl --out MODEL")
