import copy
import math

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from summ_ops.nn import PointerAttention, PointerMemory
from tests.support import formulas, inputs
from tests.support.accuracy import assert_accurate, assert_identical

pytestmark = pytest.mark.cuda_kernel

B, S, Q, C, A = 3, 9, 5, 6, 7


class StepLoopDecoder(nn.Module):
    """A decoder with input feeding, as a user would write it."""

    def __init__(self, coverage=True):
        super().__init__()
        self.attention, self.feed = PointerAttention(Q, C, A, coverage=coverage), nn.Linear(C, Q)
        self.source, self.tokens = nn.Parameter(torch.randn(B, S, C)), nn.Parameter(torch.randn(4, B, Q))
        self.register_buffer("mask", inputs.make_source_mask(B, S, "holes"))
        if coverage:
            nn.init.normal_(self.attention.coverage_weight)

    def forward(self, wrap=lambda step: step):
        memory = self.attention.prepare(self.source, self.mask)
        return self.compute_loss(wrap(lambda query, coverage: tuple(self.attention(query, memory, coverage=coverage))))

    def compute_formula_loss(self):
        layer = self.attention
        source = layer.key_projection(self.source), self.source, layer.score_weight
        options = {"coverage_weight": layer.coverage_weight, "source_mask": self.mask}

        def run_formula_step(query, coverage):
            out = formulas.pointer_attention(
                layer.query_projection(query)[:, None], *source, coverage=coverage, **options
            )
            return out.context[:, 0], out.attention[:, 0], out.scores[:, 0], out.coverage, out.coverage_loss[:, 0]

        return self.compute_loss(run_formula_step)

    def compute_loss(self, step):
        context, coverage, loss = self.source.new_zeros(B, C), None, 0
        for token in self.tokens:
            context, attention, scores, coverage, coverage_loss = step(token + self.feed(context), coverage)
            loss = loss + coverage_loss.sum() + attention.square().sum() + scores.where(self.mask, 0).sin().sum()
        return loss + context[:, 0].sum()


def compute_results(module, loss, **options):
    leaves = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [loss, *torch.autograd.grad(loss, leaves, **options)]


@pytest.fixture
def loop(device):
    return StepLoopDecoder().to(device)


@pytest.mark.parametrize("coverage", [True, False])
def test_a_step_loop_matches_the_formula(backend, device, dtype, coverage):
    loop = StepLoopDecoder(coverage).to(device, dtype)
    float64_loop = copy.deepcopy(loop).double()
    for compared in zip(
        compute_results(loop, loop()),
        compute_results(loop, loop.compute_formula_loss()),
        compute_results(float64_loop, float64_loop.compute_formula_loss()),
        strict=True,
    ):
        assert_accurate(*compared, dtype)


def test_the_source_gradient_is_computed_once(loop):
    loss = loop()
    with profile(record_shapes=True) as profiler:
        loss.backward()
    calls = [event for event in profiler.events() if event.name.startswith("summ_ops::")]
    assert [call.input_shapes[0][1] for call in calls] == [1, 1, 1, 1, 4]
    assert not any(event.name == "aten::add_" and [B, S, A] in event.input_shapes for event in profiler.events())


def test_previous_backward_passes_leave_no_stale_records(loop):
    expected, loss = compute_results(loop, loop.compute_formula_loss()), loop()
    torch.autograd.grad(loss, loop.tokens, retain_graph=True)  # runs the steps, but never reaches the source
    torch.testing.assert_close(compute_results(loop, loss, retain_graph=True), expected)
    torch.testing.assert_close(compute_results(loop, loss), expected)


def test_checkpointed_steps(loop):
    loss = loop(lambda step: lambda *args: checkpoint(step, *args, use_reentrant=False))
    torch.testing.assert_close(compute_results(loop, loss), compute_results(loop, loop.compute_formula_loss()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loop(loop, reentrant):
    expected = compute_results(loop, loop.compute_formula_loss())[1:]
    checkpoint(lambda _: loop(), loop.tokens, use_reentrant=reentrant).backward()
    torch.testing.assert_close([parameter.grad for parameter in loop.parameters()], expected)


@pytest.mark.parametrize("trained", ["source", "tokens", "attention.score_weight", "attention.coverage_weight"])
def test_all_but_one_parameter_frozen(loop, trained):
    loop.requires_grad_(False).get_parameter(trained).requires_grad_()
    torch.testing.assert_close(compute_results(loop, loop()), compute_results(loop, loop.compute_formula_loss()))


@pytest.mark.slow
def test_a_compiled_loop(loop):
    torch._dynamo.reset()
    loss = torch.compile(loop, fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close(compute_results(loop, loss), compute_results(loop, loop.compute_formula_loss()))


@pytest.mark.slow
def test_compiled_steps_over_an_eager_memory(loop):
    torch._dynamo.reset()
    loss = loop(lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compute_results(loop, loss), compute_results(loop, loop.compute_formula_loss()))


def test_autocast(loop, device):
    with torch.autocast(device, torch.bfloat16):
        loss, eager = loop(), loop.compute_formula_loss()
    exact = compute_results(loop, loop.compute_formula_loss())
    for compared in zip(compute_results(loop, loss), compute_results(loop, eager), exact, strict=True):
        assert_accurate(*compared, torch.bfloat16)


def test_calls_may_differ_in_steps_and_beams(loop, device):
    layer, queries = loop.attention, [torch.randn(shape, device=device) for shape in [(B, 2, Q), (3 * B, 1, Q), (B, Q)]]

    memory = layer.prepare(loop.source, loop.mask)

    def run_formula(query):
        weights = {"score_weight": layer.score_weight, "coverage_weight": layer.coverage_weight}
        query = layer.query_projection(query).view(len(query), -1, A)
        return formulas.pointer_attention(query, memory.keys, loop.source, **weights, source_mask=loop.mask)

    def compute_loss(attend):
        first, second, third = map(attend, queries)
        return first.context.square().sum() + second.attention.square().sum() + third.context.sum()

    expected = compute_results(layer, compute_loss(run_formula), retain_graph=True)
    torch.testing.assert_close(compute_results(layer, compute_loss(lambda query: layer(query, memory))), expected)


def test_a_pure_pointer_may_mask_its_scores_in_place(loop, device):
    keys, query = (torch.randn(shape, device=device, requires_grad=True) for shape in [(B, S, A), (B, A)])
    weight = loop.attention.score_weight
    out = PointerMemory(keys, None, weight).attend(query)
    assert out.context is None
    eager = formulas.pointer_attention(query[:, None], keys, None, weight).scores[:, 0]
    losses = [
        scores.index_fill_(1, torch.tensor([2], device=device), -math.inf).logsumexp(1).sum()
        for scores in (out.scores, eager)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(loss, [keys, query, weight]) for loss in losses))


def test_select_keeps_some_sources(loop, device):
    memory, query = loop.attention.prepare(loop.source, loop.mask), torch.randn(B, Q, device=device)
    indices = torch.tensor([1, 0], device=device)
    selected = loop.attention(query[indices], memory.select(indices))
    torch.testing.assert_close(list(selected), [output[indices] for output in loop.attention(query, memory)])


def test_nan_at_padding_does_not_affect_gradients(loop):
    expected = compute_results(loop, loop())
    loop.source.detach()[~loop.mask] = math.nan
    assert_identical(compute_results(loop, loop()), expected)


def test_double_backward_raises(loop):
    with pytest.raises(RuntimeError, match="double backward"):
        compute_results(loop, loop(), create_graph=True)


def test_invalid_arguments_raise_with_their_names(loop):
    layer, query = loop.attention, loop.tokens[0]
    with pytest.raises(ValueError, match="query must have shape"):
        layer(query[:, 1:], loop.source)
    with pytest.raises(ValueError, match="source must have shape"):
        layer(query, loop.source[..., 1:])
    with pytest.raises(TypeError, match=r"source_mask must be torch\.bool"):
        layer(query, loop.source, source_mask=loop.mask.long())
    with pytest.raises(ValueError, match="pass it to prepare"):
        layer(query, layer.prepare(loop.source), source_mask=loop.mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_accepts_any_layer_dtype_and_a_memory_built_without_it(loop, device, dtype):
    loop.to(dtype)
    memory = loop.attention.prepare(loop.source, loop.mask)
    expected = loop.attention(loop.tokens[0], memory).context
    with torch.autocast(device, torch.bfloat16):
        outputs = (
            loop.attention(loop.tokens[0], memory),
            loop.attention(loop.tokens[0], loop.source, source_mask=loop.mask),
        )
    for output in outputs:
        torch.testing.assert_close(output.context, expected, check_dtype=False, atol=0.03, rtol=0.03)
