"""A resumable training run. After any interruption, the same command continues from the last checkpoint.

python examples/long_run.py OUT [--steps N]
torchrun --nproc-per-node 2 examples/long_run.py OUT [--shard]
"""

import argparse
from pathlib import Path

from summ_ops.recipes.checkpoint import holds_a_run
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=1_000)
parser.add_argument("--shard", action="store_true")
arguments = parser.parse_args()

pairs = generate_pairs(5_000)  # any iterable of (source, target) works, even one larger than memory
train(
    "pointer-generator",
    pairs[200:],
    arguments.out,
    valid=pairs[:200],
    resume=holds_a_run(arguments.out),
    limits=Limits(max_steps=arguments.steps),
    coverage_steps=max(arguments.steps // 10, 1),
    batch_tokens=1_000,
    mixed_precision="bf16",
    shard=arguments.shard,
)
