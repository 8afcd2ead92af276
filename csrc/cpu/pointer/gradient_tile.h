// The microkernel of additive attention's backward pass.
#pragma once

#include "cpu/pointer/scorer.h"

namespace summ {

// Long sums are blocked by this many tiles or steps, which limits their rounding error.
constexpr int64_t kSumBlockSize = 256;

// Accumulates one step's gradients for one tile of positions. With g = grad_score * (1 - tanh^2), it adds g to
// grad_query and grad_key, coverage * g to grad_coverage_weight, and grad_score * tanh to grad_score_weight. The caller
// multiplies the first three by the score weight.
struct GradientTile {
  const float* key[kTilePositions];
  int64_t tile_stride;  // from a key to the corresponding key of the next tile
  float grad_score[kTilePositions], coverage[kTilePositions];
  float *grad_key[kTilePositions], *grad_score_weight, *grad_coverage_weight;

  // A partial tile repeats its last key, with a zero gradient.
  void set_keys(InputMatrix keys, int64_t count) {
    for (int i = 0; i < kTilePositions; ++i) key[i] = keys[std::min<int64_t>(i, count - 1)];
    tile_stride = kTilePositions * keys.stride;
  }
  void set_step(const float* grad_scores, const float* coverages, int64_t count) {
    for (int i = 0; i < kTilePositions; ++i) {
      grad_score[i] = i < count ? grad_scores[i] : 0;
      coverage[i] = i < count ? coverages[i] : 0;
    }
  }

  // Without kNeedsKeyGrads, it updates only grad_query.
  template <bool kHasCoverage, bool kNeedsKeyGrads>
  void add_gradients(const float* query, const float* coverage_weight, float* grad_query, int64_t width) const {
    const GradientTile tile = *this;  // a local copy cannot alias the stores below
    for (int64_t a = 0; a < width; a += kLanes) {
      auto x = make_zeros<kTilePositions>();
      unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
        // A caller that runs one step at a time reads each key only once.
        if constexpr (!kNeedsKeyGrads) __builtin_prefetch(tile.key[i] + tile.tile_stride + a);
        x[i] = load(tile.key[i] + a) + load(query + a);
        if constexpr (kHasCoverage) x[i] = fmadd(Vec(tile.coverage[i]), load(coverage_weight + a), x[i]);
      });
      tanh(x);
      Vec query_sum = load(grad_query + a), score_weight_sum, coverage_weight_sum;
      if constexpr (kNeedsKeyGrads) score_weight_sum = load(tile.grad_score_weight + a);
      if constexpr (kNeedsKeyGrads && kHasCoverage) coverage_weight_sum = load(tile.grad_coverage_weight + a);
      unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
        const Vec grad(tile.grad_score[i]), scaled = grad * x[i], g = fnmadd(scaled, x[i], grad);
        query_sum = query_sum + g;
        if constexpr (kNeedsKeyGrads) {
          (load(tile.grad_key[i] + a) + g).store(tile.grad_key[i] + a);
          score_weight_sum = score_weight_sum + scaled;
          if constexpr (kHasCoverage) coverage_weight_sum = fmadd(Vec(tile.coverage[i]), g, coverage_weight_sum);
        }
      });
      query_sum.store(grad_query + a);
      if constexpr (kNeedsKeyGrads) score_weight_sum.store(tile.grad_score_weight + a);
      if constexpr (kNeedsKeyGrads && kHasCoverage) coverage_weight_sum.store(tile.grad_coverage_weight + a);
    }
  }

  template <bool kNeedsKeyGrads>
  static auto select_kernel(bool has_coverage) {
    return has_coverage ? &GradientTile::add_gradients<true, kNeedsKeyGrads>
                        : &GradientTile::add_gradients<false, kNeedsKeyGrads>;
  }
};

}  // namespace summ
