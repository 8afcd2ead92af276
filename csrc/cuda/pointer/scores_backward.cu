// The gradients of pointer attention's queries, keys and weights, which share one evaluation of each tanh.
//
// A cluster takes 32 key columns of one source, one per lane, and partitions the positions among its warps. The keys
// and their gradients stay in registers for all of the source's queries (every step of every beam).
#include "cuda/reduce.cuh"
#include "cuda/view.cuh"

namespace summ {
namespace {

constexpr int kPositionsPerWarp = 32;            // an upper bound
constexpr int kQueriesPerBarrier = kBlockWarps;  // after the barrier, each warp reduces one query's gradient
constexpr int kQueriesPerVector = 4;
static_assert(kPositionsPerWarp == kWarpSize, "each lane loads one of its warp's positions into shared memory");

struct ScoresBackwardArguments {
  TensorView total_grad_scores, query, keys, score_weight, coverage_weight, source_mask, coverage;
  TensorView grad_query, grad_keys, grad_weights;  // `grad_weights` is [B,2,A]: a partial sum for each source
};

using QueryVector = Vector<float, kQueriesPerVector>;

struct SharedStorage {
  QueryVector grads[kQueriesPerBarrier / kQueriesPerVector][kBlockThreads];
  QueryVector coverage[kQueriesPerBarrier / kQueriesPerVector][kBlockThreads];
  float queries[kQueriesPerBarrier][kWarpSize];
  float warp_sums[kQueriesPerBarrier][kBlockWarps][kWarpSize], block_sums[2][kQueriesPerBarrier][kWarpSize];

  // Returns the cluster-wide sum of `warp_sums[w]` in warp w of block 0. `iteration` must alternate in parity.
  __device__ float reduce_sum(int iteration) {
    __syncthreads();  // barrier: warp sums
    float total = 0;
    for (int warp = 0; warp < kBlockWarps; ++warp) total += warp_sums[warp_id()][warp][lane_id()];
    float* const block_sum = &block_sums[iteration & 1][warp_id()][lane_id()];
    *block_sum = total;
    cluster::sync();  // barrier: block sums
    for (int rank = 1; rank < cluster::num_blocks() && cluster::block_rank() == 0; ++rank)
      total += *cluster::map_shared_rank(block_sum, rank);
    return total;
  }
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_pointer_scores_backward(const __grid_constant__ ScoresBackwardArguments args) {
  const int length = args.keys.size[1], width = args.keys.size[2], tile_count = ceil_div(width, kWarpSize);
  const int source = cluster_id() / tile_count, a = cluster_id() % tile_count * kWarpSize + lane_id();
  const int beam_count = args.query.size[0] / args.keys.size[0], step_count = args.query.size[1];
  const int query_count = beam_count * step_count;
  const int warp_positions = ceil_div(length, cluster::num_blocks() * kBlockWarps);
  const int first = (cluster::block_rank() * kBlockWarps + warp_id()) * warp_positions;
  const int count = min(warp_positions, length - first);  // may be negative
  const bool has_column = a < width, is_writer = has_column && cluster::block_rank() == 0;
  const bool is_lane_valid = lane_id() < count && args.source_mask.is_valid(source, first + lane_id());
  const unsigned valid_mask = __ballot_sync(kFullWarpMask, is_lane_valid);
  const auto get_row = [&](int query_index) { return int64_t{source} * beam_count + query_index / step_count; };
  SharedStorage& storage = *reinterpret_cast<SharedStorage*>(get_shared_memory());

  const float score_weight = has_column ? args.score_weight.at<float>(a) : 0;
  const float coverage_weight = has_column ? args.coverage_weight.load_or_zero<float>(a) : 0;
  float keys[kPositionsPerWarp], grad_keys[kPositionsPerWarp] = {}, grad_score_weight = 0, grad_coverage_weight = 0;
  T loaded[kPositionsPerWarp];  // branch-free, so that all loads are in flight at once; masked keys are unused
#pragma unroll
  for (int p = 0; p < kPositionsPerWarp; ++p)
    loaded[p] = args.keys.at<T>(source, min(first + p, length - 1), min(a, width - 1));
#pragma unroll
  for (int p = 0; p < kPositionsPerWarp; ++p) keys[p] = float(loaded[p]);

  int iteration = 0;
  for (int start = 0; start < query_count; start += kQueriesPerBarrier, ++iteration) {
    const int query_index = start + warp_id();
    storage.queries[warp_id()][lane_id()] =
        has_column && query_index < query_count
            ? float(args.query.at<T>(get_row(query_index), query_index % step_count, a))
            : 0;
    int64_t row = get_row(start);
    int step = start % step_count;
#pragma unroll
    for (int chunk = 0; chunk < kQueriesPerBarrier / kQueriesPerVector; ++chunk) {
      QueryVector grads{}, coverage{};
#pragma unroll
      for (int i = 0; i < kQueriesPerVector; ++i) {
        if (is_lane_valid && start + chunk * kQueriesPerVector + i < query_count) {
          grads.data[i] = args.total_grad_scores.at<float>(row, step, first + lane_id());
          coverage.data[i] = args.coverage.load_or_zero<float>(row, step, first + lane_id());
        }
        if (++step == step_count) step = 0, ++row;
      }
      storage.grads[chunk][threadIdx.x] = grads, storage.coverage[chunk][threadIdx.x] = coverage;
    }
    __syncthreads();  // barrier: staged

#pragma unroll 1
    for (int chunk = 0; chunk < kQueriesPerBarrier / kQueriesPerVector; ++chunk) {
      // Blocked summation limits the rounding error over many queries.
      float queries[kQueriesPerVector], grad_queries[kQueriesPerVector] = {}, score_partial = 0, coverage_partial = 0;
#pragma unroll
      for (int i = 0; i < kQueriesPerVector; ++i)
        queries[i] = storage.queries[chunk * kQueriesPerVector + i][lane_id()];
#pragma unroll
      for (int p = 0; p < kPositionsPerWarp; ++p) {
        if (!(valid_mask >> p & 1)) continue;
        const QueryVector grads = storage.grads[chunk][warp_id() * kPositionsPerWarp + p];
        const QueryVector coverage = storage.coverage[chunk][warp_id() * kPositionsPerWarp + p];
#pragma unroll
        for (int i = 0; i < kQueriesPerVector; ++i) {
          const float hidden = compute_tanh<T>(fmaf(coverage.data[i], coverage_weight, keys[p] + queries[i]));
          const float grad = grads.data[i] * fmaf(-hidden, hidden, 1.f);
          grad_keys[p] += grad;
          grad_queries[i] += grad;
          score_partial = fmaf(grads.data[i], hidden, score_partial);
          coverage_partial = fmaf(grad, coverage.data[i], coverage_partial);
        }
      }
      grad_score_weight += score_partial, grad_coverage_weight += coverage_partial;
#pragma unroll
      for (int i = 0; i < kQueriesPerVector; ++i)
        storage.warp_sums[chunk * kQueriesPerVector + i][warp_id()][lane_id()] = grad_queries[i];
    }
    const float total = storage.reduce_sum(iteration) * score_weight;
    if (args.grad_query && is_writer && query_index < query_count)
      args.grad_query.at<T>(get_row(query_index), query_index % step_count, a) = T(total);
  }

  if (args.grad_keys) {
#pragma unroll
    for (int p = 0; p < kPositionsPerWarp; ++p) {
      if (has_column && p < count)
        args.grad_keys.at<T>(source, first + p, a) = T(valid_mask >> p & 1 ? grad_keys[p] * score_weight : 0.f);
    }
    storage.warp_sums[0][warp_id()][lane_id()] = grad_score_weight;
    storage.warp_sums[1][warp_id()][lane_id()] = grad_coverage_weight * score_weight;
    const float total = storage.reduce_sum(iteration);
    if (is_writer && warp_id() < 2) args.grad_weights.at<float>(source, warp_id(), a) = total;
  }
  // No block may exit while block 0 reads its shared memory.
  cluster::sync();  // barrier: exit
}

// Requires non-empty tensors, `coverage` if `coverage_weight` is set, and `grad_weights` if `grad_keys` is set.
bool launch_pointer_scores_backward(const ScoresBackwardArguments& args, const LaunchContext& context) {
  const int64_t source_count = args.keys.size[0], cluster_count = source_count * ceil_div(args.keys.size[2], kWarpSize);
  if (args.query.size[0] / source_count * args.query.size[1] > INT32_MAX - kQueriesPerBarrier ||
      args.keys.size[2] > INT32_MAX / 2)
    return false;
  const auto get_bytes = [](int64_t) -> int64_t { return sizeof(SharedStorage); };
  const auto grid = plan_grid(context.device, cluster_count, args.keys.size[1],
                              {kBlockWarps * kPositionsPerWarp / 4, kBlockWarps * kPositionsPerWarp}, get_bytes);
  return grid && dispatch_dtype(args.keys.dtype, [&](auto type) {
           return launch_kernel(run_pointer_scores_backward<decltype(type)>, context, *grid, args);
         });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(pointer_scores_backward, summ::launch_pointer_scores_backward)
