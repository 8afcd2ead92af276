// The copy loss. It needs only the target's probability, so it never materializes the extended distribution.
#include <c10/util/Exception.h>

#include <vector>

#include "cpu/copy/mixture.h"
#include "cpu/copy/output_projection.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

float log_add_exp(float a, float b) {
  const float larger = a < b ? b : a, smaller = a < b ? a : b;
  return larger == -kInfinity && smaller == -kInfinity ? larger : larger + std::log1p(std::exp(smaller - larger));
}

// term / total from their logarithms. A zero term gives 0, even if the total is zero too.
float compute_fraction(float log_term, float log_total) {
  return log_term == -kInfinity ? 0 : std::exp(log_term - log_total);
}

}  // namespace

void copy_loss(View hidden, View weight, View bias, View copy_scores, View source_ids, View target_ids, View gate,
               View source_mask, View grad_losses, int64_t ignore_index, double label_smoothing, double softcap,
               double z_loss, View losses, View grad_hidden, View grad_weight, View grad_bias, View grad_copy_scores,
               View grad_gate) {
  const int64_t vocab_size = weight.size[0], length = copy_scores.size[2];
  const float smoothing = label_smoothing, z_weight = z_loss;
  std::vector<Target> targets;
  targets.reserve(target_ids.size[0] * target_ids.size[1]);
  for (int64_t row = 0; row < target_ids.size[0]; ++row) {
    for (int64_t t = 0; t < target_ids.size[1]; ++t) {
      const int64_t id = target_ids[row].at<int64_t>(t);
      if (id == ignore_index) {
        losses[row].at<float>(t) = 0;
        if (grad_gate) grad_gate[row].at<float>(t) = 0;
        grad_hidden[row][t].fill(0);
        grad_copy_scores[row][t].fill(0);
        continue;
      }
      TORCH_CHECK(id >= 0, "target_ids must be non-negative or ignore_index (", ignore_index, "), but contains ", id);
      TORCH_CHECK(copy_scores || id < vocab_size, "without copy_scores, target_ids must be below the vocabulary size (",
                  vocab_size, "), but contains ", id);
      targets.push_back({row, t, id});
    }
  }
  if (targets.empty()) {
    for (int64_t token = 0; token < grad_weight.size[0]; ++token) grad_weight[token].fill(0);
    return grad_bias.fill(0);
  }

  // Computes the copy component, the loss, and the gradient fields that OutputProjection::backward reads.
  const auto compute_loss = [&](Target& target, float* scores, float* match_scores) {
    const int64_t row = target.row, t = target.step;
    const int64_t source = source_ids ? row / (copy_scores.size[0] / source_ids.size[0]) : 0;
    load_masked_scores(copy_scores[row][t], source_mask[source], scores);
    const View ids = source_ids[source];
    for (int64_t s = 0; s < length; ++s) {
      const int64_t id = ids.at<int64_t>(s);
      TORCH_CHECK(id >= 0 || scores[s] == -kInfinity, "source_ids must be non-negative, but contains ", id);
      match_scores[s] = id == target.id ? scores[s] : -kInfinity;
    }
    const auto source_softmax = SoftmaxStats::from_scores(scores, length, scores);
    const auto matches = SoftmaxStats::from_scores(match_scores, length, match_scores);

    const CopyMixture mixture(target.softmax, source_softmax, gate ? &gate[row].at<float>(t) : nullptr);
    const float log_generate = mixture.generate_log_prob(target.logit);
    const float log_copy = matches.is_empty() ? -kInfinity : mixture.copy_log_prob(matches.max) + matches.log_sum();
    const float log_prob = log_add_exp(log_generate, log_copy);
    // A term with weight 0 is skipped, because it may be infinite.
    losses[row].at<float>(t) = (smoothing < 1 ? (1 - smoothing) * -log_prob : 0) +
                               (smoothing > 0 ? smoothing * (target.softmax.log_sum() - target.mean_logit) : 0);

    const float grad_loss = grad_losses ? grad_losses[row].at<float>(t) : 1;
    const float grad_log_prob = -(1 - smoothing) * grad_loss;
    const float grad_generate = grad_log_prob * compute_fraction(log_generate, log_prob);
    const float grad_copy = grad_log_prob * compute_fraction(log_copy, log_prob);
    const auto grads = mixture.compute_gradients(grad_generate, grad_copy);
    target.grad_logit = grad_generate;
    target.grad_softmax = smoothing * grad_loss - grads.vocab_scale;
    target.grad_uniform = smoothing > 0 ? -smoothing * grad_loss / vocab_size : 0;
    if (z_weight > 0) {
      const float log_normalizer = target.softmax.max + target.softmax.log_sum();
      losses[row].at<float>(t) += z_weight * log_normalizer * log_normalizer;
      if (!target.softmax.is_empty()) target.grad_softmax += 2 * z_weight * log_normalizer * grad_loss;
    }
    if (grad_gate) grad_gate[row].at<float>(t) = grads.grad_gate;
    if (!grad_copy_scores) return;
    const Vec match_scale(grad_copy * matches.inverse_sum()), scale(grads.source_scale * source_softmax.inverse_sum());
    for (int64_t s = 0; s < length; s += kLanes)
      fnmadd(scale, load(scores + s), match_scale * load(match_scores + s)).store(scores + s);
    grad_copy_scores[row][t].copy_from(scores);
  };
  const auto compute_losses = [&](Target* chunk, int64_t count) {
    parallel_for_dynamic(count, 64 * length + 4096, [&] {
      return [&, scratch = Scratch(2, length)](int64_t i) { compute_loss(chunk[i], scratch[0], scratch[1]); };
    });
  };
  const int64_t target_count = targets.size();
  if (!hidden) return compute_losses(targets.data(), target_count);

  OutputProjection projection(hidden, weight, bias, grad_hidden, grad_weight, grad_bias, target_count, softcap);
  for (int64_t start = 0; start < target_count; start += projection.chunk_size()) {
    const int64_t count = std::min(projection.chunk_size(), target_count - start);
    projection.forward(&targets[start], count);
    compute_losses(&targets[start], count);
    projection.backward(&targets[start], count);
  }
}

}  // namespace summ
