#include "cpu/pointer/scan.h"

#include "cpu/softmax.h"

namespace summ {

ForwardScan::ForwardScan(ValidPositions& positions, const View& coverage, const ScanOutputs& outputs, int64_t row)
    : positions_(positions), outputs_(outputs), row_(row), state_(kStateRowCount, positions.size()) {
  state_.fill_zero();
  positions_.gather(coverage, state_[kCoverage]);
}

void ForwardScan::run_step(int64_t t, const AdditiveScorer& scorer, InputMatrix keys, const float* query,
                           float* attention) {
  const int64_t count = positions_.size();
  float *coverage = state_[kCoverage], *scores = state_[kScores], *derivatives = state_[kDerivatives];
  scorer.compute_scores(keys, count, query, coverage, scores, derivatives);
  positions_.scatter(coverage, outputs_.saved_activations[kSavedCoverage][row_][t]);

  const Vec sum(SoftmaxStats::from_scores(scores, count, attention).sum);
  outputs_.coverage_loss[row_].at<float>(t) = sum_vectors(count, [&](int64_t i) {
    const Vec weight = load(attention + i) / sum, previous_coverage = load(coverage + i);
    weight.store(attention + i);
    (previous_coverage + weight).store(coverage + i);
    return at::vec::minimum(weight, previous_coverage);
  });
  positions_.scatter(scores, outputs_.scores[row_][t], -kInfinity);
  positions_.scatter(attention, outputs_.attention[row_][t]);
  positions_.scatter(attention, outputs_.saved_activations[kSavedAttention][row_][t]);
  positions_.scatter(derivatives, outputs_.saved_activations[kSavedDerivatives][row_][t]);
}

ContextBatch::ContextBatch(const ValidPositions& positions, const View& values, int64_t step_count)
    : positions_(positions), values_(values), attention_(std::min(step_count, kStepsPerValuePass), positions.size()) {}

float* ContextBatch::append_context(const View& context) {
  if (contexts_.size() == kStepsPerValuePass) flush_contexts();
  contexts_.push_back(context);
  return attention_[contexts_.size() - 1];
}

void ContextBatch::flush_contexts() {
  if (const int64_t count = contexts_.size(); values_ && count > 0) {
    const Scratch sums(count, values_.size[1]);
    run_gemm(attention_, positions_.gather_rows(values_), sums, count, pad_to_lanes(values_.size[1]),
             positions_.size());
    for (int64_t i = 0; i < count; ++i) contexts_[i].copy_from(sums[i]);
  }
  contexts_.clear();
}

ReverseScan::ReverseScan(ValidPositions& positions, const View& values, const View& saved_activations,
                         const ScanGradients& grads, int64_t row, int64_t step_count)
    : positions_(positions),
      values_(values),
      saved_activations_(saved_activations),
      grads_(grads),
      row_(row),
      step_count_(step_count),
      state_(kStateRowCount, positions.size()),
      context_terms_(std::min(step_count, kStepsPerValuePass), positions.size()) {
  positions_.gather(grads.final_coverage[row], state_[kGradCoverage]);
  context_terms_.fill_zero();
}

void ReverseScan::run_step(int64_t t, const View& total_grad_scores) {
  const int64_t count = positions_.size(), index = t % kStepsPerValuePass;
  if (grads_.context && (index + 1 == kStepsPerValuePass || t + 1 == step_count_)) {
    run_gemm_nt(FloatRows(grads_.context[row_].narrow(0, t - index, index + 1)), positions_.gather_rows(values_),
                context_terms_, index + 1, count, pad_to_lanes(values_.size[1]));
  }
  float *attention = state_[kAttention], *coverage = state_[kCoverage], *derivatives = state_[kDerivatives];
  float *grad_attention = state_[kGradAttention], *grad_scores = state_[kGradScores];
  float* grad_coverage = state_[kGradCoverage];
  positions_.gather(saved_activations_[kSavedAttention][row_][t], attention);
  positions_.gather(saved_activations_[kSavedCoverage][row_][t], coverage);
  positions_.gather(saved_activations_[kSavedDerivatives][row_][t], derivatives);
  positions_.gather(grads_.scores[row_][t], grad_scores);
  const Vec grad_loss(grads_.coverage_loss ? grads_.coverage_loss[row_].at<float>(t) : 0.f);

  const Vec delta(sum_vectors(count, [&](int64_t i) {
    // The gradient of min(weight, coverage) goes to the smaller argument, and a tie splits it evenly.
    const Vec weight = load(attention + i), previous_coverage = load(coverage + i);
    const Vec loss_term = grad_loss * Vec(0.5f) * (weight.lt(previous_coverage) + weight.le(previous_coverage));
    const Vec total = load(grad_attention + i) + load(context_terms_[index] + i) + loss_term + load(grad_coverage + i);
    total.store(grad_attention + i);
    (load(grad_coverage + i) + (grad_loss - loss_term)).store(grad_coverage + i);
    return weight * total;
  }));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec total = fmadd(load(attention + i), load(grad_attention + i) - delta, load(grad_scores + i));
    total.store(grad_scores + i);
    fmadd(total, load(derivatives + i), load(grad_coverage + i)).store(grad_coverage + i);
  }
  positions_.scatter(grad_scores, total_grad_scores);
}

}  // namespace summ
