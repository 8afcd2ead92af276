#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace summ {

// The normalizer of a softmax. It is not stored as one log-sum-exp, in which a large maximum would absorb log(sum).
struct SoftmaxStats {
  float max = kLowest;
  float sum = 0;  // of exp(score - max)

  // An empty softmax has no finite score. Its probabilities are 0, and its log-probabilities are -inf.
  bool is_empty() const { return sum == 0; }
  float log_sum() const { return is_empty() ? kInfinity : std::log(sum); }
  float inverse_sum() const { return is_empty() ? 0 : 1 / sum; }

  // Reads exactly `count` scores. A non-null `exps`, which may alias them, receives exp(score - max), zero-padded.
  static SoftmaxStats from_scores(const float* scores, int64_t count, float* exps = nullptr) {
    const int64_t tail_start = count / kLanes * kLanes, tail_size = count - tail_start;
    const Vec tail = Vec::set(Vec(-kInfinity), Vec::loadu(scores + tail_start, tail_size), tail_size);
    Vec lane_max = at::vec::clamp_min(Vec(kLowest), tail);
    for (int64_t i = 0; i < tail_start; i += kLanes) lane_max = at::vec::clamp_min(lane_max, load(scores + i));
    const float max = reduce_max(lane_max);

    const auto term = [&](int64_t i, Vec score) SUMM_INLINE_LAMBDA {
      const Vec value = exp(score - Vec(max));
      if (exps) value.store(exps + i);
      return value;
    };
    const float sum = sum_vectors(tail_start, [&](int64_t i) SUMM_INLINE_LAMBDA { return term(i, load(scores + i)); });
    return {max, tail_size == 0 ? sum : sum + reduce_sum(term(tail_start, tail))};
  }
};

}  // namespace summ
