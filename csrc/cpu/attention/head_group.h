// The unit of work of both passes, and its distribution over threads.
#pragma once

#include <numeric>

#include "cpu/attention/layout.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace summ {

// One key head of one sequence, with the query heads that read it.
struct HeadGroup {
  const AttentionLayout& layout;
  int64_t key_head;
  int64_t index;  // among all groups of the call, in the order of sequences and then of key heads

  int64_t get_first_query_head() const { return key_head * layout.group_size; }
  // Narrows tensor [H,...] to [group_size,...].
  View select_heads(const View& tensor) const { return tensor.narrow(0, get_first_query_head(), layout.group_size); }
  // Narrows tensor [B,H,N,D] to [group_size,N,D].
  View select_queries(const View& tensor) const { return select_heads(tensor[layout.batch_index]); }
  // Narrows tensor [B,Hk,M,D] to [M,D].
  View select_keys(const View& tensor) const { return tensor[layout.batch_index][key_head]; }

  void zero_masked_queries(const View& tensor) const {
    for (int64_t head = 0; head < layout.group_size; ++head)
      layout.queries.zero_masked_rows(select_queries(tensor)[head]);
  }
};

// Calls body(group) for every group. Most run in parallel. Those that would leave threads idle run one after another,
// so that `body` can be parallel. The choice depends only on the sizes, the masks and the thread count.
template <typename Body>
void for_each_head_group(const std::vector<AttentionLayout>& layouts, int64_t key_head_count, int64_t cost_per_score,
                         const Body& body) {
  const int64_t group_count = layouts.size() * key_head_count, thread_count = at::get_num_threads();
  std::vector<int64_t> costs, order(layouts.size());  // `order` lists the layouts by descending cost
  for (const AttentionLayout& layout : layouts) costs.push_back(layout.estimate_score_count() * cost_per_score);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return costs[a] > costs[b]; });
  const auto run_group = [&](int64_t rank) {
    const int64_t sequence = order[rank / key_head_count], key_head = rank % key_head_count;
    body(HeadGroup{layouts[sequence], key_head, sequence * key_head_count + key_head});
  };

  int64_t rank = 0, remaining_cost = std::accumulate(costs.begin(), costs.end(), int64_t{0}) * key_head_count;
  for (; rank < group_count; ++rank) {
    const int64_t cost = costs[order[rank / key_head_count]], remaining_count = group_count - rank;
    const int64_t last_round_size = remaining_count % thread_count;
    const bool exceeds_thread_share = cost > remaining_cost / thread_count;
    const bool has_sparse_last_round =
        remaining_count < 4 * thread_count && last_round_size > 0 && 2 * last_round_size <= thread_count;
    const int64_t concurrency = exceeds_thread_share ? remaining_cost / cost : last_round_size;
    const bool is_divisible = choose_thread_count(thread_count, cost / thread_count) > concurrency;
    if (!(exceeds_thread_share || has_sparse_last_round) || !is_divisible) break;
    run_group(rank);
    remaining_cost -= cost;
  }
  const int64_t count = group_count - rank;
  parallel_for(count, remaining_cost / std::max<int64_t>(1, count), [&](int64_t i) { run_group(rank + i); });
}

// For a dense output [B,H,N,D], whose dimensions may be in any order.
inline void advise_dense_huge_pages(const View& output) {
  const auto& size = output.size;
  advise_huge_pages(output.data, size[0] * size[1] * size[2] * size[3] * get_element_size(output.dtype));
}

}  // namespace summ
