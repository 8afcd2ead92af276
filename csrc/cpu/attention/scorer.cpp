#include "cpu/attention/scorer.h"

namespace summ {

std::optional<BiasTable> load_bias_table(const HeadGroup& group, const AttentionOptions& options) {
  std::optional<BiasTable> table;
  if (options.relative_bias) table.emplace(group, options).load_bias(options.relative_bias);
  return table;
}

Scorer::Scorer(const AttentionLayout& layout, const AttentionOptions& options, const std::optional<BiasTable>& bias,
               const QueryTile& tile, int64_t width)
    : layout_(layout),
      bias_(bias),
      tile_(tile),
      width_(width),
      softcap_(options.softcap),
      query_scale_(options.softcap > 0 ? options.scale / options.softcap : options.scale),
      uses_dot_products_(layout.count_rows() < kLanes),
      q_(tile.capacity, width),
      q_t_(uses_dot_products_ ? 0 : pad_to_lanes(width), tile.capacity),
      dot_products_(uses_dot_products_ ? kLanes : 0, kKeyBlockSize) {
  dot_products_.fill_zero();  // for the padding lanes
}

void Scorer::load_queries(const View& q) {
  tile_.load_rows(q, query_scale_, q_);
  if (!uses_dot_products_) transpose_matrix(q_, q_t_, tile_.padded_size, pad_to_lanes(width_));
}

void Scorer::compute_scores(const KeyRows& k, const KeyRange& block, const Scratch& key_buffer, OutputMatrix scores,
                            const Scratch* cap_slopes) const {
  if (uses_dot_products_) {
    run_gemm_nt(q_, k.view_block(block, key_buffer), dot_products_, tile_.size(), OperandFormat::kFloat32);
    transpose_matrix(dot_products_, scores, kLanes, pad_to_lanes(block.size()));
  } else {
    run_gemm(k.read_block(block, key_buffer), q_t_, scores, block.size(), tile_.padded_size, width_,
             AccumulateMode::kOverwrite, OperandFormat::kFloat32, k.find_next_rows(block));
  }
  if (softcap_ > 0) cap_scores(block.size(), scores, cap_slopes);
  if (bias_) bias_->add_to_scores(tile_, block, scores);
  mask_scores(block, scores);
}

void Scorer::cap_scores(int64_t key_count, OutputMatrix scores, const Scratch* cap_slopes) const {
  constexpr int kKeyCount = 4;  // the independent chains that hide the latency of tanh
  const Vec softcap(softcap_);
  for (int64_t i = 0; i < tile_.padded_size; i += kLanes) {
    for (int64_t first = 0; first < key_count; first += kKeyCount) {
      const auto get_key = [&](int offset) { return std::min(first + offset, key_count - 1); };
      auto values = make_zeros<kKeyCount>();
      unroll<kKeyCount>([&](int j) SUMM_INLINE_LAMBDA { values[j] = load(scores[get_key(j)] + i); });
      tanh(values);
      unroll<kKeyCount>([&](int j) SUMM_INLINE_LAMBDA {
        (values[j] * softcap).store(scores[get_key(j)] + i);
        if (cap_slopes) (fnmadd(values[j], values[j], Vec(1.f)) * softcap).store((*cap_slopes)[get_key(j)] + i);
      });
    }
  }
}

// Skips the keys that are visible to every row.
void Scorer::mask_scores(const KeyRange& block, OutputMatrix scores) const {
  const PositionMap& keys = layout_.keys;
  const auto mask_keys = [&, positions = tile_.positions.data(), count = tile_.size()](int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; ++j) {
      const IntVec key(keys[j]), max_lag(block.window_left), min_lag(-block.window_right);
      float* row = scores[j - block.begin];
      for (int64_t i = 0; i < count; i += kLanes) {
        const IntVec lag = IntVec::loadu(positions + i) - key;
        const Vec is_outside = at::vec::cast<float>((lag > max_lag) | (lag < min_lag));
        Vec::blendv(load(row + i), Vec(-kInfinity), is_outside).store(row + i);
      }
    }
  };
  const int64_t first_query = tile_.positions[0], last_query = tile_.positions[tile_.size() - 1];
  const int64_t interior_begin = keys.lower_bound(block, last_query - block.window_left);
  mask_keys(block.begin, interior_begin);
  mask_keys(keys.lower_bound({interior_begin, block.end}, first_query + block.window_right + 1), block.end);
}

}  // namespace summ
