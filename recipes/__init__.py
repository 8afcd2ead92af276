"""Data loading, tokenization, training, inference, evaluation and the `summ-ops` command."""

# Deferred, so that `summ-ops --help` imports neither torch nor tokenizers.
__lazy_modules__ = [
    "summ_ops.recipes.data.collators",
    "summ_ops.recipes.inference.predictor",
    "summ_ops.recipes.inference.summarizer",
]

from summ_ops.recipes.data.collators import DenoisingCollator, ObjectiveCollator
from summ_ops.recipes.inference.predictor import ChunkSummary, Predictor, Summary
from summ_ops.recipes.inference.summarizer import Summarizer

__all__ = ["ChunkSummary", "DenoisingCollator", "ObjectiveCollator", "Predictor", "Summarizer", "Summary"]
