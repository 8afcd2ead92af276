"""`python -m summ_ops` is the `summ-ops` command, in the form that `torchrun -m` and `accelerate launch -m` take."""

from summ_ops.recipes.cli import main

main()
