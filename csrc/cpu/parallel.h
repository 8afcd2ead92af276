// Parallel loops on torch's intra-op thread pool. `cost` always estimates one task, in multiply-adds.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace summ {

// Returns 1 inside a parallel region, so a nested loop is parallel only if the loop around it is serial.
inline int64_t choose_thread_count(int64_t task_count, int64_t cost) {
  constexpr double kMinWorkPerThread = 1 << 17;  // amortizes a thread's wake-up latency
  if (task_count <= 1 || at::in_parallel_region()) return 1;
  const double max_by_work = static_cast<double>(task_count) * cost / kMinWorkPerThread;
  return std::clamp<double>(max_by_work, 1, std::min<int64_t>(task_count, at::get_num_threads()));
}

// Calls body(partition) for each partition, on separate threads as far as the pool has them.
template <typename Body>
void run_partitions(int64_t partition_count, const Body& body) {
  if (partition_count == 1) return body(0);  // opens no parallel region, so that `body` can open one
  at::parallel_for(0, partition_count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t partition = begin; partition < end; ++partition) body(partition);
  });
}

// Calls task(0), ..., task(count - 1). Each thread calls make_task() once, so its task can own per-thread scratch.
// Dynamic scheduling balances ragged work. No result may depend on which thread runs an index.
template <typename MakeTask>
void parallel_for_dynamic(int64_t count, int64_t cost, const MakeTask& make_task) {
  const int64_t thread_count = choose_thread_count(count, cost);
  const int64_t chunk_size = std::max<int64_t>(1, count / (thread_count * 32));
  std::atomic<int64_t> next_index = 0;
  run_partitions(thread_count, [&](int64_t) {
    auto task = make_task();
    for (int64_t begin; (begin = next_index.fetch_add(chunk_size, std::memory_order_relaxed)) < count;) {
      for (int64_t index = begin; index < std::min(count, begin + chunk_size); ++index) task(index);
    }
  });
}

// The same with one contiguous index range per thread, for memory-bound loops. A task can prefetch for its successor,
// and the ranges match those of torch's own loops, which leave their part of a tensor in each core's cache.
template <typename MakeTask>
void parallel_for_static(int64_t count, int64_t cost, const MakeTask& make_task) {
  const int64_t thread_count = choose_thread_count(count, cost);
  run_partitions(thread_count, [&](int64_t thread) {
    auto task = make_task();
    for (int64_t i = count * thread / thread_count; i < count * (thread + 1) / thread_count; ++i) task(i);
  });
}

// parallel_for_dynamic for a task with no per-thread state.
template <typename Task>
void parallel_for(int64_t count, int64_t cost, const Task& task) {
  parallel_for_dynamic(count, cost, [&] { return std::cref(task); });
}

}  // namespace summ
