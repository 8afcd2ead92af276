// Inline PTX, cluster intrinsics and the runtime API. The host emulation in tests/kernels/host replaces this header.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <atomic>
#include <cassert>
#include <cstdint>
#include <type_traits>

#include "cuda/grid.cuh"

namespace summ {

using BFloat16 = __nv_bfloat16;
using Half = __half;

// The relative error is 2^-11, which equals float16's rounding error.
__device__ inline float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// sums[16,8] += a[16,K] b[K,8], where K is 8 words of T, in the fragment layout of PTX's `mma.m16n8k16` or `m16n8k8`.
// float32 uses three TF32 MMAs (3xTF32), which recover the mantissa bits that one would drop.
template <typename T>
__device__ void accumulate_mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SUMM_MMA(shape, type, sums, a, b0, b1)                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    SUMM_MMA("m16n8k16", "bf16", sums, a, b0, b1);
  } else if constexpr (std::is_same_v<T, Half>) {
    SUMM_MMA("m16n8k16", "f16", sums, a, b0, b1);
  } else {
    const auto get_high_part = [](uint32_t bits) { return (bits + 0x1000) & 0xffffe000; };
    const auto get_low_part = [&](uint32_t bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(get_high_part(bits)));
    };
    const uint32_t high[] = {get_high_part(a[0]), get_high_part(a[1]), get_high_part(a[2]), get_high_part(a[3])};
    const uint32_t low[] = {get_low_part(a[0]), get_low_part(a[1]), get_low_part(a[2]), get_low_part(a[3])};
    float partial_sums[4] = {};  // tensor cores truncate when they accumulate, so `sums` is added outside the MMA
    SUMM_MMA("m16n8k8", "tf32", partial_sums, low, get_high_part(b0), get_high_part(b1));
    SUMM_MMA("m16n8k8", "tf32", partial_sums, high, get_low_part(b0), get_low_part(b1));
    SUMM_MMA("m16n8k8", "tf32", partial_sums, high, get_high_part(b0), get_high_part(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += partial_sums[i];
  }
#undef SUMM_MMA
}

// Makes `value` opaque, so that the compiler cannot hoist what depends on it out of the enclosing loop.
__device__ inline void prevent_hoisting(int& value) { asm volatile("" : "+r"(value)); }
__device__ inline void prevent_hoisting(int64_t& value) { asm volatile("" : "+l"(value)); }

__device__ inline char* get_shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// The calling block's cluster, with the names of cooperative groups. Before sm_90, each block is a cluster of size 1.
namespace cluster {
#if __CUDA_ARCH__ >= 900
__device__ inline int num_blocks() { return __clusterSizeInBlocks(); }
__device__ inline int block_rank() { return __clusterRelativeBlockRank(); }

__device__ inline void barrier_arrive() { num_blocks() == 1 ? __syncthreads() : __cluster_barrier_arrive(); }
__device__ inline void barrier_wait() {
  if (num_blocks() > 1) __cluster_barrier_wait();
}
template <typename T>
__device__ T* map_shared_rank(T* address, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(address, rank));
}
#else
__device__ inline int num_blocks() { return 1; }
__device__ inline int block_rank() { return 0; }

__device__ inline void barrier_arrive() { __syncthreads(); }
__device__ inline void barrier_wait() {}
template <typename T>
__device__ T* map_shared_rank(T* address, int) {
  return address;
}
#endif
}  // namespace cluster

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next launch would otherwise report again
  throw cudaGetErrorString(status);
}

// Makes the device current in this library's CUDA runtime, which is separate from torch's.
inline DeviceProperties select_device(int device_index) {
  check_status(cudaSetDevice(device_index));
  const auto get_attribute = [&](cudaDeviceAttr attribute) {
    int value;
    check_status(cudaDeviceGetAttribute(&value, attribute, device_index));
    return value;
  };
  const bool has_clusters = get_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  return {get_attribute(cudaDevAttrMultiProcessorCount), get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          has_clusters ? kMaxClusterSize : 1, device_index};
}

// Calls `function(config)` with the launch configuration of `grid`.
template <typename Kernel, typename Function>
auto with_launch_config(Kernel kernel, const LaunchContext& context, const Grid& grid, const Function& function) {
  // The device's limit and not `grid.shared_bytes`, so that a concurrent launch cannot lower it for this one.
  check_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, context.device.max_shared_bytes));
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.cluster_count * grid.cluster_size);
  config.blockDim = dim3(grid.block_threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &attribute;
  config.numAttrs = context.device.max_cluster_size > 1;
  return function(config);
}

// The number of clusters that can be resident at one block per SM. A cluster cannot span two GPCs, so the result may be
// less than `sm_count / cluster_size`, and is 0 on a small MIG partition.
template <typename Kernel>
int count_resident_clusters(Kernel kernel, const LaunchContext& context, int cluster_size, int block_threads) {
  constexpr int kCachedDevices = 64;
  static std::atomic<int> cache[kCachedDevices][kMaxClusterSize + 1];
  if (cluster_size == 1) return context.device.sm_count;
  const bool is_cacheable = context.device.index < kCachedDevices;
  int count = is_cacheable ? cache[context.device.index][cluster_size].load() : 0;
  if (count) return count;
  with_launch_config(
      kernel, context, {1, cluster_size, context.device.max_shared_bytes, block_threads},
      [&](const auto& config) { check_status(cudaOccupancyMaxActiveClusters(&count, kernel, &config)); });
  if (is_cacheable) cache[context.device.index][cluster_size] = count;
  return count;
}

// Returns false, without launching, if the device cannot schedule a cluster of `grid.cluster_size` blocks.
template <typename... Parameters>
bool launch_kernel(void (*kernel)(Parameters...), const LaunchContext& context, Grid grid, Parameters... arguments) {
  if (count_resident_clusters(kernel, context, grid.cluster_size, grid.block_threads) == 0) return false;
  with_launch_config(kernel, context, grid,
                     [&](const auto& config) { check_status(cudaLaunchKernelEx(&config, kernel, arguments...)); });
  return true;
}

}  // namespace summ
