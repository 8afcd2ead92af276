// How a persistent recurrent kernel partitions a batch among clusters, and a row among threads.
//
// A cluster runs every step of up to 8 rows. Each block owns a slice of the weights' output columns, and the blocks
// all-gather each layer's result through distributed shared memory. Within a block, each row has a group of warps.
#pragma once

#include <optional>

#include "cuda/reduce.cuh"

namespace summ {

constexpr int kRecurrentWarps = 16, kRecurrentThreads = kRecurrentWarps * kWarpSize;
constexpr int kMaxClusterRows = 8;  // the N of an MMA tile

struct ClusterLayout {
  int cluster_size;
  int row_count;  // per cluster; a power of two
  int max_shared_bytes;

  int row_threads = kRecurrentThreads / row_count;

  // `total / cluster_size`, rounded up to `multiple`. The slices of the last blocks may be shorter or empty.
  int get_slice_size(int64_t total, int multiple) const { return ceil_div(total, cluster_size * multiple) * multiple; }
};

// An array in shared memory. The host computes the offsets, so they are kernel parameters and use no registers.
template <typename T>
struct SharedArray {
  int offset = 0;

  __device__ operator T*() const { return reinterpret_cast<T*>(get_shared_memory() + offset); }
};

struct SharedAllocator {
  int64_t bytes = 0;

  template <typename T>
  SharedArray<T> allocate(int64_t count) {
    const int offset = bytes;
    bytes += ceil_div(count * sizeof(T), 16) * 16;
    return {offset};
  }
};

// The calling thread's position among the threads of its row.
struct RowThread {
  int count, slot, index;  // `slot` is the row's index in its cluster

  __device__ explicit RowThread(const ClusterLayout& layout)
      : count(layout.row_threads), slot(threadIdx.x / count), index(threadIdx.x % count) {}
};

// The calling block's range of items, [first, first + count).
struct BlockSlice {
  int first, count;

  __device__ BlockSlice(int total, int slice_size)
      : first(cluster::block_rank() * slice_size), count(max(min(slice_size, total - first), 0)) {}
};

// Writes `value` to `address` in every block's shared memory. The next cluster barrier makes it visible.
template <typename T>
__device__ void broadcast_value(T* address, const T& value) {
#pragma unroll
  for (int rank = 0; rank < kMaxClusterSize; ++rank) {
    if (rank < cluster::num_blocks()) *cluster::map_shared_rank(address, rank) = value;
  }
}

template <typename T, int kCount>
__device__ void broadcast_vector(T* address, const Vector<T, kCount>& vector) {
  broadcast_value(reinterpret_cast<Words<T, kCount>*>(address), convert_to_words(vector));
}

// Zero-fills shared memory, which initializes all padding. Ends with a block barrier.
__device__ inline void zero_shared_memory(int bytes) {
  auto* const memory = reinterpret_cast<Vector<float, 4>*>(get_shared_memory());
  for (int i = threadIdx.x; i < bytes / 16; i += kRecurrentThreads) memory[i] = {};
  __syncthreads();  // barrier: zeroed
}

// The cost of one step if a single block ran all of it.
struct StepCost {
  int barrier_count;
  int64_t weight_bytes;
  int64_t row_cycles;  // for each row
};

struct LaunchPlan {
  ClusterLayout layout;
  Grid grid;
};

// Returns the layout with the lowest estimated cycle count for `direction_count` passes over `row_count` rows.
// `get_shared_bytes(layout)` is one block's shared memory. A thread holds the state of at most one hidden unit.
template <typename Kernel, typename GetSharedBytes>
std::optional<LaunchPlan> choose_plan(Kernel kernel, const LaunchContext& context, int64_t direction_count,
                                      int64_t row_count, int64_t unit_count, StepCost cost,
                                      const GetSharedBytes& get_shared_bytes) {
  constexpr double kBarrierCycles = 1000, kWeightBytesPerCycle = 64, kMinRowCycles = 100;
  std::optional<LaunchPlan> best;
  double best_cycles = INFINITY;
  for (int cluster_size = 1; cluster_size <= context.device.max_cluster_size; cluster_size *= 2) {
    const int resident_clusters = count_resident_clusters(kernel, context, cluster_size, kRecurrentThreads);
    for (int cluster_rows = 1; resident_clusters && cluster_rows <= kMaxClusterRows; cluster_rows *= 2) {
      const ClusterLayout layout{cluster_size, cluster_rows, context.device.max_shared_bytes};
      const int64_t cluster_count = direction_count * ceil_div(row_count, cluster_rows);
      if (cluster_count * cluster_size > INT32_MAX || ceil_div(unit_count, cluster_size) > layout.row_threads) continue;
      const int64_t bytes = get_shared_bytes(layout);
      const double latency =
          cost.barrier_count * kBarrierCycles * (cluster_size == 1 ? 0.5 : 1) + cluster_rows * kMinRowCycles;
      const double work = cost.weight_bytes / kWeightBytesPerCycle + double(cluster_rows) * cost.row_cycles;
      const double cycles = ceil_div(cluster_count, resident_clusters) * (latency + work / cluster_size);
      if (bytes > context.device.max_shared_bytes || cycles >= best_cycles) continue;
      best = LaunchPlan{layout, {cluster_count, cluster_size, bytes, kRecurrentThreads}};
      best_cycles = cycles;
    }
  }
  return best;
}

}  // namespace summ
