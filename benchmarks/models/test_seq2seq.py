from benchmarks.harness.cases import Row, create_wide_model_rows, parametrize_rows
from benchmarks.recurrent import PAPER_SHAPE, SHORT_SHAPE, WIDE_SHAPE, create_model_problem
from summ_ops.models import Seq2Seq


@parametrize_rows(
    Row("short", SHORT_SHAPE),
    Row("paper", PAPER_SHAPE, slow=True),
    *create_wide_model_rows(WIDE_SHAPE),
)
def test_seq2seq(row, compare_with_reference):
    compare_with_reference(create_model_problem(Seq2Seq, row))
