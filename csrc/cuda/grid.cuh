// Launch grids: how work is partitioned among thread-block clusters.
#pragma once

#include <cstdint>
#include <optional>

namespace summ {

constexpr int kWarpSize = 32, kBlockWarps = 8, kBlockThreads = kWarpSize * kBlockWarps;
constexpr int kMaxClusterSize = 8;          // the portable limit
constexpr int kReservedSharedBytes = 1024;  // that the driver reserves for each resident block

struct DeviceProperties {
  int sm_count, max_shared_bytes, max_cluster_size;
  int index = 0;
};

struct LaunchContext {
  DeviceProperties device;
  void* stream;
};

struct Grid {
  int64_t cluster_count;
  int cluster_size;
  int64_t shared_bytes;
  int block_threads = kBlockThreads;
};

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Bounds on a block's slice of the items that its cluster partitions.
struct SliceLimits {
  int64_t min_items;  // a cluster does not grow for occupancy alone if its slices would be smaller
  int64_t max_items;
};

// Chooses the smallest cluster size whose slices fit in a block. It then doubles the size while SMs would be idle, or
// while an SM could not hold two blocks, each of which hides the other's barrier latency.
template <typename GetSharedBytes>
std::optional<Grid> plan_grid(const DeviceProperties& device, int64_t cluster_count, int64_t item_count,
                              SliceLimits limits, const GetSharedBytes& get_shared_bytes) {
  std::optional<Grid> grid;
  for (int cluster_size = 1; cluster_size <= device.max_cluster_size && cluster_count * cluster_size <= INT32_MAX;
       cluster_size *= 2) {
    const int64_t slice_size = ceil_div(item_count, cluster_size);
    const bool has_low_occupancy = grid && 2 * grid->shared_bytes + kReservedSharedBytes > device.max_shared_bytes;
    if (grid &&
        ((cluster_count * cluster_size > device.sm_count && !has_low_occupancy) || slice_size < limits.min_items))
      break;
    if (slice_size <= limits.max_items && get_shared_bytes(slice_size) <= device.max_shared_bytes)
      grid = Grid{cluster_count, cluster_size, get_shared_bytes(slice_size)};
  }
  return grid;
}

}  // namespace summ
