// The mixture of the vocabulary and copy distributions for one row. The loss and the log-probabilities share it.
#pragma once

#include "cpu/softmax.h"
#include "cpu/view.h"

namespace summ {

// Converts one row of copy scores to a padded float row, with -inf at the masked positions and in the padding.
inline void load_masked_scores(const View& scores, const View& mask, float* destination) {
  scores.copy_to(destination, -kInfinity);
  for (int64_t s = 0; s < mask.size[0]; ++s) destination[s] = mask.at<bool>(s) ? destination[s] : -kInfinity;
}

class CopyMixture {
 public:
  // With a null `gate`, the components share one softmax. That equals a gate logit of the difference between their
  // log-sum-exps. An empty component has weight 0.
  CopyMixture(SoftmaxStats vocab, SoftmaxStats source, const float* gate) : has_gate_(gate) {
    const float vocab_log_sum = vocab.log_sum(), source_log_sum = source.log_sum();
    const float logit = source.is_empty()  ? kInfinity
                        : vocab.is_empty() ? -kInfinity
                        : gate             ? *gate
                                           : (vocab.max - source.max) + (vocab_log_sum - source_log_sum);
    const float softplus = std::log1p(std::exp(-std::abs(logit)));
    const float log_p_generate = std::min(logit, 0.f) - softplus, log_p_copy = std::min(-logit, 0.f) - softplus;
    p_generate_ = std::exp(log_p_generate);
    p_copy_ = std::exp(log_p_copy);
    generate_log_prob = {vocab.max, log_p_generate - vocab_log_sum};
    copy_log_prob = {source.max, log_p_copy - source_log_sum};
  }

  // Maps a vocabulary logit or a copy score to its log-probability in the mixture.
  struct LogProbFunction {
    float max, offset;
    template <typename T>
    SUMM_INLINE T operator()(T x) const {
      return (x - T(max)) + T(offset);
    }
  } generate_log_prob, copy_log_prob;

  // grad_logit = grad_log_prob - vocab_scale * softmax(logits), and likewise for a copy score with source_scale.
  struct Gradients {
    float vocab_scale, source_scale, grad_gate;
  };
  // Each argument is the sum of the gradients of that component's log-probabilities.
  Gradients compute_gradients(float grad_generate, float grad_copy) const {
    if (has_gate_) return {grad_generate, grad_copy, grad_generate * p_copy_ - grad_copy * p_generate_};
    return {(grad_generate + grad_copy) * p_generate_, (grad_generate + grad_copy) * p_copy_, 0};
  }

 private:
  bool has_gate_;
  float p_generate_, p_copy_;
};

}  // namespace summ
