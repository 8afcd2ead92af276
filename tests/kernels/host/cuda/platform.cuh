// Replaces csrc/cuda/platform.cuh and the CUDA intrinsics, so that the kernels run on the host under sanitizers.
//
// Each CUDA thread is a fiber. ThreadSanitizer sees only the happens-before edges that CUDA guarantees, so a shuffle
// orders no memory. A block's shared memory is initialized to NaN, and is freed when the block exits.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// For functions that access scheduler state, which fibers share without synchronization that ThreadSanitizer can see.
#define NO_TSAN __attribute__((no_sanitize("thread"), noinline)) inline
#ifdef __SANITIZE_THREAD__
#define TSAN(call) call
#define ASAN(call)
#else
#define TSAN(call)
#define ASAN(call) call
#endif

#include "cuda/grid.cuh"

namespace host {

using summ::kWarpSize;
constexpr int kMaxWarps = 32;
constexpr size_t kStackBytes = 64 << 10;

struct Barrier {
  int arrived_count, phase;
  char sync_tokens[2];  // the addresses that ThreadSanitizer releases and acquires, by phase parity
};
struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarpSize];
  uint32_t fragments[2][kWarpSize][6];  // of an MMA: 4 words of A, and 2 of B
};
struct Block {
  Barrier barrier, cluster_barrier;  // a cluster uses its first block's
  Warp warps[kMaxWarps];
  char* shared;
  int started_count, finished_count;
};
struct Fiber {
  ucontext_t initial_context;
  void* jump_buffer[5];
  void* tsan_fiber;
  const void* stack;
  size_t stack_bytes;
  Barrier* pending_barrier;
  int phase, cluster_phase;
  bool has_started, is_finished;
};

inline summ::DeviceProperties device;
inline Fiber scheduler, *fibers, *current;
inline Block* blocks;
inline std::vector<void*> tsan_fibers;  // reused between launches, because creating one is slow
inline int cluster_size, shared_bytes, block_threads;
inline std::function<void()> kernel_body;

NO_TSAN unsigned get_thread_id() { return current - fibers; }
NO_TSAN char* get_block_memory(unsigned block) { return blocks[block].shared; }

// Not swapcontext or longjmp, at which AddressSanitizer clears the stack's redzones. setcontext makes a system call, so
// it only starts a fiber. GCC requires __builtin_longjmp to be in a different function from __builtin_setjmp.
__attribute__((no_sanitize("address"))) NO_TSAN void jump_to_fiber(Fiber* next) {
  if (next->has_started) __builtin_longjmp(next->jump_buffer, 1);
  setcontext(&next->initial_context);
}

NO_TSAN void switch_to_fiber(Fiber* next) {
  Fiber* const self = current;
  current = next;
  ASAN(__sanitizer_start_switch_fiber(nullptr, next->stack, next->stack_bytes));
  TSAN(__tsan_switch_to_fiber(next->tsan_fiber, __tsan_switch_to_fiber_no_sync));
  self->has_started = true;
  if (!__builtin_setjmp(self->jump_buffer)) jump_to_fiber(next);
  ASAN(__sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr));
}

// Returns the phase to wait for.
NO_TSAN int arrive_at_barrier(Barrier& barrier, int thread_count, [[maybe_unused]] bool orders_memory = true) {
  const int phase = barrier.phase;
  TSAN(if (orders_memory) __tsan_release(&barrier.sync_tokens[phase & 1]));
  if (++barrier.arrived_count == thread_count) barrier.arrived_count = 0, ++barrier.phase;
  return phase;
}

NO_TSAN void wait_for_phase(Barrier& barrier, int phase, [[maybe_unused]] bool orders_memory = true) {
  current->pending_barrier = &barrier, current->phase = phase;
  if (barrier.phase == phase) switch_to_fiber(&scheduler);
  TSAN(if (orders_memory) __tsan_acquire(&barrier.sync_tokens[phase & 1]));
}

NO_TSAN void arrive_and_wait(Barrier& barrier, int thread_count, bool orders_memory = true) {
  wait_for_phase(barrier, arrive_at_barrier(barrier, thread_count, orders_memory), orders_memory);
}

inline Block& get_block() { return blocks[get_thread_id() / block_threads]; }
inline Warp& get_warp() { return get_block().warps[get_thread_id() % block_threads / kWarpSize]; }

// Returns every lane's value. The array is double-buffered, so it stays valid through the warp's next exchange.
NO_TSAN const uint64_t* exchange_values(uint64_t value) {
  uint64_t* const values = get_warp().values[get_warp().barrier.phase & 1];
  values[get_thread_id() % kWarpSize] = value;
  arrive_and_wait(get_warp().barrier, kWarpSize, false);
  return values;
}
NO_TSAN uint64_t get_lane_value(const uint64_t* values, int lane) { return values[lane]; }

// For each of the lane's 4 accumulators, gathers the 8 words of its row of A and the 8 words of its column of B.
NO_TSAN void exchange_fragments(const uint32_t (&lane_words)[6], uint32_t (&operands)[4][2][8]) {
  auto& fragments = get_warp().fragments[get_warp().barrier.phase & 1];
  const int lane = get_thread_id() % kWarpSize;
  for (int i = 0; i < 6; ++i) fragments[lane][i] = lane_words[i];
  arrive_and_wait(get_warp().barrier, kWarpSize, false);
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int word = 0; word < 8; ++word) {
      operands[i][0][word] = fragments[row % 8 * 4 + word % 4][row / 8 + word / 4 * 2];
      operands[i][1][word] = fragments[column * 4 + word % 4][4 + word / 4];
    }
  }
}

NO_TSAN Barrier& get_cluster_barrier() {
  return blocks[get_thread_id() / block_threads / cluster_size * cluster_size].cluster_barrier;
}
NO_TSAN void arrive_in_cluster() {
  current->cluster_phase = arrive_at_barrier(get_cluster_barrier(), cluster_size * block_threads);
}
NO_TSAN void wait_in_cluster() { wait_for_phase(get_cluster_barrier(), current->cluster_phase); }

// This write races with any access from another block, unless barriers order that access between this block's start and
// its exit.
__attribute__((noipa)) inline void fill_with_nan(char* shared) { std::memset(shared, 0xff, shared_bytes); }

NO_TSAN void run_fiber() {
  ASAN(__sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes));
  TSAN(__tsan_acquire(&fibers));
  Block& block = get_block();
  if (block.started_count++ == 0) {
    fill_with_nan(block.shared);
    TSAN(__tsan_release(&block.started_count));
  }
  TSAN(__tsan_acquire(&block.started_count));
  kernel_body();
  TSAN(__tsan_release(&block.finished_count));
  if (++block.finished_count == block_threads) {
    TSAN(__tsan_acquire(&block.finished_count));
    fill_with_nan(block.shared);
    std::free(block.shared);
    TSAN(__tsan_release(&scheduler));
  }
  current->is_finished = true;
  switch_to_fiber(&scheduler);
}

NO_TSAN bool try_resume(Fiber* fiber) {
  if (fiber->is_finished || (fiber->pending_barrier && fiber->pending_barrier->phase == fiber->phase)) return false;
  switch_to_fiber(fiber);
  return true;
}

// Runs each warp until it blocks at a barrier, which maximizes the skew between warps.
inline void run_grid(summ::Grid grid) {
  block_threads = grid.block_threads;
  std::vector<Block> all_blocks(grid.cluster_count * grid.cluster_size);
  std::vector<Fiber> all_fibers(all_blocks.size() * host::block_threads);
  const std::unique_ptr<char[]> stacks(new char[all_fibers.size() * kStackBytes]);
  blocks = all_blocks.data(), fibers = all_fibers.data(), cluster_size = grid.cluster_size, current = &scheduler;
  shared_bytes = grid.shared_bytes;
  for (Block& block : all_blocks) block.shared = static_cast<char*>(std::malloc(shared_bytes));
  TSAN(scheduler.tsan_fiber = __tsan_get_current_fiber());
  TSAN(while (tsan_fibers.size() < all_fibers.size()) tsan_fibers.push_back(__tsan_create_fiber(0)));
  for (Fiber& fiber : all_fibers) {
    char* const stack = &stacks[(&fiber - fibers) * kStackBytes];
    getcontext(&fiber.initial_context);
    fiber.initial_context.uc_stack = {stack, 0, kStackBytes}, fiber.stack = stack, fiber.stack_bytes = kStackBytes;
    makecontext(&fiber.initial_context, run_fiber, 0);
    TSAN(fiber.tsan_fiber = tsan_fibers[&fiber - fibers]);
  }
  TSAN(__tsan_release(&fibers));
  for (bool made_progress = true; std::exchange(made_progress, false);) {
    for (size_t first = 0; first < all_fibers.size(); first += kWarpSize) {
      for (bool warp_progressed = true; std::exchange(warp_progressed, false);) {
        for (int lane = 0; lane < kWarpSize; ++lane)
          made_progress |= warp_progressed |= try_resume(&all_fibers[first + lane]);
      }
    }
  }
  TSAN(__tsan_acquire(&scheduler));
  for (const Fiber& fiber : all_fibers) assert(fiber.is_finished && "deadlock: a thread never reaches a barrier");
}

struct Index {
  unsigned x;
};
template <typename To, typename From>
To bit_cast(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

}  // namespace host

#define threadIdx (host::Index{host::get_thread_id() % host::block_threads})
#define blockIdx (host::Index{host::get_thread_id() / host::block_threads})
using std::max, std::min;
inline void __syncthreads() { host::arrive_and_wait(host::get_block().barrier, host::block_threads); }
inline void __syncwarp() { host::arrive_and_wait(host::get_warp().barrier, host::kWarpSize); }
template <typename T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  return host::bit_cast<T>(host::get_lane_value(host::exchange_values(host::bit_cast<uint64_t>(value)),
                                                host::get_thread_id() % host::kWarpSize ^ lane_mask));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* const votes = host::exchange_values(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < host::kWarpSize; ++lane) ballot |= host::get_lane_value(votes, lane) << lane;
  return ballot;
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void atomicExch(float* address, float value) { __atomic_store(address, &value, __ATOMIC_RELAXED); }
inline void atomicAdd(unsigned long long* address, unsigned long long value) {
  __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
inline unsigned atomicOr(unsigned* address, unsigned bits) {
  return __atomic_fetch_or(address, bits, __ATOMIC_RELAXED);
}
inline void atomicMax(unsigned* address, unsigned value) {  // atomic, because fibers are not preempted
  __atomic_store_n(address, std::max(value, __atomic_load_n(address, __ATOMIC_RELAXED)), __ATOMIC_RELAXED);
}
constexpr auto __float_as_uint = host::bit_cast<unsigned, float>;
constexpr auto __float_as_int = host::bit_cast<int, float>;
constexpr auto __uint_as_float = host::bit_cast<float, unsigned>;
constexpr auto __int_as_float = host::bit_cast<float, int>;

namespace summ {

using Half = _Float16;
struct BFloat16 {
  uint16_t upper;
  BFloat16() = default;
  explicit BFloat16(float x)
      : upper(x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16) {}
  explicit operator float() const { return __uint_as_float(unsigned{upper} << 16); }
};

// Rounded to the 11 bits of precision that tanh.approx has.
inline float approximate_tanh(float x) { return Half(std::tanh(x)); }
template <typename T>
void accumulate_mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  uint32_t operands[4][2][8];
  host::exchange_fragments({a[0], a[1], a[2], a[3], b0, b1}, operands);
  for (int i = 0; i < 4; ++i) {
    T elements[2][32 / sizeof(T)];
    std::memcpy(elements, operands[i], sizeof elements);
    for (size_t k = 0; k < 32 / sizeof(T); ++k) sums[i] += float(elements[0][k]) * float(elements[1][k]);
  }
}
template <typename T>
void prevent_hoisting(T&) {}
inline char* get_shared_memory() { return host::get_block_memory(blockIdx.x); }

namespace cluster {
inline int num_blocks() { return host::cluster_size; }
inline int block_rank() { return blockIdx.x % num_blocks(); }
inline void barrier_arrive() { host::arrive_in_cluster(); }
inline void barrier_wait() { host::wait_in_cluster(); }

template <typename T>
T* map_shared_rank(T* address, int rank) {
  assert(rank >= 0 && rank < num_blocks());
  return reinterpret_cast<T*>(host::get_block_memory(blockIdx.x - block_rank() + rank) +
                              (reinterpret_cast<char*>(address) - get_shared_memory()));
}
}  // namespace cluster

inline DeviceProperties select_device(int) { return host::device; }

template <typename Kernel>
int count_resident_clusters(Kernel, const LaunchContext& context, int cluster_size, int) {
  return context.device.sm_count / cluster_size;
}

template <typename... Parameters>
bool launch_kernel(void (*kernel)(Parameters...), const LaunchContext& context, Grid grid, Parameters... arguments) {
  assert(grid.cluster_count > 0 && grid.shared_bytes <= context.device.max_shared_bytes);
  host::kernel_body = [&] { kernel(arguments...); };
  host::run_grid(grid);
  return true;
}

}  // namespace summ
