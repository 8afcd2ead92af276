// The sparsity pattern of attention: the query tiles of a sequence, and the keys that are visible to each.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace summ {

struct IndexRange {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  // Part `index` of `count` parts of nearly equal size.
  IndexRange get_part(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

// The valid positions of one sequence: the local ones in ascending order, then the global ones in ascending order.
class PositionMap {
 public:
  // Positions of `span` below `first_used` are treated as masked, without reading the masks.
  PositionMap(const View& mask, const View& global_mask, IndexRange span, int64_t first_used)
      : mask_(mask), span_(span), first_used_(first_used) {
    positions_.reserve(span.end - first_used);
    for (const bool global : {false, true}) {
      if (global) local_count_ = size();
      for (int64_t n = first_used; n < span.end && (global_mask || !global); ++n) {
        if ((!mask || mask.at<bool>(n)) && global == (global_mask && global_mask.at<bool>(n))) positions_.push_back(n);
      }
    }
  }

  IndexRange span() const { return span_; }
  int64_t size() const { return positions_.size(); }
  int64_t local_count() const { return local_count_; }
  int64_t global_count() const { return size() - local_count_; }
  int64_t operator[](int64_t index) const { return positions_[index]; }
  // The first index in `range` whose position is at least `position`. `range` must be all local or all global.
  int64_t lower_bound(IndexRange range, int64_t position) const {
    const auto first = positions_.begin();
    return std::lower_bound(first + range.begin, first + range.end, position) - first;
  }

  // Zeroes the rows of matrix [length,D] that belong to this sequence and are not in the map.
  void zero_masked_rows(const View& matrix) const {
    for (int64_t n = span_.begin; size() < span_.size() && n < span_.end; ++n) {
      if (n < first_used_ || (mask_ && !mask_.at<bool>(n))) matrix[n].fill(0);
    }
  }

 private:
  View mask_;
  IndexRange span_;
  int64_t first_used_, local_count_ = 0;
  std::vector<int64_t> positions_;
};

// Indices of keys that are all local or all global. Position i attends to j if -window_left <= j - i <= window_right.
struct KeyRange : IndexRange {
  int64_t window_left, window_right;
};

// The layout of one sequence, which is a batch row or a packed sequence. All key heads share it.
//
// The query heads of a group read the same keys, so they are interleaved as rows of one matrix: query row r is head
// r % group_size of the group, for queries[r / group_size].
class AttentionLayout {
 public:
  const int64_t batch_index, group_size, tile_size;
  const int64_t query_offset;  // the position of q[b][h][0] among the keys
  const PositionMap queries, keys;

  AttentionLayout(const View& q, const View& k, const AttentionOptions& options, int64_t batch_index,
                  IndexRange query_span, int64_t tile_size)
      : batch_index(batch_index),
        group_size(q.size[1] / k.size[1]),
        tile_size(tile_size),
        query_offset(k.size[2] - q.size[2]),
        queries(options.query_mask[batch_index], options.global_mask[batch_index].narrow(0, query_offset, q.size[2]),
                query_span, query_span.begin),
        keys(options.key_mask[batch_index], options.global_mask[batch_index],
             {query_span.begin, query_span.end + query_offset},
             query_span.begin + (options.global_mask ? 0 : std::max<int64_t>(0, query_offset - options.window_left))),
        options_(options),
        global_radius_(std::max(q.size[2], k.size[2])),
        local_row_count_(queries.local_count() * group_size),
        local_tile_count_(ceil_div(local_row_count_, tile_size)) {}

  int64_t count_rows() const { return queries.size() * group_size; }
  int64_t get_position(int64_t row) const { return queries[row / group_size] + query_offset; }

  // The query rows of a tile are all local or all global.
  int64_t count_tiles() const { return local_tile_count_ + ceil_div(count_rows() - local_row_count_, tile_size); }
  IndexRange get_tile(int64_t i) const {
    const bool is_global = i >= local_tile_count_;
    const int64_t begin = is_global ? local_row_count_ + (i - local_tile_count_) * tile_size : i * tile_size;
    return {begin, std::min(begin + tile_size, is_global ? count_rows() : local_row_count_)};
  }

  // Returns the local and the global keys that are visible to at least one row of `tile`.
  std::array<KeyRange, 2> find_visible_keys(IndexRange tile) const {
    const int64_t first_query = get_position(tile.begin), last_query = get_position(tile.end - 1);
    const auto find_range = [&](IndexRange candidates, bool is_global) {
      const int64_t left = is_global ? global_radius_ : options_.window_left;
      const int64_t right = options_.causal ? 0 : is_global ? global_radius_ : options_.window_right;
      const int64_t begin = keys.lower_bound(candidates, first_query - left);
      return KeyRange{{begin, keys.lower_bound({begin, candidates.end}, last_query + right + 1)}, left, right};
    };
    return {find_range({0, keys.local_count()}, tile.begin >= local_row_count_),
            find_range({keys.local_count(), keys.size()}, true)};
  }

  // Splits one of `part_count` parts of the visible keys into blocks of equal size, and calls body(block) for each.
  template <typename Body>
  void for_each_key_block(IndexRange tile, int64_t max_block_size, int64_t part, int64_t part_count,
                          const Body& body) const {
    for (const KeyRange& visible : find_visible_keys(tile)) {
      const IndexRange range = visible.get_part(part, part_count);
      const int64_t block_count = ceil_div(range.size(), max_block_size);
      const int64_t block_size = block_count ? ceil_div(range.size(), block_count) : 0;
      for (int64_t begin = range.begin; begin < range.end; begin += block_size)
        body(KeyRange{{begin, std::min(begin + block_size, range.end)}, visible.window_left, visible.window_right});
    }
  }

  // A range that includes 0, and the query's position minus the key's for every visible pair.
  IndexRange find_visible_lags() const {
    const bool has_globals = keys.global_count() + queries.global_count() > 0;
    const auto clamp_radius = [&](int64_t radius, int64_t length) {
      return has_globals ? length : std::min(radius, length);
    };
    return {options_.causal ? 0 : -clamp_radius(options_.window_right, queries.span().size()),
            clamp_radius(options_.window_left, keys.span().size()) + 1};
  }

  // Estimates the scores that one key head computes, including those of masked pairs and padding lanes.
  int64_t estimate_score_count() const {
    const int64_t span = options_.window_left + (options_.causal ? 0 : options_.window_right) + tile_size;
    return pad_to_lanes(count_rows()) * std::min(span + 2 * keys.global_count(), keys.size());
  }

 private:
  const AttentionOptions& options_;
  int64_t global_radius_, local_row_count_, local_tile_count_;
};

// Returns one layout for each batch row, or for each packed sequence that is not empty.
inline std::vector<AttentionLayout> build_layouts(const View& q, const View& k, const AttentionOptions& options,
                                                  int64_t tile_size) {
  const int64_t length = q.size[2];
  const int64_t count = options.cu_seqlens ? std::max<int64_t>(1, options.cu_seqlens.size[0] - 1) : q.size[0];
  std::vector<AttentionLayout> layouts;
  layouts.reserve(count);
  for (int64_t i = 0, begin = 0; i < count; ++i) {
    if (!options.cu_seqlens) {
      layouts.emplace_back(q, k, options, i, IndexRange{0, length}, tile_size);
      continue;
    }
    // The sequences partition [0, length) whatever the values of cu_seqlens are.
    const int64_t end =
        i + 1 < count ? std::clamp<int64_t>(options.cu_seqlens.at<int32_t>(i + 1), begin, length) : length;
    if (end > begin) layouts.emplace_back(q, k, options, 0, IndexRange{begin, end}, tile_size);
    begin = end;
  }
  return layouts;
}

// The query rows of a group that one key is visible to, by its window. Tile sizes are chosen from this count.
inline int64_t count_window_rows(const View& q, const View& k, const AttentionOptions& options) {
  return (options.window_left + (options.causal ? 0 : options.window_right)) * (q.size[1] / k.size[1]);
}

}  // namespace summ
