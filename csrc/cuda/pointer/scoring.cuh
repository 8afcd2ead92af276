// Additive attention scores for a group of source positions, computed by one warp.
#pragma once

#include "cuda/reduce.cuh"

namespace summ {

constexpr int kGroupSize = 4;   // positions that share a load of the query and the weights
constexpr int kVectorSize = 4;  // columns in one vector load
constexpr int kWarpColumns = kWarpSize * kVectorSize;

// Vectors in shared memory, each zero-padded to `width`, which is a multiple of kWarpColumns.
struct ScoringVectors {
  const float *query, *score_weight, *coverage_weight;
  int width;
};

// Calls `store(p, score, slope)` in lane p for each position p of the group, where slope is d score / d coverage.
// `load_key(p, a)` returns kVectorSize columns of key p, starting at a. kUnrollCount loads per key are in flight.
template <typename T, int kUnrollCount, typename LoadKey, typename Store>
__device__ void score_group(const ScoringVectors& vectors, const float* group_coverage, const LoadKey& load_key,
                            const Store& store) {
  const auto coverage = load_vector<kGroupSize>(group_coverage);
  float scores[kGroupSize] = {}, slopes[kGroupSize] = {};
  for (int start = lane_id() * kVectorSize; start < vectors.width; start += kUnrollCount * kWarpColumns) {
    Vector<T, kVectorSize> keys[kUnrollCount][kGroupSize];
#pragma unroll
    for (int i = 0; i < kUnrollCount * kGroupSize; ++i)
      keys[i / kGroupSize][i % kGroupSize] = load_key(i % kGroupSize, start + i / kGroupSize * kWarpColumns);
#pragma unroll
    for (int pass = 0; pass < kUnrollCount; ++pass) {
      const int a = start + pass * kWarpColumns;
      if (a >= vectors.width) break;
      const auto query = load_vector<kVectorSize>(vectors.query + a);
      const auto score_weight = load_vector<kVectorSize>(vectors.score_weight + a);
      const auto coverage_weight = load_vector<kVectorSize>(vectors.coverage_weight + a);
#pragma unroll
      for (int p = 0; p < kGroupSize; ++p) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          const float preactivation =
              fmaf(coverage.data[p], coverage_weight.data[i], float(keys[pass][p].data[i]) + query.data[i]);
          const float hidden = compute_tanh<T>(preactivation);
          scores[p] = fmaf(hidden, score_weight.data[i], scores[p]);
          slopes[p] = fmaf(fmaf(-hidden, hidden, 1.f), score_weight.data[i] * coverage_weight.data[i], slopes[p]);
        }
      }
    }
  }
#pragma unroll
  for (int p = 0; p < kGroupSize; ++p) {
    const float score = warp_reduce_sum(scores[p]), slope = warp_reduce_sum(slopes[p]);
    if (lane_id() == p) store(p, score, slope);
  }
}

// The derivative of `min(attention, coverage)` with respect to `attention`. A tie gives 0.5, as in torch.minimum.
__device__ inline float get_attention_fraction(float attention, float coverage) {
  return attention == coverage ? 0.5f : attention < coverage;
}

}  // namespace summ
