"""`torch.onnx.export` of every op and layer, run at other sizes than the exported ones."""

import importlib.util

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import summ_ops
from summ_ops import nn
from tests.support.inputs import make_source_mask
from tests.support.op_cases import OP_CASES, list_outputs

pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::FutureWarning")]


class Wrapper(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, tensors):
        return self.function(**tensors) if self.layer is None else self.function(self.layer, **tensors)


def run_onnx(program, tensors):
    """Yields the outputs of onnx's evaluator, and of onnxruntime if it is installed."""
    from onnx.reference import ReferenceEvaluator

    model = program.model_proto
    feeds = {value.name: tensor.numpy() for value, tensor in zip(model.graph.input, tensors, strict=True)}
    sessions = [ReferenceEvaluator(model)]
    if importlib.util.find_spec("onnxruntime"):
        from onnxruntime import InferenceSession

        sessions.append(InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]))
    for session in sessions:
        yield [torch.tensor(output) for output in session.run(None, feeds)]


def assert_exports(module, example, other, compute_expected):
    """Exports with every dimension dynamic that differs between the tensors `example` and `other`."""
    shapes = {
        name: {dim: Dim.DYNAMIC for dim, size in enumerate(tensor.shape) if size != other[name].shape[dim]}
        for name, tensor in example.items()
    }
    program = torch.onnx.export(module.eval(), (), kwargs={"tensors": example}, dynamic_shapes=[shapes], verbose=False)
    for tensors in example, other:
        expected = [tensor for tensor in tree_leaves(compute_expected(tensors)) if tensor is not None]
        for outputs in run_onnx(program, tensors.values()):
            assert_close(outputs, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


OTHER_SIZES = {
    "window": {"B": 2, "N": 150},
    "window-options": {"B": 2, "N": 150, "Nq": 70},
    "window-packed": {"lengths": (3, 70, 1, 2)},
    "segment": {"B": 1, "N": 70, "M": 3},
    "pool": {"B": 2, "N": 5},
    "lstm": {"B": 2, "T": 9},
    "indexed": {"B": 2, "L": 5, "P": 9},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name != "window-options")) for name in OP_CASES]
)
def test_an_op_matches_its_formula(name):
    case = OP_CASES[name]
    example, options = case.make_inputs()
    other, _ = case.make_inputs(**OTHER_SIZES.get(name, {"B": 2, "T": 7, "S": 6}))

    def compute_exact(tensors):
        tensors = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
        return list_outputs(case.formula(**tensors, **options))

    assert_exports(Wrapper(lambda **tensors: case.op(**tensors, **options)), example, other, compute_exact)


def make_layer_inputs(rows, source_length, steps):
    return {
        "source": torch.randn(rows, source_length, 8),
        "mask": make_source_mask(rows, source_length, "holes"),
        "target": torch.randn(rows, steps, 8),
        "state": torch.randn(rows, 8),
        "source_ids": torch.randint(12, (rows, source_length)),
        "target_ids": torch.randint(10, (rows, steps)),
        "scores": torch.randn(rows, steps, source_length),
    }


LAYERS = {
    "AttentionDecoder": (
        lambda: nn.AttentionDecoder(8, 8, 8, 6, coverage=True),
        lambda layer, target, source, state, mask: layer(target, source, state, state, source_mask=mask),
    ),
    "AttentionDecoder-step": (
        lambda: nn.AttentionDecoder(8, 8, 8, 6),
        lambda layer, source, state: layer(state[:, None], source, state, state, context=state),
    ),
    "BidirectionalGRU": (lambda: nn.BidirectionalGRU(8, 5), lambda layer, source, mask: layer(source, mask)),
    "BidirectionalLSTM": (lambda: nn.BidirectionalLSTM(8, 5), lambda layer, source, mask: layer(source, mask)),
    "CopyHead": (
        lambda: nn.CopyHead(8, 10),
        lambda layer, target, scores, source_ids, target_ids: layer(target, scores, source_ids, target_ids),
    ),
    "CopyHead-log_probs": (
        lambda: nn.CopyHead(8, 10, gated=False),
        lambda layer, target, scores, source_ids, mask: layer.log_probs(target, scores, source_ids, source_mask=mask),
    ),
    "GRUCell": (lambda: nn.GRUCell(8, 8), lambda layer, state: layer(state, state)),
    "LSTM": (lambda: nn.LSTM(8, 8), lambda layer, source, state: layer(source, state, state)),
    "LSTMCell": (lambda: nn.LSTMCell(8, 8), lambda layer, state: layer(state, state, state)),
    "Linear": (lambda: torch.nn.Sequential(nn.Linear(8, 8192), nn.Dropout()), lambda layer, state: layer(state)),
    "PointerAttention": (
        lambda: nn.PointerAttention(8, 8, 6, coverage=True),
        lambda layer, target, source, mask: layer(target, source, source_mask=mask),
    ),
    "PointerAttention-step": (lambda: nn.PointerAttention(8, 8, 6), lambda layer, state, source: layer(state, source)),
    "SegmentAttention": (
        lambda: nn.SegmentAttention(8, 2),
        lambda layer, target, source, mask: layer(target, source, segment_mask=mask),
    ),
    "SegmentPool": (lambda: nn.SegmentPool(4, 3), lambda layer, source, mask: layer(source, mask=mask)),
    "SynchronousAttention": (lambda: nn.SynchronousAttention(8, 2), lambda layer, source: layer(source)),
    "TwoStreamAttention": (lambda: nn.TwoStreamAttention(8, 2), lambda layer, source: layer(source)),
    "WindowAttention": (
        lambda: nn.WindowAttention(8, 2, radius=2),
        lambda layer, source, mask: layer(source, mask=mask),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_eager(name):
    make_layer, call = LAYERS[name]
    names = call.__code__.co_varnames[1 : call.__code__.co_argcount]
    example, other = ({name: make_layer_inputs(*sizes)[name] for name in names} for sizes in [(3, 11, 4), (2, 90, 7)])
    module = Wrapper(call, make_layer())
    assert_exports(module, example, other, torch.no_grad()(module))


@pytest.mark.thorough
def test_a_recurrent_layer_keeps_dynamic_lengths_without_a_fused_kernel():
    with summ_ops.backend("reference"):
        test_a_layer_matches_eager("BidirectionalLSTM")


@pytest.mark.thorough
def test_an_exported_program_keeps_the_operator_and_converts():
    layer, tokens = nn.WindowAttention(8, 2, radius=2).eval(), torch.randn(2, 9, 8)
    exported = torch.export.export(layer, (tokens,))
    for outputs in run_onnx(torch.onnx.export(exported, verbose=False), [tokens]):
        assert_close(outputs, [layer(tokens)])
    assert "summ_ops.attention" in exported.run_decompositions().graph_module.code


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_dropout_in_training_mode():
    ones = torch.ones(50, 40)
    for (output,) in run_onnx(torch.onnx.export(nn.Dropout(0.75), (ones,), verbose=False), [ones]):
        assert set(output.unique().tolist()) == {0, 4}
        assert 0.7 < (output == 0).float().mean() < 0.8
