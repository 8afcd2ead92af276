// A tile of query rows, for both passes. Each row occupies one SIMD lane, and the padding lanes repeat the last row.
#pragma once

#include "cpu/attention/head_group.h"
#include "cpu/dropout.h"

namespace summ {

class QueryTile {
 public:
  QueryTile(const HeadGroup& group, const AttentionOptions& options, int64_t query_head_count)
      : capacity(std::min(group.layout.tile_size, pad_to_lanes(group.layout.count_rows()))),
        positions(capacity),
        heads(capacity),
        layout_(group.layout),
        row_hashes_(options.seed ? capacity : 0) {
    const int64_t first_head = layout_.batch_index * query_head_count + group.get_first_query_head();
    for (int64_t head = 0; options.seed && head < layout_.group_size; ++head)
      dropouts_.emplace_back(options.seed, options.dropout_p, first_head + head);
  }

  void select_tile(int64_t index) {
    rows = layout_.get_tile(index);
    padded_size = pad_to_lanes(size());
    int64_t query = rows.begin / layout_.group_size, head = rows.begin % layout_.group_size;
    const int64_t first_query = query;
    for (int64_t i = 0; i < padded_size; ++i) {
      positions[i] = layout_.queries[query] + layout_.query_offset;
      heads[i] = head;
      if (has_dropout()) row_hashes_[i] = dropouts_[head].hash_row(layout_.queries[query]);
      if (i + 1 < size() && ++head == layout_.group_size) head = 0, ++query;
    }
    is_consecutive = positions[size() - 1] - positions[0] == query - first_query;
  }

  int64_t size() const { return rows.size(); }
  // The row of tensor [group_size,N,D] that lane i represents.
  View select_row(const View& tensor, int64_t i) const { return tensor[heads[i]][positions[i] - layout_.query_offset]; }

  // Loads the tile's rows of tensor [group_size,N,D], times `scale`, into destination [padded_size,D].
  void load_rows(const View& tensor, float scale, const Scratch& destination) const {
    for (int64_t i = 0; i < padded_size; ++i) {
      select_row(tensor, i).copy_to(destination[i]);
      scale_row(destination[i], scale, tensor.size[2]);
    }
  }
  void store_rows(const Scratch& source, const View& tensor) const {
    for (int64_t i = 0; i < size(); ++i) select_row(tensor, i).copy_from(source[i]);
  }

  bool has_dropout() const { return !dropouts_.empty(); }
  // The factors of lanes [i, i + kLanes) for the key at index `key` of the layout.
  SUMM_INLINE Vec compute_dropout_factors(int64_t i, int64_t key) const {
    return dropouts_[0].compute_factors(&row_hashes_[i], layout_.keys[key]);
  }

  const int64_t capacity;
  IndexRange rows;
  int64_t padded_size;
  bool is_consecutive;                    // no position is skipped between the first row and the last
  std::vector<int32_t> positions, heads;  // of each lane; `heads` counts within the group

 private:
  const AttentionLayout& layout_;
  std::vector<Dropout> dropouts_;  // of each head; they differ only in their row hashes
  std::vector<int32_t> row_hashes_;
};

}  // namespace summ
