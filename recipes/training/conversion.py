"""Initializes a Top-Down Transformer from BART."""

from pathlib import Path
from typing import Any

import torch

from summ_ops.models import Bart, TopDown
from summ_ops.recipes import checkpoint
from summ_ops.recipes.training import run_directory
from summ_ops.recipes.utils.console import format_count, logger


def convert_to_top_down(model_source: str | Path, output_directory: Path, *, seed: int = 0, **fields: Any) -> None:
    """Writes the checkpoint of a Top-Down Transformer, with BART's tokenizer.

    Args:
        model_source: BART's checkpoint directory, or its name on the Hugging Face Hub.
        output_directory: A new or empty directory.
        seed: For the weights of the new layers.
        **fields: Fields of `TopDownConfig`.
    """
    run_directory.check_empty(output_directory)
    bart, tokenizer = checkpoint.load_initial_checkpoint(model_source)
    if not isinstance(bart, Bart):
        raise ValueError(f"{model_source} is a {bart.architecture} model; only a bart model converts to top-down")
    torch.manual_seed(seed)
    model = TopDown.from_bart(bart, **fields)
    with run_directory.lock_run_directory(output_directory, resume=False):
        checkpoint.save_checkpoint(output_directory, model, tokenizer)
    config, parameter_count = model.config, sum(parameter.numel() for parameter in model.parameters())
    logger.info(
        f"Wrote {output_directory}: {parameter_count:,} parameters in {config.encoder_layers - config.top_down_layers} "
        f"bottom-up, {config.segment_layers} segment and {config.top_down_layers} top-down layers, "
        f"for {format_count(config.max_source_positions, 'token')}. Train it before you use it on long documents."
    )
