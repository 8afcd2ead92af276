#include "cpu/pointer/scorer.h"

#include "cpu/parallel.h"
#include "cpu/pointer/gradient_tile.h"

namespace summ {

AdditiveScorer::AdditiveScorer(const View& score_weight, const View& coverage_weight, bool needs_derivatives)
    : width_(pad_to_lanes(score_weight.size[0])),
      has_coverage_(coverage_weight),
      needs_derivatives_(has_coverage_ && needs_derivatives),
      weights_(3, width_) {
  weights_.fill_zero();
  score_weight.copy_to(weights_[kScoreWeight]);
  coverage_weight.copy_to(weights_[kCoverageWeight]);
  for (int64_t a = 0; a < width_; ++a)
    weights_[kWeightProduct][a] = weights_[kScoreWeight][a] * weights_[kCoverageWeight][a];
}

template <bool kHasCoverage, bool kNeedsDerivatives>
void AdditiveScorer::score_tile(InputMatrix keys, int64_t count, const float* query, const float* coverage,
                                float* scores, float* derivatives) const {
  const float *score_weight = weights_[kScoreWeight], *coverage_weight = weights_[kCoverageWeight];
  const float *weight_product = weights_[kWeightProduct], *key[kTilePositions];
  auto tile_coverage = make_zeros<kTilePositions>();
  auto score = make_zeros<kTilePositions>(), derivative = make_zeros<kTilePositions>();
  unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
    const int64_t position = std::min<int64_t>(i, count - 1);  // a partial tile repeats its last position
    key[i] = keys[position];
    tile_coverage[i] = Vec(coverage[position]);
  });
  for (int64_t a = 0; a < width_; a += kLanes) {
    auto x = make_zeros<kTilePositions>();
    unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
      __builtin_prefetch(key[i] + kTilePositions * keys.stride + a);  // the next tile
      x[i] = load(key[i] + a) + load(query + a);
      if constexpr (kHasCoverage) x[i] = fmadd(tile_coverage[i], load(coverage_weight + a), x[i]);
    });
    tanh(x);
    unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
      score[i] = fmadd(x[i], load(score_weight + a), score[i]);
      if constexpr (kNeedsDerivatives)
        derivative[i] = fmadd(fnmadd(x[i], x[i], Vec(1.f)), load(weight_product + a), derivative[i]);
    });
  }
  unroll<kTilePositions>([&](int i) SUMM_INLINE_LAMBDA {
    if (i >= count) return;
    scores[i] = reduce_sum(score[i]);
    if constexpr (kNeedsDerivatives) derivatives[i] = reduce_sum(derivative[i]);
  });
}

void AdditiveScorer::compute_scores(InputMatrix keys, int64_t count, const float* query, const float* coverage,
                                    float* scores, float* derivatives) const {
  const auto kernel = needs_derivatives_ ? &AdditiveScorer::score_tile<true, true>
                      : has_coverage_    ? &AdditiveScorer::score_tile<true, false>
                                         : &AdditiveScorer::score_tile<false, false>;
  parallel_for_static(ceil_div(count, kTilePositions), kTilePositions * width_ * kTanhCost, [&] {
    return [&](int64_t tile) {
      const int64_t start = tile * kTilePositions;
      (this->*kernel)({keys[start], keys.stride}, std::min<int64_t>(kTilePositions, count - start), query,
                      coverage + start, scores + start, derivatives + start);
    };
  });
}

void AdditiveScorer::compute_query_grad(InputMatrix keys, int64_t count, const float* query, const float* coverage,
                                        const float* grad_scores, float* grad_query) const {
  constexpr int64_t kBlockPositions = kSumBlockSize * kTilePositions;
  const auto kernel = GradientTile::select_kernel<false>(has_coverage_);
  // The threads split the columns, so no sum depends on the thread count.
  const int64_t vector_count = width_ / kLanes;
  const int64_t thread_count = choose_thread_count(vector_count, count * kLanes * kTanhCost);
  const Scratch block_sum(1, width_);
  std::fill_n(grad_query, width_, 0.f);
  run_partitions(thread_count, [&](int64_t thread) {
    const int64_t first = vector_count * thread / thread_count * kLanes;
    const int64_t width = vector_count * (thread + 1) / thread_count * kLanes - first;
    GradientTile tile;
    for (int64_t block = 0; block < count; block += kBlockPositions) {
      std::fill_n(block_sum[0] + first, width, 0.f);
      for (int64_t start = block; start < std::min(count, block + kBlockPositions); start += kTilePositions) {
        tile.set_keys({keys[start] + first, keys.stride}, count - start);
        tile.set_step(grad_scores + start, coverage + start, count - start);
        (tile.*kernel)(query + first, weights_[kCoverageWeight] + first, block_sum[0] + first, width);
      }
      for (int64_t a = first; a < first + width; a += kLanes)
        fmadd(load(block_sum[0] + a), load(weights_[kScoreWeight] + a), load(grad_query + a)).store(grad_query + a);
    }
  });
}

}  // namespace summ
