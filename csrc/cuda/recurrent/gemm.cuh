// A tensor-core GEMM for the few rows of one cluster: the weight is the MMA's A operand, and the rows are its N.
//
// Each call packs the weight in fragment order. A block caches its slice in shared memory if it fits, and otherwise
// streams it from L2. In units of 32-bit words, the fragments of all three dtypes have the same layout.
#pragma once

#include <algorithm>

#include "cuda/recurrent/layout.cuh"
#include "cuda/view.cuh"

namespace summ {

constexpr int kTileRows = 16;                   // the M of an MMA tile
constexpr int kChunkBytes = 64;                 // along K; a chunk is two MMAs
constexpr int kChunkFragments = 2 * kWarpSize;  // in one chunk of one tile

using Fragment = Vector<uint32_t, 4>;

// An [M,K] matrix and its zero-padded packed copy, which has [tile_count][chunk_count][2][kWarpSize] fragments. With g
// groups, packed index i is source index `(i % g) * (size / g) + i / g`, which makes a unit's gates adjacent.
struct PackedWeight {
  TensorView matrix;
  int row_groups, column_groups, tile_count, chunk_count;
  Fragment* fragments;

  __host__ __device__ int64_t count_fragments() const { return int64_t{tile_count} * chunk_count * kChunkFragments; }
  int64_t count_bytes() const { return count_fragments() * sizeof(Fragment); }
};

// Reserves the packed copy in `scratch`. `pack_weight` fills it.
template <typename T>
PackedWeight reserve_weight(Arena& scratch, const TensorView& matrix, int row_groups, int column_groups) {
  const int tile_count = ceil_div(matrix.size[0], kTileRows),
            chunk_count = ceil_div(matrix.size[1] * sizeof(T), kChunkBytes);
  PackedWeight weight{matrix, row_groups, column_groups, tile_count, chunk_count, nullptr};
  weight.fragments = scratch.allocate<Fragment>(weight.count_fragments());
  return weight;
}

// K is permuted so that a lane's 4 words of a chunk are adjacent, and match one vector load of the activations.
template <typename T>
static __global__ void pack_fragments(const __grid_constant__ PackedWeight weight, int block_count) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int row_count = weight.matrix.size[0], column_count = weight.matrix.size[1];
  const auto deinterleave = [](int index, int size, int group_count) {
    return index % group_count * (size / group_count) + index / group_count;
  };
  for (int i = blockIdx.x * kBlockThreads + threadIdx.x; i < weight.count_fragments();
       i += block_count * kBlockThreads) {
    const int lane = i % kWarpSize, half = i / kWarpSize % 2, chunk = i / kChunkFragments % weight.chunk_count;
    const int tile = i / kChunkFragments / weight.chunk_count;
    Vector<T, 4 * kPerWord> fragment;
#pragma unroll
    for (int j = 0; j < 4 * kPerWord; ++j) {
      const int word = j / kPerWord, row = tile * kTileRows + word % 2 * 8 + lane / 4;
      const int column = (chunk * 16 + lane % 4 * 4 + half * 2 + word / 2) * kPerWord + j % kPerWord;
      const bool in_bounds = row < row_count && column < column_count;
      fragment.data[j] =
          T(in_bounds ? weight.matrix.load_as_float(deinterleave(row, row_count, weight.row_groups),
                                                    deinterleave(column, column_count, weight.column_groups), 0)
                      : 0.f);
    }
    store_vector(weight.fragments + i, fragment);
  }
}

template <typename T>
bool pack_weight(const PackedWeight& weight, const LaunchContext& context) {
  const int block_count = std::min<int64_t>(ceil_div(weight.count_fragments(), kBlockThreads), context.device.sm_count);
  return launch_kernel(pack_fragments<T>, context, {block_count, 1, 0}, weight, block_count);
}

// A layer's input for each row of the cluster, in shared memory. Elements past K must be zero.
template <typename T>
struct Activations {
  int stride;  // an odd number of chunks, so that adjacent rows use different banks
  SharedArray<T> data;

  Activations(SharedAllocator& allocator, const PackedWeight& weight, const ClusterLayout& layout)
      : stride((weight.chunk_count | 1) * (kChunkBytes / sizeof(T))),
        data(allocator.allocate<T>(int64_t{stride} * layout.row_count)) {}

  __device__ T* operator[](int slot) const { return data + slot * stride; }
};

// One block's output columns of a linear layer. Warps partition the tiles, and use split-K if there are few tiles.
template <typename T>
class LinearSlice {
 public:
  // `slice_size` is a multiple of kTileRows.
  LinearSlice(SharedAllocator& allocator, const PackedWeight& weight, const ClusterLayout& layout, int slice_size)
      : row_count_(layout.row_count), chunk_count_(weight.chunk_count), tile_count_(slice_size / kTileRows) {
    while ((tile_count_ << (log_splits_ + 1)) <= kRecurrentWarps && (2 << log_splits_) <= chunk_count_) ++log_splits_;
    sums_ = allocator.allocate<float>(int64_t{get_stride()} * row_count_ << log_splits_);
  }

  // Reserves shared memory for the weight slice if enough remains. Call it after all other allocations.
  void try_reserve_cache(SharedAllocator& allocator, const ClusterLayout& layout) {
    const int64_t count = int64_t{tile_count_} * chunk_count_ * kChunkFragments;
    is_cached_ = allocator.bytes + count * int64_t{sizeof(Fragment)} <= layout.max_shared_bytes;
    if (is_cached_) cache_ = allocator.allocate<Fragment>(count);
  }

  // Copies the weight slice into its cache, if it has one. A block barrier must follow.
  __device__ void load_weight(const PackedWeight& weight) const {
    const BlockSlice tiles(weight.tile_count, tile_count_);
    const int tile_fragments = chunk_count_ * kChunkFragments;
    load_in_batches<4>(
        threadIdx.x, is_cached_ ? tiles.count * tile_fragments : 0, kRecurrentThreads,
        [&](int i) { return weight.fragments[tiles.first * tile_fragments + i]; },
        [&](int i, const Fragment& fragment) { cache_[i] = fragment; });
  }

  // Called by every thread of the block. `get_output` can read the result after a block barrier.
  __device__ void run_gemm(const PackedWeight& weight, const Activations<T>& input) const {
    const BlockSlice tiles(weight.tile_count, tile_count_);
    const int group = lane_id() / 4, quad = lane_id() % 4, split_count = 1 << log_splits_;
    // The columns of an MMA are independent, so unused columns may duplicate the last row.
    const auto* const row = reinterpret_cast<const Fragment*>(input[min(group, row_count_ - 1)]) + quad;
    for (int task = warp_id(); task < tiles.count << log_splits_; task += kRecurrentWarps) {
      const int tile = task >> log_splits_, split = task & (split_count - 1);
      const int offset = tile * chunk_count_ * kChunkFragments + lane_id();
      const Fragment* const fragments =
          is_cached_ ? cache_ + offset : weight.fragments + (tiles.first * chunk_count_ * kChunkFragments + offset);
      float even[4] = {}, odd[4] = {};
#pragma unroll 4
      for (int chunk = split; chunk < chunk_count_; chunk += split_count) {
        const Fragment first = fragments[chunk * kChunkFragments],
                       second = fragments[chunk * kChunkFragments + kWarpSize];
        const Fragment activations = row[chunk * 4];
        accumulate_mma<T>(even, first.data, activations.data[0], activations.data[1]);
        accumulate_mma<T>(odd, second.data, activations.data[2], activations.data[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = 2 * quad + i % 2, column = tile * kTileRows + i / 2 * 8 + group;
        if (slot < row_count_) sums_[(split * row_count_ + slot) * get_stride() + column] = even[i] + odd[i];
      }
    }
  }

  // Sums the split-K partials of kCount columns, starting at column `kCount * index` of the slice, for row `slot`.
  template <int kCount>
  __device__ Vector<float, kCount> get_output(int slot, int index) const {
    Vector<float, kCount> total{};
#pragma unroll 4
    for (int split = 0; split < 1 << log_splits_; ++split) {
      const auto partial = load_vector<kCount>(sums_ + (split * row_count_ + slot) * get_stride() + kCount * index);
#pragma unroll
      for (int i = 0; i < kCount; ++i) total.data[i] += partial.data[i];
    }
    return total;
  }

 private:
  __host__ __device__ int get_stride() const { return tile_count_ * kTileRows + 4; }  // padded to avoid bank conflicts

  int row_count_, chunk_count_, tile_count_, log_splits_ = 0;
  bool is_cached_ = false;
  SharedArray<Fragment> cache_;
  SharedArray<float> sums_;  // [split][row][stride]
};

}  // namespace summ
