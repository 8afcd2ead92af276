// The batch rows of an LSTM are independent, so one thread runs all steps of a group of rows without a barrier.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/valid_positions.h"

namespace summ {

// Rows of one direction in descending order of length, so that the active rows of every step are a prefix.
class LstmRowGroup {
 public:
  const int64_t direction;

  // The number of groups per direction: one per thread, unless that leaves too few rows to fill a GEMM tile.
  static int64_t choose_group_count(int64_t direction_count, int64_t batch_size) {
    const int64_t max_count = std::max<int64_t>(1, batch_size / 4);
    return std::clamp<int64_t>(ceil_div(at::get_num_threads(), direction_count), 1, max_count);
  }

  // Group `index` of direction_count * group_count. Round-robin assignment by length balances a ragged batch.
  LstmRowGroup(int64_t index, int64_t group_count, const View& mask, int64_t batch_size, int64_t length)
      : direction(index / group_count) {
    for (int64_t row = 0; row < batch_size; ++row) positions_.emplace_back(mask[row], length);
    std::vector<int64_t> order(batch_size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t row) { return positions_[row].size(); });
    for (int64_t i = index % group_count; i < batch_size; i += group_count) rows_.push_back(order[i]);
  }

  // An argument i is an index into the group, and group[i] is its batch row.
  int64_t size() const { return rows_.size(); }
  int64_t operator[](int64_t i) const { return rows_[i]; }
  const ValidPositions& get_positions(int64_t i) const { return positions_[rows_[i]]; }
  int64_t count_steps() const { return rows_.empty() ? 0 : get_positions(0).size(); }
  int64_t count_active_rows(int64_t step) const {
    int64_t count = size();
    while (get_positions(count - 1).size() <= step) --count;
    return count;
  }
  // The slice of tensor [B,T,width] for row i at `step`. The second direction runs from right to left.
  View slice_step(const View& tensor, int64_t i, int64_t step) const {
    const ValidPositions& positions = get_positions(i);
    return tensor[rows_[i]][positions[direction ? positions.size() - 1 - step : step]];
  }
  // Appends each active row's slice at `step`. The hardware prefetcher does not follow a stride of a whole batch row.
  void append_prefetches(const View& tensor, int64_t step, std::vector<PrefetchRange>& prefetches) const {
    if (!tensor || tensor.stride[2] != 1 || step < 0 || step >= count_steps()) return;
    for (int64_t i = 0, active_count = count_active_rows(step); i < active_count; ++i)
      prefetches.push_back({slice_step(tensor, i, step).data, tensor.size[2] * get_element_size(tensor.dtype)});
  }

 private:
  std::vector<ValidPositions> positions_;
  std::vector<int64_t> rows_;
};

}  // namespace summ
