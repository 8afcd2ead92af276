from benchmarks.harness.cases import Row, create_gpu_rows, create_gpu_target, create_wide_rows, parametrize_rows
from benchmarks.recurrent import DECODER_SHAPE, create_decoder_problem


@parametrize_rows(
    Row("paper", DECODER_SHAPE),
    Row("ragged", "B32 T16 S200 E128 H128", ragged=True),
    *create_gpu_rows("paper", DECODER_SHAPE, 128, create_gpu_target(3)),
    Row("small", "B4 T8 S32 E32 H32"),
    *create_wide_rows("B6 T12 S120 E96 H160"),
)
def test_attention_decoder(row, compare_with_reference):
    compare_with_reference(create_decoder_problem(row))
