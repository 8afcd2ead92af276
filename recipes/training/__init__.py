"""Training. `api` validates the options, `plan` and `stages` prepare each stage, and `trainer` runs it."""

from summ_ops.recipes.training.api import train

__all__ = ["train"]
