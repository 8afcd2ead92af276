// Additive attention for one query: its scores, and its gradient.
#pragma once

#include "cpu/gemm.h"

namespace summ {

// The number of source positions whose tanh evaluations are interleaved.
constexpr int kTilePositions = 4;
// The cost of one tanh and its surrounding sums, in multiply-adds.
constexpr int64_t kTanhCost = 16;

// Both methods take `count` padded rows of keys. They use several threads only outside a parallel region.
class AdditiveScorer {
 public:
  AdditiveScorer(const View& score_weight, const View& coverage_weight, bool needs_derivatives);

  // scores = dot(tanh(keys + query + coverage * coverage_weight), score_weight). With `needs_derivatives` and a
  // coverage weight, it also writes derivatives = d scores / d coverage.
  void compute_scores(InputMatrix keys, int64_t count, const float* query, const float* coverage, float* scores,
                      float* derivatives) const;
  void compute_query_grad(InputMatrix keys, int64_t count, const float* query, const float* coverage,
                          const float* grad_scores, float* grad_query) const;

 private:
  enum { kScoreWeight, kCoverageWeight, kWeightProduct };  // the rows of weights_

  template <bool kHasCoverage, bool kNeedsDerivatives>
  void score_tile(InputMatrix keys, int64_t count, const float* query, const float* coverage, float* scores,
                  float* derivatives) const;

  int64_t width_;
  bool has_coverage_, needs_derivatives_;
  Scratch weights_;
};

}  // namespace summ
