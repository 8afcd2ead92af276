// The decoder's rows are independent, so one thread runs all steps of a group of rows without a barrier.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/pointer/scorer.h"
#include "cpu/valid_positions.h"

namespace summ {

// Every step reads all keys of its group, so this limit keeps them in the last-level cache.
constexpr int64_t kMaxGroupKeyElements = 1 << 20;
// With fewer rows, a group's GEMMs are bound by the memory traffic of the weights.
constexpr int64_t kMinGroupRows = 4;

struct RowSpec {
  int64_t row, source, step_count, cost;
};

// Rows in descending order of step_count, so that the active rows of every step are a prefix.
using RowGroup = std::vector<RowSpec>;

inline int64_t count_active_rows(const RowGroup& group, int64_t t) {
  return std::ranges::partition_point(group, [&](const RowSpec& spec) { return spec.step_count > t; }) - group.begin();
}

// Returns non-empty groups of similar cost, equally many per thread. `gemm_cost` is for one step of one row.
inline std::vector<RowGroup> partition_rows(int64_t row_count, int64_t max_steps, const View& target_lengths,
                                            const View& keys, const View& source_mask, int64_t gemm_cost) {
  RowGroup specs;
  int64_t total_cost = 0, key_elements = 0;
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t source = row / (row_count / keys.size[0]);
    const int64_t target_length = target_lengths ? target_lengths.at<int64_t>(row) : max_steps;
    const int64_t step_count = std::clamp<int64_t>(target_length, 0, max_steps);
    const View mask = source_mask[source];
    int64_t valid_count = keys.size[1];
    for (int64_t s = 0; mask && s < keys.size[1]; ++s) valid_count -= !mask.at<bool>(s);
    specs.push_back({row, source, step_count, 1 + step_count * (gemm_cost + valid_count * keys.size[2] * kTanhCost)});
    total_cost += specs.back().cost;
    key_elements += valid_count * keys.size[2];
  }

  const int64_t thread_count = choose_thread_count(row_count, total_cost / row_count);
  const int64_t groups_per_thread =
      std::min(ceil_div(key_elements, thread_count * kMaxGroupKeyElements), row_count / (thread_count * kMinGroupRows));
  // Longest-processing-time scheduling. Every cost is positive, so each group receives a row before any gets a second.
  std::vector<RowGroup> groups(thread_count * std::max<int64_t>(1, groups_per_thread));
  std::vector<int64_t> loads(groups.size());
  std::ranges::stable_sort(specs, std::greater(), &RowSpec::cost);
  for (const RowSpec& spec : specs) {
    const auto least_loaded = std::ranges::min_element(loads);
    *least_loaded += spec.cost;
    groups[least_loaded - loads.begin()].push_back(spec);
  }
  for (RowGroup& group : groups) std::ranges::stable_sort(group, std::greater(), &RowSpec::step_count);
  return groups;
}

// The source tensors that every step of a row reads, as floats and compacted to the valid positions.
struct RowSource {
  ValidPositions positions;
  FloatRows keys, value_inputs;  // value_inputs is empty for a row with fewer than two steps

  RowSource(const RowSpec& spec, const View& all_keys, const View& all_value_inputs, const View& source_mask)
      : positions(source_mask[spec.source], all_keys.size[1]),
        keys(positions.gather_rows(all_keys[spec.source])),
        value_inputs(
            positions.gather_rows(all_value_inputs[spec.source], 0, spec.step_count > 1 ? positions.size() : 0)) {}
};

// Fills the steps past the row's length in tensor [R,T,width], which may be undefined.
inline void fill_masked_steps(const View& tensor, const RowSpec& spec, float value = 0) {
  for (int64_t t = spec.step_count; t < tensor.size[1]; ++t) tensor[spec.row][t].fill(value);
}

}  // namespace summ
