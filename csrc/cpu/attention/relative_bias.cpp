#include "cpu/attention/relative_bias.h"

namespace summ {

BiasTable::BiasTable(const HeadGroup& group, const AttentionOptions& options)
    : keys_(&group.layout.keys),
      first_head_(group.get_first_query_head()),
      group_size_(group.layout.group_size),
      margin_(ceil_div(group.layout.tile_size, std::max<int64_t>(1, group_size_)) + 1) {
  const IndexRange lags = group.layout.find_visible_lags();
  const int64_t max_distance = options.relative_bias.size[1] / 2;
  min_lag_ = std::max(lags.begin, -max_distance);
  max_lag_ = std::min(lags.end - 1, max_distance);
  entries_.resize(get_index(max_lag_ + margin_ + 1, 0));
}

template <typename Body>
void BiasTable::for_each_entry(const View& bias, const Body& body) const {
  for (int64_t head = 0; head < group_size_; ++head) {
    const View row = bias[first_head_ + head];
    for (int64_t lag = min_lag_ - margin_; lag <= max_lag_ + margin_; ++lag)
      body(get_index(lag, head), row.at<float>(row.size[0] / 2 - std::clamp(lag, min_lag_, max_lag_)));
  }
}

void BiasTable::load_bias(const View& bias) {
  for_each_entry(bias, [&](int64_t index, float element) { entries_[index] = element; });
}

void BiasTable::add_to_gradient(const View& grad_bias) const {
  for_each_entry(grad_bias, [&](int64_t index, float& element) { element += entries_[index]; });
}

void BiasTable::add_table(const BiasTable& other) {
  for (size_t i = 0; i < entries_.size(); ++i) entries_[i] += other.entries_[i];
}

std::array<BiasTable::ConstantRun, 2> BiasTable::find_constant_runs(const QueryTile& tile, IndexRange block) const {
  const int64_t past_end = keys_->lower_bound(block, tile.positions[0] - max_lag_ + 1);
  const int64_t future_begin = keys_->lower_bound({past_end, block.end}, tile.positions[tile.size() - 1] - min_lag_);
  return {ConstantRun{{block.begin, past_end}, get_index(max_lag_, tile.heads[0])},
          ConstantRun{{future_begin, block.end}, get_index(min_lag_ - margin_, tile.heads[0])}};
}

void BiasTable::add_to_scores(const QueryTile& tile, IndexRange block, OutputMatrix scores) const {
  const auto runs = find_constant_runs(tile, block);
  const int64_t padded_size = tile.padded_size;
  for (const auto [keys, start] : runs) {
    for (int64_t i = 0; i < padded_size; i += kLanes) {
      const Vec bias = load(&entries_[start + i]);
      for (int64_t j = keys.begin - block.begin; j < keys.end - block.begin; ++j)
        (load(scores[j] + i) + bias).store(scores[j] + i);
    }
  }
  for (int64_t j = runs[0].keys.end; j < runs[1].keys.begin; ++j) {
    const int64_t key = (*keys_)[j];
    float* row = scores[j - block.begin];
    if (tile.is_consecutive) {
      add_row(row, &entries_[get_index(tile.positions[0] - key, tile.heads[0])], padded_size);
    } else {
      for (int64_t i = 0; i < tile.size(); ++i)
        row[i] += entries_[get_clamped_index(tile.positions[i] - key, tile.heads[i])];
    }
  }
}

void BiasTable::accumulate_score_grads(const QueryTile& tile, IndexRange block, InputMatrix grad_scores) {
  const auto runs = find_constant_runs(tile, block);
  const int64_t padded_size = tile.padded_size;
  for (const auto [keys, start] : runs) {
    for (int64_t i = 0; keys.size() > 0 && i < padded_size; i += kLanes) {
      Vec sum(0.f);
      for (int64_t j = keys.begin - block.begin; j < keys.end - block.begin; ++j) sum = sum + load(grad_scores[j] + i);
      (load(&entries_[start + i]) + sum).store(&entries_[start + i]);
    }
  }
  // The runs of adjacent keys overlap, and a load cannot be forwarded from two stores. So keys are taken at a stride.
  const int64_t begin = runs[0].keys.end, end = runs[1].keys.begin;
  for (int64_t first = begin; first < std::min(begin + kLanes, end); ++first) {
    for (int64_t j = first; j < end; j += kLanes) {
      const int64_t key = (*keys_)[j];
      const float* row = grad_scores[j - block.begin];
      if (tile.is_consecutive) {
        add_row(&entries_[get_index(tile.positions[0] - key, tile.heads[0])], row, padded_size);
      } else {
        for (int64_t i = 0; i < tile.size(); ++i)
          entries_[get_clamped_index(tile.positions[i] - key, tile.heads[i])] += row[i];
      }
    }
  }
}

}  // namespace summ
