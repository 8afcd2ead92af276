"""The declarations that benchmark files are written with: rows, targets and the cases that a row measures."""

import dataclasses
from collections.abc import Callable, Sequence

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPH = "+graph"  # suffix of an implementation that is replayed from a CUDA graph
REDUCE_OVERHEAD = "reduce-overhead"  # its host time is measured, so it counts as called, although it uses CUDA graphs
IMPORTS = "imports"  # a process that only imports modules: a lower bound, not a baseline


def include_on_gpu(*implementations):
    return implementations if DEVICE == "cuda" else ()


IMPLEMENTATIONS = ("ours", "eager", "compiled", *include_on_gpu("ours" + GRAPH, "compiled" + GRAPH))
SMOKE_SIZES = {"B": 2, "K": 2, "T": 3, "S": 9, "A": 16, "E": 8, "H": 8, "V": 37, "N": 40, "M": 3, "D": 16, "R": 4}
SMOKE_SIZES |= {"L": 2}
_TINY_SIZES = {"B": 2, "T": 4, "S": 12, "A": 32, "E": 32, "H": 32, "V": 200, "N": 48, "M": 3, "D": 16, "R": 8, "L": 1}
_MAX_HEAD_COUNT = 16  # a larger H is a hidden size


@dataclasses.dataclass(frozen=True)
class Target:
    """A performance target on one device type. Meeting either `speedup` or `roofline_ratio` is sufficient.

    On a GPU, `speedup` must hold both called and replayed, each against the fastest baseline of the same mode.
    """

    speedup: float  # over the fastest baseline
    roofline_ratio: float | None = None  # maximum time, as a multiple of the roofline time
    memory: float | None = None  # maximum peak memory, as a fraction of the first baseline's
    device: str = "cpu"
    eager_speedup: float | None = None  # over the first baseline; required in addition to `speedup`


def create_gpu_target(speedup, **fields):
    return Target(speedup, device="cuda", **fields)


@dataclasses.dataclass(frozen=True)
class Row:
    """One configuration of a benchmark, and one row of the result table."""

    name: str
    shape: str  # such as "B16 T100"
    dtype: torch.dtype = torch.float32
    ragged: bool = False
    backward: bool = True
    options: dict = dataclasses.field(default_factory=dict)  # read by the benchmark function
    target: Target | None = None
    slow: bool = False  # on a CPU, runs only with --slow
    gpu_only: bool = False  # on a CPU, runs only with --smoke
    wide: bool = False  # runs only with --wide
    compiled: bool = False  # summ_ops is also run under torch.compile

    def get_sizes(self, letters):
        """Returns the size for each of `letters`, or 1 for a letter that is not in the shape."""
        sizes = _parse_shape(self.shape)
        return [sizes.get(letter, 1) for letter in letters]

    def clamp_for_smoke_run(self):
        """Returns the row with its sizes clamped to `SMOKE_SIZES`, and no target."""
        sizes = {letter: min(size, SMOKE_SIZES[letter]) for letter, size in _parse_shape(self.shape).items()}
        if "E" in sizes and "H" in sizes:
            sizes["E"] += -sizes["E"] % sizes["H"]  # H may be a head count, which must divide E
        return dataclasses.replace(self, shape=_format_shape(sizes), target=None)


def _parse_shape(shape):
    return {size[0]: int(size[1:]) for size in shape.split()}


def _format_shape(sizes):
    return " ".join(f"{letter}{size}" for letter, size in sizes.items())


@dataclasses.dataclass(frozen=True)
class Work:
    """The arithmetic that every implementation must perform."""

    flops: float = 0  # in GEMMs
    transcendentals: float = 0  # evaluations of exp, log or tanh

    def __add__(self, other):
        return Work(self.flops + other.flops, self.transcendentals + other.transcendentals)

    def __mul__(self, factor):
        return Work(self.flops * factor, self.transcendentals * factor)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Inputs and implementations for `compare_with_reference`, which checks each against a float64 result.

    An implementation takes `inputs` as keyword arguments, and returns a tensor, a named tuple or a dict of tensors.
    Each `create_*` function takes `torch.compile` or the identity function, and returns an implementation.
    """

    inputs: dict  # tensors, modules and options, in float32
    function: Callable  # the summ_ops implementation
    create_baseline: Callable
    token_count: int  # non-padding target tokens in one call
    work: Work
    create_compiled_baseline: Callable | None = None  # defaults to `create_baseline`
    create_reduce_overhead_baseline: Callable | None = None
    extra_baselines: dict = dataclasses.field(default_factory=dict)  # by name

    def supports_implementation(self, implementation):
        name = implementation.removesuffix(GRAPH)
        if name == REDUCE_OVERHEAD:
            return self.create_reduce_overhead_baseline is not None
        return name in (*IMPLEMENTATIONS, *self.extra_baselines)


@dataclasses.dataclass(frozen=True)
class EndToEndCase:
    """One implementation for `compare_end_to_end`, which checks a baseline's result against that of summ_ops."""

    call: Callable
    assert_same_result: Callable  # takes the baseline's result as `actual` and that of summ_ops as `expected`
    token_count: int = 0
    # Takes the result of summ_ops, and returns the (work, bytes read) of each sequential phase, for the roofline.
    list_phases: Callable[..., Sequence[tuple[Work, int]]] | None = None
    short_call: Callable | None = None  # on a CPU, replaces the warm-up and the memory measurement


def create_gpu_rows(name, shape, full_batch_size, target, **fields):
    """Returns two bfloat16 rows with a GPU target: one with `shape`, and one whose batch saturates the GPU."""
    row = Row(f"{name}-bfloat16", shape, torch.bfloat16, target=target, slow=True, **fields)
    full_shape = _format_shape(_parse_shape(shape) | {"B": full_batch_size})
    return row, dataclasses.replace(row, name=f"{name}-full", shape=full_shape, gpu_only=True)


def _make_sizes_odd(sizes):
    """Slightly smaller, odd sizes. K and L are unchanged, and E remains divisible by the head count."""
    odd = {letter: size if letter in "KL" else size * 13 // 16 | 1 for letter, size in sizes.items()}
    if "E" in odd and odd.get("H", _MAX_HEAD_COUNT + 1) <= _MAX_HEAD_COUNT:
        odd["E"] = odd["H"] * (odd["E"] // odd["H"] | 1)
    return odd


def _scale_tenfold(sizes, letters):
    return {letter: size * (10 if letter in letters else 1) for letter, size in sizes.items()}


def create_wide_rows(shape, *, long="SN", ragged=True, compiled=True, every_dtype=True, **fields):
    """Returns the rows that `--wide` selects: variations of a shape that no kernel was tuned for.

    Args:
        shape: The shape of the row `wide-usual`.
        long: The letters whose sizes are ten times larger in the row `wide-long`.
        ragged: Whether the benchmark supports padding.
        compiled: Whether to add a row that runs summ_ops under `torch.compile`.
        every_dtype: Whether every row has a bfloat16 variant, or only `wide-usual` and `wide-one`.
        fields: Further fields of each `Row`.
    """
    sizes = _parse_shape(shape)

    def create_row(name, sizes, **overrides):
        return Row(f"wide-{name}", _format_shape(sizes), wide=True, **fields | overrides)

    rows = [
        create_row("usual", sizes),
        create_row("one", sizes | {"B": 1}),
        create_row("tiny", {letter: min(size, _TINY_SIZES.get(letter, size)) for letter, size in sizes.items()}),
        create_row("odd", _make_sizes_odd(sizes)),
        create_row("tenfold", _scale_tenfold(sizes, "B")),
        *([create_row("long", _scale_tenfold(sizes, long))] if sizes.keys() & set(long) else []),
        *([create_row("ragged", sizes, ragged=True)] if ragged else []),
        *([create_row("forward", sizes, backward=False)] if every_dtype and fields.get("backward", True) else []),
    ]
    bfloat16_rows = [
        dataclasses.replace(row, name=f"{row.name}-bfloat16", dtype=torch.bfloat16)
        for row in (rows if every_dtype else rows[:2])
    ]
    return *rows, *bfloat16_rows, *([create_row("in-graph", sizes, compiled=True)] if compiled else [])


def create_wide_model_rows(shape, **fields):
    """As `create_wide_rows`, with fewer rows because models are slower. A search has no compiled row."""
    return create_wide_rows(shape, **{"every_dtype": False, "compiled": fields.get("backward", True)} | fields)


def _get_marks(row, implementation):
    marks = [pytest.mark.target if row.target.device == "cpu" else pytest.mark.gpu_target] if row.target else []
    return [*marks, pytest.mark.reduce_overhead] if implementation == REDUCE_OVERHEAD else marks


def parametrize_rows(*rows, implementations=IMPLEMENTATIONS):
    """Returns a decorator that runs a benchmark once for each row and implementation."""
    parameters = [
        pytest.param(row, name, id=f"{row.name}-{name}", marks=_get_marks(row, name))
        for row in rows
        for name in implementations
    ]
    return pytest.mark.parametrize(("row", "implementation"), parameters, indirect=["row"])
