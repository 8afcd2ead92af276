// The forward pass of pointer attention with coverage. A cluster runs every step of one row, with the source's keys
// partitioned across its blocks' shared memory.
//
// A warp owns a range of positions from scoring to the coverage update, so a step's only cluster barrier is the softmax
// reduction.
#include "cuda/pointer/scoring.cuh"
#include "cuda/view.cuh"

namespace summ {
namespace {

struct PointerForwardArguments {
  TensorView query, keys, score_weight, coverage_weight, coverage, source_mask;
  TensorView attention, scores, final_coverage, coverage_loss, saved_attention, saved_coverage, saved_slope;
};

// The width is zero-padded to a multiple of kWarpColumns, and the position count to a multiple of kGroupSize.
template <typename T>
struct SharedStorage : Arena {
  int width, position_count;
  ClusterReducer<SoftmaxState>* reducer = allocate<ClusterReducer<SoftmaxState>>();
  T* keys = allocate<T>(int64_t{position_count} * width);
  float* queries = allocate<float>(2 * width);  // double-buffered by step
  float* score_weight = allocate<float>(width);
  float* coverage_weight = allocate<float>(width);
  float* coverage = allocate<float>(position_count);
  float* scores = allocate<float>(position_count);
  float* slopes = allocate<float>(position_count);
  bool* is_valid = allocate<bool>(position_count);

  __host__ __device__ SharedStorage(char* memory, int64_t slice_size, int64_t key_width)
      : Arena{memory},
        width(ceil_div(key_width, kWarpColumns) * kWarpColumns),
        position_count(ceil_div(slice_size, kGroupSize) * kGroupSize) {}

  // Called by a warp. Writes the scores of the group that starts at `first`, and their slopes d score / d coverage.
  __device__ void compute_scores(const float* query, int first) const {
    score_group<T, 1>(
        {query, score_weight, coverage_weight, width}, coverage + first,
        [&](int p, int a) { return load_vector<kVectorSize>(keys + (first + p) * width + a); },
        [&](int p, float score, float slope) {
          if (is_valid[first + p]) scores[first + p] = score, slopes[first + p] = slope;
        });
  }
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    run_pointer_forward(const __grid_constant__ PointerForwardArguments args) {
  const int64_t row = cluster_id(), source = row / (args.query.size[0] / args.keys.size[0]);
  const int64_t step_count = args.query.size[1];
  const int length = args.keys.size[1], width = args.keys.size[2], slice_size = ceil_div(length, cluster::num_blocks());
  const int base = cluster::block_rank() * slice_size, count = min(slice_size, length - base);  // may be negative
  const SharedStorage<T> storage(get_shared_memory(), slice_size, width);
  const int warp_positions = ceil_div(slice_size, kBlockWarps * kGroupSize) * kGroupSize;
  const int first = warp_id() * warp_positions, end = min(first + warp_positions, count);
  const auto load_query = [&](int64_t step, int a) {
    return step < step_count && a < width ? args.query.at<T>(row, step, a) : T(0.f);
  };

  for (int p = warp_id(); p < storage.position_count; p += kBlockWarps) {
    const bool is_valid = p < count && args.source_mask.is_valid(source, base + p);
    T* const key = storage.keys + p * storage.width;
    const int load_width = is_valid ? width : 0;
    load_in_batches(
        lane_id(), load_width, kWarpSize, [&](int a) { return args.keys.at<T>(source, base + p, a); },
        [&](int a, T value) { key[a] = value; });
    for (int a = load_width + lane_id(); a < storage.width; a += kWarpSize) key[a] = T(0.f);
    if (lane_id()) continue;
    storage.is_valid[p] = is_valid, storage.scores[p] = -INFINITY, storage.slopes[p] = 0;
    storage.coverage[p] = is_valid ? args.coverage.load_or_zero<float>(row, base + p) : 0;
  }
  for (int a = threadIdx.x; a < storage.width; a += kBlockThreads) {
    storage.queries[a] = float(load_query(0, a));
    storage.score_weight[a] = a < width ? args.score_weight.at<float>(a) : 0;
    storage.coverage_weight[a] = a < width ? args.coverage_weight.at<float>(a) : 0;
  }
  cluster::sync();  // barrier: loaded

  float local_loss = 0;  // a step's coverage loss is reduced along with the next step's softmax
  const bool writes_loss = cluster::block_rank() == 0 && threadIdx.x == 0;
  for (int64_t step = 0; step < step_count; ++step) {
    const T prefetched[] = {load_query(step + 1, threadIdx.x), load_query(step + 1, threadIdx.x + kBlockThreads)};
    for (int p = first; p < end; p += kGroupSize) {
      const bool* is_valid = storage.is_valid + p;
      if (is_valid[0] | is_valid[1] | is_valid[2] | is_valid[3])
        storage.compute_scores(storage.queries + (step & 1) * storage.width, p);
    }
    float* const next_query = storage.queries + (~step & 1) * storage.width;
    for (int a = threadIdx.x; a < storage.width; a += kBlockThreads) {
      next_query[a] = float(a < kBlockThreads       ? prefetched[0]
                            : a < 2 * kBlockThreads ? prefetched[1]
                                                    : load_query(step + 1, a));
    }
    __syncwarp();  // barrier: scored

    SoftmaxState local_softmax{-INFINITY, 0, local_loss};
    for (int p = first + lane_id(); p < end; p += kWarpSize) local_softmax.add_logit(storage.scores[p]);
    const SoftmaxState softmax = storage.reducer->reduce_sum(local_softmax, step);
    if (writes_loss && step) args.coverage_loss.at<float>(row, step - 1) = softmax.linear_sum;

    local_loss = 0;
    for (int p = first + lane_id(); p < end; p += kWarpSize) {
      const float score = storage.scores[p], coverage = storage.coverage[p];
      const float weight =
          score == -INFINITY ? 0 : expf(score - get_softmax_shift(softmax.max_logit)) / softmax.exp_sum;
      local_loss += weight < coverage || weight != weight ? weight : coverage;
      storage.coverage[p] = coverage + weight;
      args.scores.at<T>(row, step, base + p) = T(score);
      args.attention.at<T>(row, step, base + p) = T(weight);
      if (!args.saved_attention) continue;
      args.saved_attention.at<float>(row, step, base + p) = weight;
      args.saved_coverage.at<float>(row, step, base + p) = coverage;
      args.saved_slope.at<float>(row, step, base + p) = storage.slopes[p];
    }
    __syncwarp();  // barrier: coverage
  }

  for (int p = first + lane_id(); p < end; p += kWarpSize)
    args.final_coverage.at<float>(row, base + p) = storage.coverage[p];
  const SoftmaxState totals = storage.reducer->reduce_sum({-INFINITY, 0, local_loss}, step_count);
  if (writes_loss) args.coverage_loss.at<float>(row, step_count - 1) = totals.linear_sum;
}

// Requires non-empty tensors and a `coverage_weight`.
bool launch_pointer_forward(const PointerForwardArguments& args, const LaunchContext& context) {
  const int64_t length = args.keys.size[1], width = args.keys.size[2];
  if (width > context.device.max_shared_bytes) return false;
  return dispatch_dtype(args.keys.dtype, [&](auto type) {
    using T = decltype(type);
    const auto get_bytes = [&](int64_t slice_size) -> int64_t {
      return SharedStorage<T>(nullptr, slice_size, width).bytes;
    };
    const auto grid = plan_grid(context.device, args.query.size[0], length,
                                {kBlockWarps * kGroupSize, context.device.max_shared_bytes}, get_bytes);
    return grid && launch_kernel(run_pointer_forward<T>, context, *grid, args);
  });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(pointer_forward, summ::launch_pointer_forward)
