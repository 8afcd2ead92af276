import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from summ_ops.models import PointerGenerator, Seq2Seq
from summ_ops.nn import AttentionDecoder
from tests.support import formulas, inputs
from tests.support.accuracy import run_forward_backward
from tests.support.operator_recorder import OperatorRecorder

SUBMODULES = ["feed", "lstm_cell", "lstm_cell.gates", "attention", "attention.query_projection"]
LINEAR_LAYERS = {"feed": "feed", "gate": "lstm_cell.gates", "query": "attention.query_projection"}


@pytest.fixture
def layer(device):
    layer = AttentionDecoder(5, 7, 10, 12, coverage=True).to(device)
    nn.init.normal_(layer.attention.coverage_weight)
    return layer


@pytest.fixture
def arguments(device):
    arguments = inputs.attention_decoder(device, K=2)
    names = "embedded", "hidden", "cell", "context", "coverage", "source_mask", "target_lengths"
    return {name: arguments[name] for name in names} | {"source": arguments["values"]}


def compute_results(layer, arguments):
    """The outputs and the inputs' gradients, and whether the fused op ran."""
    with OperatorRecorder() as recorder:
        results = run_forward_backward(layer, arguments)
    return results, any(operator.name() == "summ_ops::attention_decoder" for operator, _ in recorder.calls)


def test_matches_the_formula(layer, arguments):
    def run_formula(source, **rest):
        for prefix, name in LINEAR_LAYERS.items():
            rest |= {f"{prefix}_{suffix}": tensor for suffix, tensor in layer.get_submodule(name).named_parameters()}
        weights = dict(layer.attention.named_parameters(recurse=False))
        keys = source @ layer.attention.key_projection.weight.T
        return formulas.attention_decoder(keys=keys, values=source, **weights, **rest)

    assert_close(compute_results(layer, arguments), (run_forward_backward(run_formula, arguments), True))


@pytest.mark.parametrize("name", SUBMODULES)
@pytest.mark.parametrize("hook_type", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_runs_at_every_step_and_changes_no_result(layer, arguments, name, hook_type):
    hooked, calls = copy.deepcopy(layer), []
    getattr(hooked.get_submodule(name), f"register_{hook_type}")(lambda *_: calls.append(None))
    assert_close(compute_results(hooked, arguments), (run_forward_backward(layer, arguments), False))
    assert len(calls) == arguments["embedded"].shape[1]
    assert_close(*([parameter.grad for parameter in module.parameters()] for module in (hooked, layer)))


def test_the_step_loop_ignores_nan_in_a_row_of_length_zero(layer, arguments):
    layer.feed.register_forward_hook(lambda *_: None)
    arguments["target_lengths"][1] = 0
    for name in ("embedded", "hidden", "cell", "context"):
        arguments[name][1] = torch.nan
    run_forward_backward(layer, arguments)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_the_step_loop_validates_target_lengths(layer, arguments):
    layer.feed.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="target_lengths must have shape"):
        layer(**arguments | {"target_lengths": arguments["target_lengths"][:1]})


def test_a_global_hook_sees_the_submodules(layer, arguments):
    modules = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: modules.append(module)):
        layer(**arguments)
    assert modules.count(layer.feed) == arguments["embedded"].shape[1]


class LowRankAdapter(nn.Module):
    """Like a PEFT adapter, it exposes the base layer's weight."""

    def __init__(self, base):
        super().__init__()
        self.base, self.in_features = base, base.in_features
        self.update = torch.randn_like(base.weight[:, :1]) @ torch.randn_like(base.weight[:1]) / 10

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, rows):
        return self.base(rows) + rows @ self.update.T


@pytest.mark.parametrize("name", LINEAR_LAYERS.values())
@pytest.mark.parametrize("replace_forward", [False, True])
def test_an_adapter_equals_its_merged_weight(layer, arguments, name, replace_forward):
    adapted, adapter = copy.deepcopy(layer), LowRankAdapter(copy.deepcopy(layer.get_submodule(name)))
    if replace_forward:
        adapted.get_submodule(name).forward = adapter.forward
    else:
        adapted.set_submodule(name, adapter)
    layer.get_submodule(name).weight.detach().add_(adapter.update)
    assert_close(run_forward_backward(adapted, arguments), run_forward_backward(layer, arguments), rtol=1e-5, atol=1e-5)


def test_a_parametrized_weight_stays_fused(layer, arguments):
    expected = run_forward_backward(layer, arguments)
    parametrizations.weight_norm(layer.feed)
    assert_close(compute_results(layer, arguments), (expected, True))


def test_a_layer_without_a_bias(layer, arguments):
    layer.feed.bias.detach().zero_()
    expected = run_forward_backward(layer, arguments)
    layer.feed.bias = None
    assert_close(run_forward_backward(layer, arguments), expected)


@pytest.mark.parametrize("model_class", [PointerGenerator, Seq2Seq])
def test_a_models_loss_skips_only_the_steps_after_its_last_label(model_class, device):
    model = model_class(model_class.config_class(vocab_size=30, embedding_size=6, hidden_size=5)).to(device)
    input_ids, previous = torch.randint(4, 30, (3, 7), device=device), torch.randint(4, 30, (3, 4), device=device)
    labels = torch.tensor([[5, -100, 6, -100], [-100] * 4, [-100, -100, -100, 7]], device=device)
    log_probs = model(input_ids, decoder_input_ids=previous).log_probs
    expected = nn.functional.nll_loss(log_probs.flatten(0, 1), labels.flatten())
    assert_close(model(input_ids, labels=labels, decoder_input_ids=previous).loss, expected)
