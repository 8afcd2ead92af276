#include "cpu/copy/distribution.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

// Calls body(distribution, row, t) for every row and step of a tensor of shape [R,T,X].
template <typename Body>
void for_each_distribution(const View& logits, const View& scores, const View& ids, const View& gate, const View& mask,
                           const std::array<int64_t, 4>& shape, const Body& body) {
  const int64_t step_count = shape[1], extended_size = shape[2];
  parallel_for_dynamic(shape[0] * step_count, ExtendedDistribution::estimate_cost(extended_size, scores.size[2]), [&] {
    return [&, distribution = ExtendedDistribution(logits, scores, ids, gate, mask, extended_size)](int64_t i) mutable {
      body(distribution, i / step_count, i % step_count);
    };
  });
}

}  // namespace

void copy_log_probs_forward(View logits, View copy_scores, View source_ids, View gate, View source_mask,
                            View log_probs) {
  const auto compute_row = [&](ExtendedDistribution& distribution, int64_t row, int64_t t) {
    const View out = log_probs[row][t];
    if (out.dtype != DType::kFloat) return out.copy_from(distribution.compute_log_probs(row, t));
    distribution.compute_log_probs(row, t, out.data_as<float>());
  };
  advise_huge_pages(log_probs);
  for_each_distribution(logits, copy_scores, source_ids, gate, source_mask, log_probs.size, compute_row);
}

void copy_log_probs_backward(View grad_log_probs, View logits, View copy_scores, View source_ids, View gate,
                             View source_mask, View grad_logits, View grad_copy_scores, View grad_gate) {
  const auto compute_row = [&](ExtendedDistribution& distribution, int64_t row, int64_t t) {
    distribution.compute_gradients(row, t, grad_log_probs[row][t], grad_logits[row][t], grad_copy_scores[row][t],
                                   grad_gate ? &grad_gate[row].at<float>(t) : nullptr);
  };
  advise_huge_pages(grad_logits);
  for_each_distribution(logits, copy_scores, source_ids, gate, source_mask, grad_log_probs.size, compute_row);
}

}  // namespace summ
