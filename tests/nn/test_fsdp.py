"""FSDP2 frees a module's parameters after its forward. It does so on one rank too, unless it skips sharding."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import summ_ops
from summ_ops import nn
from tests.support.layer_factories import make_layer, make_layer_inputs

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


class StepLoop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.BidirectionalLSTM(4, 4)
        self.attention = nn.PointerAttention(128, 8, 5, coverage=True)
        self.cell = nn.LSTMCell(8, 128)  # large enough for `step_loop` to defer its gradient
        self.head = nn.CopyHead(128, 11)

    def forward(self, tokens, mask):
        memory = self.attention.prepare(self.encoder(tokens, mask)[0], mask)
        hidden, cell, coverage, steps = torch.ones(2, 128), torch.zeros(2, 128), None, []
        with nn.step_loop():
            for _ in range(3):
                context, _, scores, coverage, _ = self.attention(hidden, memory, coverage=coverage)
                hidden, cell = self.cell(context, hidden, cell)
                steps.append((hidden, scores))
        ids = torch.arange(14).view(2, 7) % 11
        return self.head(
            *(torch.stack(field, 1) for field in zip(*steps, strict=True)), ids, ids[:, :3], source_mask=mask
        )


def check_sharded_gradients(rank, world_size, store_path):
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=world_size)
    try:
        mesh = dist.init_device_mesh("cpu", (world_size,))
        for paths in (
            ["attention"],
            ["encoder.left_to_right", "attention", "cell", "head.vocabulary"],
            ["encoder", "head"],
        ):
            torch.manual_seed(0)
            expected, (inputs, _) = StepLoop(), make_layer_inputs("BidirectionalLSTM")
            model = copy.deepcopy(expected)
            for path in (*paths, ""):
                fully_shard(model.get_submodule(path), mesh=mesh)
            register_fsdp_forward_method(model.attention, "prepare")
            for module in model, expected, model, expected:  # the second pass accumulates
                module(*inputs).backward()
            actual = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
            assert_close(actual, {name: weight.grad for name, weight in expected.named_parameters()})

        layer = fully_shard(make_layer("LSTM", device="meta"), mesh=mesh).to_empty(device="cpu")
        layer.bias.detach().fill_(-77)
        layer.reset_parameters()
        assert_close(layer.bias.full_tensor(), make_layer("LSTM").bias)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_sharded_submodules_on_one_rank(tmp_path):
    check_sharded_gradients(0, 1, tmp_path / "store")


@pytest.mark.thorough
def test_sharded_submodules_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(check_sharded_gradients, (2, tmp_path / "store"), nprocs=2)


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("freed_before", ["forward", "backward"])
def test_freed_storage_is_rejected(backend, device, freed_before, offset):
    query, keys = torch.randn(2, 1, 4, device=device, requires_grad=True), torch.randn(2, 5, 4, device=device)
    score_weight = torch.randn(offset + 4, device=device)[offset:]
    scores = summ_ops.pointer_attention(query, keys, None, score_weight).scores
    score_weight.untyped_storage().resize_(0)
    run = (
        scores.sum().backward
        if freed_before == "backward"
        else lambda: summ_ops.pointer_attention(query, keys, None, score_weight)
    )
    with pytest.raises(RuntimeError, match=r"shape \[4\] whose storage has been freed"):
        run()
