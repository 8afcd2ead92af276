"""Every op against its float64 formula, on drawn sizes, masks, dtypes, strides and numbers of threads.

`-m thorough` draws twenty times as many cases.
"""

import collections
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st

import summ_ops
from summ_ops.decoding import Prediction, decode_step
from summ_ops.kernels.reference.dropout import compute_dropout_factors
from summ_ops.ops.dropout import draw_seed, dropout
from summ_ops.ops.linear import linear
from summ_ops.ops.lstm import lstm
from summ_ops.ops.pointer_memory import PointerMemory
from tests.ops.strategies import LAYOUTS, MASKS, make_kwargs_strategy, make_size_strategy
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_accurate,
    is_float,
    make_output_gradient,
    run_forward_backward,
    use_thread_count,
    with_fixed_seed,
)
from tests.support.linear_kernel import force_linear_kernel

pytestmark = pytest.mark.slow

EXAMPLE_COUNTS = {"cpu": 50, "reference": 15, "triton": 8, "cuda": 8}
MODES = st.sampled_from(["gate", "shared", "pointer", "vocabulary"])
SCALES = st.sampled_from([None, None, 0.0, 0.1, -0.1])
BOOLEANS = st.booleans()
cpu_backend_only = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


class Example:
    """One test case, which draws its parameters on demand."""

    def __init__(self, data, backend, device):
        self.draw, self.device, self.interpreted = data.draw, device, backend == "triton" and device == "cpu"
        dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (not self.interpreted)
        self.dtype = self.draw(st.sampled_from(dtypes + [torch.float64] * (backend == "reference")), label="dtype")
        self.threads = self.draw(st.sampled_from([1, 2, 3] if backend == "cpu" else [1]), label="threads")
        torch.manual_seed(self.draw(st.integers(0, 1000), label="seed"))

    def draw_inputs(self, make, **strategies):
        return self.apply_layouts(make(self.device, **self.draw(make_kwargs_strategy(**strategies))))

    def apply_layouts(self, arguments):
        ids = self.draw(st.sampled_from([torch.int64, torch.int32]), label="ids")

        def apply_layout(name, tensor):
            dtype = self.dtype if is_float(tensor) else ids if tensor.dtype == torch.int64 else tensor.dtype
            return self.draw(LAYOUTS, label=name)(tensor.to(self.device, dtype))

        return {k: apply_layout(k, v) if torch.is_tensor(v) else v for k, v in arguments.items()}

    def check_op(self, op, formula, arguments, differentiable=True):
        """Compares `op` with `formula`, with some inputs frozen. The formula gets 0 where the op gets NaN."""
        floats = [name for name, value in arguments.items() if is_float(value)]
        frozen = {name for name in floats if not differentiable or self.draw(st.integers(0, 4)) == 4}
        note(f"frozen: {frozen}")
        layout = functools.cache(lambda index: self.draw(LAYOUTS, label=f"gradient {index}"))

        def compute_results(function, dtype=None):
            def call_function(**kwargs):
                kwargs |= {name: kwargs[name].detach() for name in frozen}
                return function(**kwargs | ({} if function is op else {k: kwargs[k].nan_to_num(0) for k in floats}))

            return run_forward_backward(
                call_function,
                arguments,
                dtype,
                grad=lambda output, index: layout(index)(make_output_gradient(output, index)),
            )

        before = {k: v.clone() for k, v in arguments.items() if torch.is_tensor(v)}
        with use_thread_count(self.threads):
            actual = compute_results(op)
        torch.testing.assert_close({k: arguments[k] for k in before}, before, rtol=0, atol=0, equal_nan=True)
        eager, exact = compute_results(formula), compute_results(formula, torch.float64)
        assert actual.keys() == exact.keys()
        # In a tiny case, terms near 1 may cancel and leave eager PyTorch exact by chance.
        for name in exact:
            assert_accurate(actual[name], eager[name], exact[name], self.dtype, name, min_magnitude=1)


@pytest.fixture(params=[1, pytest.param(20, marks=pytest.mark.thorough)], ids=["few", "many"])
def for_each_example(request, backend, device):
    """Runs the function that it decorates on each example."""
    if device == "cuda" and request.param == 1:
        pytest.skip("nearly every example compiles new kernels, so a GPU runs them only with -m thorough")

    def run_examples(test):
        @settings(
            max_examples=EXAMPLE_COUNTS[backend] * request.param,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def run_example(data):
            test(Example(data, backend, device))

        with use_thread_count(1):
            run_example()

    return run_examples


def poison_masked(tensor, mask, *dims):
    """Writes NaN wherever `mask`, which spans `dims` of the tensor, is False. It skips an expanded tensor."""
    if tensor is not None and mask is not None and 0 not in tensor.stride():
        is_valid = formulas.repeat_for_beams(mask, len(tensor))
        tensor.masked_fill_(
            ~is_valid.reshape([n if dim in dims else 1 for dim, n in enumerate(tensor.shape)]), math.nan
        )


def assume_no_coverage_tie(attention, final_coverage):
    """Where attention and coverage nearly tie, rounding chooses the side of `min` that gets the gradient."""
    covered = final_coverage[:, None] - attention.flip(1).cumsum(1).flip(1)
    gaps = (covered / attention - 1).abs()
    assume(not ((gaps > 1e-12) & (gaps < 1e-5)).any())


def to_float64(arguments):
    return {k: v.double().nan_to_num(0) if is_float(v) else v for k, v in arguments.items()}


def check_pointer(example, op, **sizes):
    flags = dict.fromkeys(("coverage_weight", "coverage", "values"), BOOLEANS)
    sizes |= {"B": 3 if example.interpreted else 7, "K": make_size_strategy(4, 1), "S": 200, "A": 130, "C": 70}
    arguments = example.draw_inputs(inputs.pointer_attention, **sizes, **flags, mask=MASKS)
    for name in "keys", "values", "coverage":
        poison_masked(arguments[name], arguments["source_mask"], 0, 1)
    exact = formulas.pointer_attention(**to_float64(arguments))
    assume_no_coverage_tie(exact.attention, exact.coverage)
    example.check_op(op, formulas.pointer_attention, arguments)


@pytest.mark.cuda_kernel
def test_pointer_attention(for_each_example):
    @for_each_example
    def check_example(example):
        check_pointer(example, summ_ops.pointer_attention, T=7)


@pytest.mark.cuda_kernel
def test_steps_over_a_memory(for_each_example):
    def attend_stepwise(query, coverage, **source):
        memory, steps = PointerMemory(**source), []
        for step in query.unbind(1):
            steps.append(memory.attend(step, coverage))
            coverage = steps[-1].coverage
        joined = [None if parts[0] is None else torch.stack(parts, 1) for parts in zip(*steps, strict=True)]
        return summ_ops.PointerAttentionOutput(*joined)._replace(coverage=coverage)

    @for_each_example
    def check_example(example):
        check_pointer(example, attend_stepwise, T=make_size_strategy(3, 1))


@pytest.mark.cuda_kernel
def test_attention_decoder(for_each_example):
    @for_each_example
    def check_example(example):
        sizes = {
            "B": 3 if example.interpreted else 7,
            "K": make_size_strategy(3, 1),
            "T": 3 if example.interpreted else 6,
            "S": 70,
        }
        sizes |= dict.fromkeys("ACDEH", 70)
        flags = dict.fromkeys(("coverage_weight", "state", "lengths"), BOOLEANS)
        arguments = example.draw_inputs(inputs.attention_decoder, **sizes, **flags, mask=MASKS)
        for name in "keys", "values", "coverage":
            poison_masked(arguments[name], arguments["source_mask"], 0, 1)
        if (lengths := arguments["target_lengths"]) is not None:
            valid_steps = torch.arange(arguments["embedded"].shape[1], device=lengths.device) < lengths[:, None]
            poison_masked(arguments["embedded"], valid_steps, 0, 1)
            for name in "hidden", "cell", "context":
                poison_masked(arguments[name], lengths > 0, 0)
        exact = formulas.attention_decoder(**to_float64(arguments))
        assume_no_coverage_tie(exact.scores.softmax(2).nan_to_num(0), exact.coverage)
        example.check_op(summ_ops.attention_decoder, formulas.attention_decoder, arguments)


def test_copy_log_probs(for_each_example):
    @for_each_example
    def check_example(example):
        sizes = {"B": 3, "K": make_size_strategy(3, 1), "T": 3, "S": 130, "V": make_size_strategy(1100, 1)}
        arguments = example.draw_inputs(inputs.copy_log_probs, **sizes, mode=MODES, mask=MASKS)
        poison_masked(arguments["copy_scores"], arguments.get("source_mask"), 0, 2)
        example.check_op(summ_ops.copy_log_probs, formulas.copy_log_probs, arguments)


def test_copy_loss(for_each_example):
    @for_each_example
    def check_example(example):
        sizes = {
            "B": 3,
            "K": make_size_strategy(2, 1),
            "T": 5 if example.interpreted else 70,
            "S": 70,
            "V": make_size_strategy(600, 1),
            "E": 70,
        }
        reduction = st.sampled_from(["mean", "sum", "none"])
        arguments = example.draw_inputs(
            inputs.copy_loss, **sizes, mode=MODES, mask=MASKS, bias=BOOLEANS, reduction=reduction
        )
        if arguments["hidden"] is not None:
            arguments["label_smoothing"] = example.draw(st.sampled_from([0.0, 0.3]))
        poison_masked(arguments["copy_scores"], arguments.get("source_mask"), 0, 2)
        for name in "hidden", "gate", "copy_scores":
            poison_masked(arguments.get(name), arguments["target_ids"] != -100, 0, 1)
        example.check_op(summ_ops.copy_loss, formulas.copy_loss, arguments)


def get_dropout_factors(p, like, rows, columns):
    """The dropout factors that an op applies under `with_fixed_seed`."""
    seed = with_fixed_seed(draw_seed)(dropout_p=p, device=like.device)
    return compute_dropout_factors(seed, p, like, *(torch.arange(n, device=like.device) for n in (rows, columns)))


@pytest.mark.parametrize("name", ["window_attention", "segment_attention"])
def test_attention(for_each_example, backend, name):
    @for_each_example
    def check_example(example):
        max_length, p = 130 if example.interpreted else 400, example.draw(st.sampled_from([0.0, 0.0, 0.25]), label="p")
        if backend in ("triton", "cuda") and example.dtype != torch.float32:
            p = 0.0  # a query with one key would get a documented rounding error in its gradient
        window = {
            "radius": st.just(0) | make_size_strategy(max_length),
            "causal": BOOLEANS,
            "global_fraction": st.sampled_from([0, 0.03, 0.5]),
        }
        op_options = window if name == "window_attention" else {"M": max_length}
        arguments = example.draw_inputs(
            getattr(inputs, name), B=2, H=2, N=max_length, D=70, mask=MASKS, scale=SCALES, **op_options
        )
        poison_masked(arguments["q"], arguments.get("query_mask", arguments["key_mask"]), 0, 2)
        for stored in "kv":
            poison_masked(arguments[stored], arguments["key_mask"], 0, 2)

        def run_formula(q, k, **rest):
            return getattr(formulas, name)(
                q, k, **rest, dropout_factors=get_dropout_factors(p, q, q.shape[2], k.shape[2]) if p else 1
            )

        example.check_op(with_fixed_seed(getattr(summ_ops, name), dropout_p=p), run_formula, arguments)


def test_segment_pool(for_each_example):
    @for_each_example
    def check_example(example):
        kernel_size = example.draw(make_size_strategy(70, 1))
        sizes = {
            "B": 3,
            "N": 35 if example.interpreted else 200,
            "E": 300,
            "stride": make_size_strategy(kernel_size, 1),
        }
        arguments = example.draw_inputs(
            inputs.segment_pool, **sizes, kernel_size=st.just(kernel_size), importance=BOOLEANS, mask=MASKS
        )
        for name in "tokens", "importance":
            poison_masked(arguments[name], arguments["mask"], 0, 1)
        example.check_op(summ_ops.segment_pool, formulas.segment_pool, arguments)


def test_indexed_attention(for_each_example):
    @for_each_example
    def check_example(example):
        sizes = {"B": 3, "K": make_size_strategy(17, 1), "H": 5, "D": 130, "L": 130, "P": 70}
        arguments = example.draw_inputs(inputs.indexed_attention, **sizes, scale=SCALES)
        example.check_op(summ_ops.indexed_attention, formulas.indexed_attention, arguments, differentiable=False)


@pytest.mark.cuda_kernel
def test_decode_step(for_each_example):
    @for_each_example
    def check_example(example):
        sources, beams, steps, k, n = example.draw(
            st.tuples(
                make_size_strategy(3),
                make_size_strategy(4, 1),
                make_size_strategy(9),
                make_size_strategy(70),
                make_size_strategy(3),
            )
        )
        sizes = {
            "B": st.just(sources),
            "K": st.just(beams),
            "T": st.just(1),
            "S": 130,
            "V": make_size_strategy(1100, 1),
        }
        mixture = example.draw_inputs(inputs.copy_log_probs, **sizes, mode=MODES, mask=MASKS)
        log_probs = formulas.copy_log_probs(**{name: v.double() if is_float(v) else v for name, v in mixture.items()})
        # Histories and bans contain likely tokens. Otherwise, they would rarely change the result.
        likely_ids = torch.tensor([-1, log_probs.shape[2], *log_probs.argmax(2).flatten().tolist()[:3]])
        state = {
            "beam_scores": torch.randn(sources, beams).where(torch.rand(sources, beams) < 0.8, -math.inf),
            "histories": likely_ids[torch.randint(len(likely_ids), (sources, beams, steps))],
            "banned_ids": example.draw(st.sampled_from([None, likely_ids[:0], likely_ids[:3]])),
        }
        state = example.apply_layouts(state) | {"no_repeat_ngram_size": n}
        with use_thread_count(example.threads):
            best = decode_step(Prediction(**mixture), k=k, **state)

        totals, is_finite = formulas.continuations(log_probs, **state), best.scores.isfinite()
        flat_indices = best.parents * log_probs.shape[2] + best.ids
        for exact in (
            totals.sort(descending=True).values[:, :k],
            totals.gather(1, flat_indices).where(is_finite, -math.inf),
        ):
            assert_accurate(best.scores, exact, exact, best.scores.dtype, min_magnitude=1)
        assert all(
            len(row[is_valid].unique()) == is_valid.sum() for row, is_valid in zip(flat_indices, is_finite, strict=True)
        )


@cpu_backend_only
@pytest.mark.parametrize("training", [False, True])
def test_linear(for_each_example, training, monkeypatch):
    force_linear_kernel(monkeypatch)

    @for_each_example
    def check_example(example):
        aligned_sizes = st.sampled_from([16, 32, 48, 400])  # multiples of the vector width
        rows, in_features, width = example.draw(
            st.tuples(
                make_size_strategy(400),
                make_size_strategy(400) | aligned_sizes,
                make_size_strategy(400) | aligned_sizes,
            )
        )
        arguments = {
            "input": torch.randn(rows, in_features),
            "weight": torch.randn(width, in_features) * max(in_features, 1) ** -0.5,
        }
        arguments["bias"] = torch.randn(width) if example.draw(BOOLEANS) else None
        with torch.set_grad_enabled(training):
            example.check_op(linear, F.linear, example.apply_layouts(arguments))


@cpu_backend_only
@pytest.mark.parametrize("gru", [False, True], ids=["lstm", "gru"])
def test_recurrence(for_each_example, gru):
    Outputs = collections.namedtuple("Outputs", "outputs hidden cell")

    def with_named_outputs(function):
        return lambda **kwargs: Outputs(*function(**{"cell": kwargs["hidden"]} | kwargs, gru=gru))

    @for_each_example
    def check_example(example):
        sizes = {
            "D": make_size_strategy(2, 1),
            "B": 33,
            "T": 9,
            "E": make_size_strategy(70, 1),
            "H": make_size_strategy(70, 1),
        }
        arguments = example.draw_inputs(inputs.lstm, **sizes, mask=MASKS)
        poison_masked(arguments["inputs"], arguments["mask"], 0, 1)
        example.check_op(
            with_named_outputs(lstm),
            with_named_outputs(formulas.lstm),
            {k: v for k, v in arguments.items() if k != "cell" or not gru},
        )


@cpu_backend_only
def test_dropout(for_each_example):
    @for_each_example
    def check_example(example):
        *rows, width = shape = example.draw(
            st.tuples(make_size_strategy(3), make_size_strategy(70), make_size_strategy(400))
        )
        p = example.draw(st.sampled_from([0.1, 0.5, 1.0]))

        def run_formula(input):
            return input * get_dropout_factors(p, input.new_zeros(1, 1), math.prod(rows), width).view(shape)

        example.check_op(
            with_fixed_seed(dropout, p=p), run_formula, example.apply_layouts({"input": torch.randn(shape)})
        )
