"""One rank of a 2 x 2 mesh, which compares every op on DTensors with the op on full tensors."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import summ_ops
from summ_ops.nn import PointerMemory
from tests.support.accuracy import make_leaf_tensors
from tests.support.op_cases import OP_CASES, compute_scalar, list_outputs


def check_placements(op, tensors, options, mesh, dims):
    """Shards each tensor with at least two dimensions on `dims`, and replicates the rest."""

    def distribute(tensor):
        placements = [Replicate() if dim is None or tensor.dim() <= max(dim, 1) else Shard(dim) for dim in dims]
        return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.requires_grad)

    tensors = make_leaf_tensors(tensors) if op is not summ_ops.indexed_attention else tensors
    sharded = {name: distribute(tensor) for name, tensor in tensors.items()}
    expected = list_outputs(op(**tensors, **options))
    actual = [output.full_tensor() for output in list_outputs(op(**sharded, **options))]
    assert_close(actual, expected)
    if expected[0].requires_grad:
        (compute_scalar(actual) + compute_scalar(expected)).backward()
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                assert_close(sharded[name].grad.full_tensor(), tensor.grad, rtol=1e-4, atol=1e-4)


def attend_one_step(query, keys, values, score_weight, **_):
    return PointerMemory(keys, values, score_weight).attend(query[:, 0])


def check_dropout(mesh):
    """Equal rows get different masks in different shards, and replicas get the same mask."""
    q = distribute_tensor(torch.randn(1, 1, 16, 4).expand(2, -1, -1, -1), mesh, [Shard(0), Replicate()])
    torch.manual_seed(dist.get_rank())
    outputs = [torch.empty(1, 1, 16, 4) for _ in range(4)]
    dist.all_gather(outputs, summ_ops.window_attention(q, q, q, 3, dropout_p=0.5).to_local())
    assert [torch.equal(outputs[0], output) for output in outputs] == [True, True, False, False]


def main(rank, store_path):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 4), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    for name, case in OP_CASES.items():
        for row_count, dims in (4, (0, 0)), (2, (0, 1)), (3, (0, None)), (2, (None, 2)):
            print(name, row_count, dims, flush=True)
            check_placements(case.op, *case.make_inputs(B=row_count), mesh, dims)
    tensors, _ = OP_CASES["pointer"].make_inputs(B=2, coverage=False, coverage_weight=False)
    check_placements(attend_one_step, tensors, {}, mesh, (0, None))
    check_dropout(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=4, start_method="fork")
