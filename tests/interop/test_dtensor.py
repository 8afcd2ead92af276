"""The ops on DTensors. A fake process group makes this process rank 1 of 2, for the cases with no communication."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import summ_ops
from tests.support.accuracy import make_leaf_tensors
from tests.support.op_cases import OP_CASES
from tests.support.process import ROOT


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def shard(tensor, mesh, dim):
    return DTensor.from_local(tensor.detach().chunk(2, dim)[1], mesh, [Shard(dim)]).requires_grad_()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "heads"])
def test_attention_stays_sharded(mesh, dim, is_compiled):
    case = OP_CASES["window-options"]
    tensors, options = case.make_inputs(B=2)
    tensors = make_leaf_tensors(tensors)
    sharded = tensors | {name: shard(tensors[name], mesh, dim) for name in "qkv"}
    sharded |= {
        name: DTensor.from_local(tensors[name].detach(), mesh, [Replicate()]) for name in ("relative_bias", "sinks")
    }
    op = torch.compile(case.op, fullgraph=True, backend="aot_eager") if is_compiled else case.op
    actual, expected = op(**sharded, **options), case.formula(**tensors, **options)
    assert actual.placements == (Shard(dim),)
    assert_close(actual.to_local(), expected.chunk(2, dim)[1])
    (actual.to_local().sin().sum() + expected.sin().sum()).backward()
    for name in "qkv":
        assert_close(sharded[name].grad.to_local(), tensors[name].grad.chunk(2, dim)[1])


def test_a_plain_activation_beside_a_dtensor_raises_with_the_name(mesh):
    hidden, weight = torch.randn(2, 3, 4), shard(torch.randn(6, 4), mesh, 0)
    with pytest.raises(TypeError, match="summ_ops::copy_loss: hidden must be a DTensor"):
        summ_ops.copy_loss(hidden, weight, None, None, None, torch.zeros(2, 3).long())


@pytest.mark.thorough
def test_every_op_under_any_placement_on_four_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.interop.dtensor_worker", str(tmp_path / "store")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
