import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, Work, create_wide_rows, parametrize_rows
from summ_ops.decoding import Prediction, decode_step
from summ_ops.recipes import eager


@parametrize_rows(
    Row("paper", "B16 K4 S400 V50000", backward=False), *create_wide_rows("B6 K4 S160 V12000", backward=False)
)
def test_decode_step(row, compare_with_reference):
    """The best 2K continuations of each source's beams, under a copy mixture."""

    def run_op(beam_scores, histories, **mixture):
        return decode_step(Prediction(**mixture), beam_scores, histories, 2 * K).scores

    def run_baseline(beam_scores, histories, source_ids, source_mask, **mixture):
        source_mask = None if source_mask is None else source_mask.repeat_interleave(K, 0)
        probs = eager.copy_probs(**mixture, source_ids=source_ids.repeat_interleave(K, 0), source_mask=source_mask)
        top_log_probs = probs[:, 0].topk(2 * K).values.float().log()  # includes each source's top 2K
        return (beam_scores.view(-1, 1) + top_log_probs).view(B, -1).topk(2 * K).values

    B, K, S, V = row.get_sizes("BKSV")
    mask = inputs.make_length_mask(B, S, row.ragged)
    arguments = {"logits": torch.randn(B * K, 1, V) * 2, "copy_scores": torch.randn(B * K, 1, S)}
    arguments |= {
        "gate": torch.randn(B * K, 1),
        "source_ids": inputs.make_source_ids(B, S, V, mask),
        "source_mask": mask,
    }
    arguments |= {"beam_scores": -torch.rand(B, K), "histories": torch.randint(V, (B, K, 8))}
    work = Work(transcendentals=B * K * V)
    compare_with_reference(Problem(arguments, run_op, lambda compile: compile(run_baseline), B, work))
