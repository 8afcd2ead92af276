"""The launch configurations that `make gpu-tune` tries, and the cases that it times them on."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest
import torch

from summ_ops.kernels.triton import tuning
from summ_ops.kernels.triton.plans import clear_plans
from tests.support.gpu import HAS_GPU

ARCHITECTURE = int("{}{}".format(*torch.cuda.get_device_capability())) if HAS_GPU else 90


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The candidates for one half-precision entry of tuning.json."""

    kernel: str
    width: int
    cases: list  # pairs of an op name and its sizes for `tests.support.inputs`
    configurations: list

    @property
    def entry_name(self):
        return tuning.format_entry_name(self.kernel, torch.float16, self.width)

    @contextlib.contextmanager
    def use_configuration(self, configuration):
        architecture = str(ARCHITECTURE)
        with mock.patch.dict(
            tuning.TABLE, {architecture: tuning.TABLE.get(architecture, {}) | {self.entry_name: configuration}}
        ):
            clear_plans()
            try:
                yield
            finally:
                clear_plans()


def expand_grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def list_pointer_attention_cases(**sizes):
    sizes = {"T": 100, "S": 400, "A": 512, "C": 512, "mask": None, "coverage": False} | sizes
    return [("pointer_attention", sizes | {"B": batch}) for batch in (16, 128)]


def list_attention_cases(width):
    sizes = {"B": 2, "H": 1024 // width, "N": 8192, "D": width}
    window = sizes | {"global_fraction": 0, "mask": None}
    return [
        ("window_attention", window | {"radius": 128}),
        ("window_attention", window | {"radius": 512}),
        ("segment_attention", sizes | {"M": 341, "mask": "ragged"}),
    ]


def list_attention_configs(inner_block_sizes, stages):
    """`wgmma` assigns 4 warps to each 64 rows."""
    configs = expand_grid(block_outer=(64, 128), block_inner=inner_block_sizes, stages=stages)
    return [config | {"warps": config["block_outer"] // 16, "registers": 255} for config in configs]


LOSS_CASES = [
    ("copy_loss", {"B": 16, "T": 100, "S": 400, "V": 50_000, "E": 256, "mask": None}),
    ("copy_loss", {"B": 8, "T": 128, "V": 50_265, "E": 1024, "mode": "vocabulary"}),
]
EXPONENTIATE_CONFIGS = expand_grid(BLOCK_N=(64, 128), BLOCK_E=(32, 64), num_warps=(4, 8), num_stages=(3, 4))
LOSS_GRADIENT_CONFIGS = expand_grid(BLOCK_E=(128, 256), BLOCK_L=(32, 64, 128), num_stages=(3, 4))
POINTER_CONFIGS = expand_grid(BLOCK_S=(16, 32, 64), BLOCK_A=(64, 128), num_warps=(4, 8))
SCAN_CONFIGS = expand_grid(BLOCK_S=(64, 128), BLOCK_A=(128, 256), num_warps=(16,))
SCAN_CONFIGS += expand_grid(BLOCK_S=(64, 128), BLOCK_A=(64, 128), num_warps=(32,), maxnreg=(64,))
INDEXED_CASES = [("indexed_attention", {"B": 32, "K": 4, "H": 16, "D": 64, "L": n, "P": 32 * n}) for n in (128, 1024)]
INDEXED_CONFIGS = expand_grid(BLOCK_L=(32, 64, 128), num_warps=(2, 4), num_stages=(2, 3))

# The kernels of the rows with targets come first, so that an interrupted run includes them.
SWEEPS = [
    Sweep("attend", 64, list_attention_cases(64), list_attention_configs((32, 64, 128), (2, 3, 4))),
    Sweep("grad_q", 64, list_attention_cases(64), list_attention_configs((32, 64, 128), (2, 3))),
    Sweep("grad_kv", 64, list_attention_cases(64), list_attention_configs((16, 32, 64), (2, 3))),
    Sweep("exponentiate", 0, LOSS_CASES, EXPONENTIATE_CONFIGS),
    Sweep("hidden_grad", 256, LOSS_CASES, LOSS_GRADIENT_CONFIGS),
    Sweep("weight_grad", 256, LOSS_CASES, LOSS_GRADIENT_CONFIGS),
    Sweep("scan", 128, list_pointer_attention_cases(), SCAN_CONFIGS),
    Sweep("query_grad", 0, list_pointer_attention_cases(), POINTER_CONFIGS),
    Sweep("keys_grad", 0, list_pointer_attention_cases(), POINTER_CONFIGS),
    Sweep("score_tiles", 0, list_pointer_attention_cases(T=1), POINTER_CONFIGS),
    Sweep("attend_indexed", 64, INDEXED_CASES, INDEXED_CONFIGS),
    Sweep("attend", 128, list_attention_cases(128), list_attention_configs((32, 64), (2, 3))),
    Sweep("grad_q", 128, list_attention_cases(128), list_attention_configs((32, 64), (2, 3))),
    Sweep("grad_kv", 128, list_attention_cases(128), list_attention_configs((16, 32), (2, 3))),
]


def format_label(sweep, configuration):
    return "-".join([sweep.kernel, str(sweep.width), *(f"{name}{value}" for name, value in configuration.items())])


# A dry run uses only the first configuration of each sweep.
parametrize_configurations = pytest.mark.parametrize(
    ("sweep", "configuration"),
    [
        pytest.param(sweep, configuration, id=format_label(sweep, configuration))
        for sweep in SWEEPS
        for configuration in sweep.configurations[: None if HAS_GPU else 1]
    ],
)
