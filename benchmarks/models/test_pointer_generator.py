from benchmarks.harness.cases import (
    IMPLEMENTATIONS,
    REDUCE_OVERHEAD,
    Row,
    Target,
    create_gpu_rows,
    create_gpu_target,
    create_wide_model_rows,
    include_on_gpu,
    parametrize_rows,
)
from benchmarks.recurrent import PAPER_SHAPE, SHORT_SHAPE, WIDE_SHAPE, create_model_problem
from summ_ops.models import PointerGenerator

COVERAGE = {"coverage": True}
NO_FEEDING = {"coverage": True, "input_feeding": False}


@parametrize_rows(
    Row("paper", PAPER_SHAPE, options=COVERAGE, target=Target(speedup=3, roofline_ratio=1.3, memory=0.12)),
    Row("ragged", SHORT_SHAPE, options=COVERAGE, ragged=True),
    Row("no-feeding", SHORT_SHAPE, options=NO_FEEDING),
    Row("paper-no-feeding", PAPER_SHAPE, options=NO_FEEDING, slow=True),
    *create_gpu_rows("paper", PAPER_SHAPE, 128, create_gpu_target(3, eager_speedup=25), options=COVERAGE),
    *create_wide_model_rows(WIDE_SHAPE, options=COVERAGE),
    implementations=IMPLEMENTATIONS + include_on_gpu(REDUCE_OVERHEAD),
)
def test_pointer_generator(row, compare_with_reference):
    compare_with_reference(create_model_problem(PointerGenerator, row))
