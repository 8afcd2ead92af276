// Reductions and shared helpers. Each reduction has a fixed order, so it is deterministic and equal in all threads.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/vector.cuh"

namespace summ {

constexpr unsigned kFullWarpMask = ~0u;

__device__ inline int lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_id() { return threadIdx.x / kWarpSize; }
__device__ inline int64_t cluster_id() { return blockIdx.x / cluster::num_blocks(); }

namespace cluster {
__device__ inline void sync() { barrier_arrive(), barrier_wait(); }

// A split cluster barrier that runs `work` between arrive and wait. It does not order the memory accesses of `work`.
template <typename Work>
__device__ void sync_with_overlap(const Work& work) {
  barrier_arrive();
  work();
  barrier_wait();
}
}  // namespace cluster

template <typename Input>
__device__ float compute_tanh(float x) {
  return std::is_same_v<Input, float> ? tanhf(x) : approximate_tanh(x);
}

// The value to subtract before exp. It is 0 for a fully masked row, which avoids inf - inf.
__device__ inline float get_softmax_shift(float max_logit) { return max_logit == -INFINITY ? 0.f : max_logit; }

__device__ inline float warp_reduce_sum(float value) {
  for (int mask = kWarpSize / 2; mask; mask /= 2) value += __shfl_xor_sync(kFullWarpMask, value, mask);
  return value;
}

// Ignores NaN.
template <typename T>
__device__ T warp_reduce_max(T value) {
  for (int mask = kWarpSize / 2; mask; mask /= 2) {
    const T other = __shfl_xor_sync(kFullWarpMask, value, mask);
    value = other > value || value != value ? other : value;
  }
  return value;
}

// Online softmax state: the sum of exp(logit) is exp(max_logit) * exp_sum. `linear_sum` is reduced along with it.
struct alignas(16) SoftmaxState {
  float max_logit = -INFINITY, exp_sum = 0, linear_sum = 0;
  float padding = 0;  // without this field, nvcc copies the struct one byte at a time

  __device__ void add_logit(float logit) { *this += {logit, logit == -INFINITY ? 0.f : 1.f}; }
  __device__ void operator+=(const SoftmaxState& other) {
    const float shift = get_softmax_shift(fmaxf(max_logit, other.max_logit));
    exp_sum = exp_sum * expf(max_logit - shift) + other.exp_sum * expf(other.max_logit - shift);
    max_logit = fmaxf(max_logit, other.max_logit);
    linear_sum += other.linear_sum;
  }
};

__device__ inline SoftmaxState warp_reduce_sum(const SoftmaxState& local) {
  const float max_logit = warp_reduce_max(local.max_logit);
  return {max_logit, warp_reduce_sum(local.exp_sum * expf(local.max_logit - get_softmax_shift(max_logit))),
          warp_reduce_sum(local.linear_sum)};
}

// A cluster-wide all-reduce with one barrier. Each warp writes its partial sum to every block, so all blocks must have
// started. Double buffering keeps a warp that runs ahead from overwriting values that another has not yet read.
template <typename T>
struct ClusterReducer {
  T partials[2][kMaxClusterSize * kBlockWarps];

  // `iteration` must alternate in parity between successive calls.
  __device__ T reduce_sum(const T& local, int64_t iteration) {
    T* const buffer = partials[iteration & 1];
    const T partial = warp_reduce_sum(local);
    if (lane_id() < cluster::num_blocks())
      cluster::map_shared_rank(buffer, lane_id())[cluster::block_rank() * kBlockWarps + warp_id()] = partial;
    cluster::sync();  // barrier: partials
    T sum{};
    for (int i = lane_id(); i < cluster::num_blocks() * kBlockWarps; i += kWarpSize) sum += buffer[i];
    return warp_reduce_sum(sum);
  }
};

// A bump allocator with 16-byte alignment. The host runs it with a null `base` to compute the total size.
struct Arena {
  char* base;  // a pointer, because the compiler cannot infer the address space through an integer
  int64_t bytes = 0;

  template <typename T>
  __host__ __device__ T* allocate(int64_t count = 1) {
    const int64_t offset = bytes;
    bytes += ceil_div(count * sizeof(T), 16) * 16;
#ifndef __CUDA_ARCH__
    if (!base) return nullptr;
#endif
    return reinterpret_cast<T*>(base + offset);
  }
};

// Calls consume(i, load(i)) for i in range(first, end, stride), with kBatchSize loads in flight at a time.
template <int kBatchSize = 16, typename Load, typename Consume>
__device__ void load_in_batches(int first, int end, int stride, const Load& load, const Consume& consume) {
  for (; first < end; first += kBatchSize * stride) {
    decltype(load(0)) loaded[kBatchSize];
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) loaded[i] = load(min(first + i * stride, end - 1));
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (first + i * stride < end) consume(first + i * stride, loaded[i]);
    }
  }
}

}  // namespace summ
