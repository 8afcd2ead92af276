"""The runs that `test_distributed` compares between one process and two."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from summ_ops.nn import two_stream_attention
from summ_ops.recipes import checkpoint
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train
from summ_ops.recipes.training.train_step import TrainStep

# Targets of 2 and 10 tokens, and a last batch of one row, which leaves a process with none.
PAIRS = [
    (source, "a" if row % 2 else f"{target} {target}"[:45]) for row, (source, target) in enumerate(generate_pairs(11))
]
# Adam would turn the rounding in a gradient that should be zero into a full step.
COMMON = {"batch_size": 5, "hidden_size": 8, "optimizer": "adagrad", "learning_rate": 0.1, "schedule": "constant"}
WORDS, SUBWORDS = {"dropout": 0.0, "embedding_size": 6}, {"dropout": 0.0, "layers": 2, "vocab_size": 280}
MODEL_OPTIONS = {
    "pointer-generator": WORDS | {"pass_tokens": 50},
    "copynet": WORDS,
    "ms-pointer": WORDS,
    "pointer-network": {},
    "bart": SUBWORDS | {"pass_tokens": 150, "gradient_checkpointing": True},
    "top-down": SUBWORDS | {"pooling": "adaptive"},
    "bidirectional-lstm": SUBWORDS,
    "bidirectional-transformer": SUBWORDS,
}


@mock.patch.object(two_stream_attention, "_PARTNER_DROPOUT", 0.0)
def train_all_architectures(directory, **options):
    for name, model_options in MODEL_OPTIONS.items():
        pairs = PAIRS
        if name == "ms-pointer":  # one process may have no knowledge at all
            pairs = [(*pair, "a" * (row == 0)) for row, pair in enumerate(PAIRS)]
        elif name == "pointer-network":
            pairs = [("0 0 1 0 0 1" + f" .2 .{row + 1}" * (1 + row % 3), "1 2 3 1") for row in range(7)]
        run_options = {"valid": pairs[:6], "device": "cpu", "warmup_steps": 0} | COMMON | model_options | options
        train(name, pairs, directory / name, limits=Limits(max_steps=3), **run_options)
        if name in ("pointer-generator", "bart"):
            train(name, pairs, directory / name, limits=Limits(max_steps=5), resume=True, **run_options)
    # The coverage weight has no saved optimizer state when its stage begins.
    run_options = {"valid": PAIRS[:6], "device": "cpu", "coverage_steps": 2} | COMMON | WORDS | options
    train("pointer-generator", PAIRS, directory / "coverage", limits=Limits(max_steps=4), **run_options)


def run_worker(directory):
    sharded, errors = set(), []

    def record_sharding(train_step, *arguments, train_batch=TrainStep.train_batch):
        sharded.add(hasattr(next(train_step.model.parameters()), "to_local"))
        return train_batch(train_step, *arguments)

    with mock.patch.object(TrainStep, "train_batch", record_sharding):
        train_all_architectures(directory / "replicated")
        train_all_architectures(directory / "sharded", shard=True)

    def fail_after_first_step(*arguments, record=None, save=checkpoint.save_checkpoint):
        if record is None:  # the trainer passes it by position, and `share_stage` by keyword
            raise OSError("disk full")
        save(*arguments, record=record)

    with mock.patch.object(checkpoint, "save_checkpoint", fail_after_first_step):
        for output_directory in (directory / "full", directory / "sharded" / "bart"):
            try:
                train("seq2seq", PAIRS, output_directory, limits=Limits(max_steps=1), hidden_size=8, device="cpu")
            except (OSError, ValueError) as error:
                errors.append(f"{type(error).__name__}: {error}")
    (directory / f"rank-{os.environ['RANK']}.json").write_text(
        json.dumps({"sharded": sorted(sharded), "errors": errors})
    )


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]))
