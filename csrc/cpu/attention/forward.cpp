// Window and segment attention, forward: an online softmax over the key blocks that are visible to a query tile.
#include <deque>
#include <utility>

#include "cpu/attention/scorer.h"
#include "cpu/kernels.h"

namespace summ {
namespace {

// With at most this many tiles, as in decoding, a copy of the keys would cost more than it saves.
constexpr int64_t kMaxStreamedTileCount = 2;
constexpr int64_t kStreamedBlockSize = 64;

// A tile visits the union of its rows' windows, so a larger tile computes more masked scores, and reads fewer keys.
int64_t choose_tile_size(int64_t window_rows) {
  if (kLanes >= 16) return 32;
  return window_rows >= 2000 ? 48 : window_rows >= 1000 ? 32 : 16;
}

int64_t get_cost_per_score(int64_t width) { return 2 * width + 16; }

// What the workers of one head group share. The query tensors are [group_size,N,...].
struct GroupTensors {
  View q, sinks, out, softmax_statistics;
  bool is_streamed;
  KeyRows k, v;
  std::optional<BiasTable> bias;
};

// Per-thread scratch that processes one query tile at a time.
class ForwardWorker {
 public:
  ForwardWorker(const HeadGroup& group, const AttentionOptions& options, const GroupTensors& tensors,
                int64_t query_head_count)
      : layout_(group.layout),
        tensors_(tensors),
        width_(pad_to_lanes(tensors.q.size[2])),
        block_size_(tensors.is_streamed ? kStreamedBlockSize : kKeyBlockSize),
        tile_(group, options, query_head_count),
        scorer_(layout_, options, tensors.bias, tile_, tensors.q.size[2]),
        key_buffer_(tensors.is_streamed ? block_size_ : 0, width_),
        scores_(block_size_, tile_.capacity),
        out_(tile_.capacity, width_),
        statistics_(3, tile_.capacity),
        row_max_(statistics_[0]),
        row_sum_(statistics_[1]),
        factors_(statistics_[2]) {}
  ForwardWorker(const ForwardWorker&) = delete;

  // Computes the unnormalized output of a tile over one of `part_count` parts of its keys.
  void accumulate_tile(int64_t index, int64_t part = 0, int64_t part_count = 1) {
    tile_.select_tile(index);
    scorer_.load_queries(tensors_.q);
    std::fill_n(row_max_, tile_.capacity, kLowest);
    std::fill_n(row_sum_, tile_.capacity, 0.f);
    auto mode = AccumulateMode::kOverwrite;
    layout_.for_each_key_block(tile_.rows, block_size_, part, part_count, [&](const KeyRange& block) {
      scorer_.compute_scores(tensors_.k, block, key_buffer_, scores_);
      for (int64_t i = 0; i < tile_.padded_size; i += kLanes) update_softmax(block, i);
      if (mode == AccumulateMode::kAdd) rescale_outputs();
      run_gemm_tn(scores_, tensors_.v.read_block(block, key_buffer_), out_, tile_.size(), width_, block.size(),
                  std::exchange(mode, AccumulateMode::kAdd), OperandFormat::kFloat32, tensors_.v.find_next_rows(block));
    });
    if (mode == AccumulateMode::kOverwrite) out_.fill_zero();  // no key is visible
  }

  // Adds another part of the same tile.
  void merge_part(ForwardWorker& other) {
    for (int64_t i = 0; i < tile_.padded_size; i += kLanes) {
      const Vec max = at::vec::clamp_min(load(row_max_ + i), load(other.row_max_ + i));
      other.raise_max(i, max, Vec(0.f));
      raise_max(i, max, load(other.row_sum_ + i));
    }
    rescale_outputs();
    other.rescale_outputs();
    for (int64_t i = 0; i < tile_.size(); ++i) add_row(out_[i], other.out_[i], width_);
  }

  void store_tile() {
    if (tensors_.sinks) add_sinks();
    for (int64_t i = 0; i < tile_.padded_size; i += kLanes) {
      const Vec sum = load(row_sum_ + i), is_empty = sum == Vec(0.f);
      Vec::blendv(Vec(1.f) / sum, Vec(0.f), is_empty).store(factors_ + i);
      Vec::blendv(sum.log(), Vec(kInfinity), is_empty).store(row_sum_ + i);
    }
    rescale_outputs();
    tile_.store_rows(out_, tensors_.out);
    for (int64_t i = 0; i < tile_.size(); ++i) {
      float* statistics = tile_.select_row(tensors_.softmax_statistics, i).data_as<float>();
      statistics[0] = row_max_[i];
      statistics[1] = row_sum_[i];
    }
  }

 private:
  // Sets the running maximum of rows [i, i + kLanes), and adds `sum`, which is relative to it. The outputs then need
  // rescale_outputs.
  SUMM_INLINE void raise_max(int64_t i, Vec max, Vec sum) {
    const Vec correction = exp(load(row_max_ + i) - max);
    correction.store(factors_ + i);
    fmadd(load(row_sum_ + i), correction, sum).store(row_sum_ + i);
    max.store(row_max_ + i);
  }

  void rescale_outputs() {
    for (int64_t i = 0; i < tile_.size(); ++i) scale_row(out_[i], factors_[i], width_);
  }

  // The online softmax step for rows [i, i + kLanes). It replaces each score with exp(score - running maximum).
  void update_softmax(IndexRange block, int64_t i) {
    const OutputMatrix scores(scores_[0] + i, scores_.stride());
    const int64_t key_count = block.size();
    Vec max = load(row_max_ + i), odd_max = max, sum(0.f);  // two dependency chains hide the latency of max
    for (int64_t j = 0; j < key_count; j += 2) {
      max = at::vec::clamp_min(max, load(scores[j]));
      odd_max = at::vec::clamp_min(odd_max, load(scores[std::min(j + 1, key_count - 1)]));
    }
    max = at::vec::clamp_min(max, odd_max);
    for (int64_t j = 0; j < key_count; ++j) {
      const Vec weight = exp(load(scores[j]) - max);
      weight.store(scores[j]);
      sum = sum + weight;
    }
    for (int64_t j = 0; tile_.has_dropout() && j < key_count; ++j)
      (load(scores[j]) * tile_.compute_dropout_factors(i, block.begin + j)).store(scores[j]);
    raise_max(i, max, sum);
  }

  // A sink is one more score, whose value is 0.
  void add_sinks() {
    for (int64_t i = 0; i < tile_.padded_size; ++i) factors_[i] = tensors_.sinks.at<float>(tile_.heads[i]);
    for (int64_t i = 0; i < tile_.padded_size; i += kLanes) {
      const Vec sink = load(factors_ + i), max = at::vec::clamp_min(load(row_max_ + i), sink);
      raise_max(i, max, exp(sink - max));
    }
    rescale_outputs();
  }

  const AttentionLayout& layout_;
  const GroupTensors& tensors_;
  int64_t width_, block_size_;  // `width_` is padded
  QueryTile tile_;
  Scorer scorer_;
  Scratch key_buffer_, scores_, out_, statistics_;
  float *row_max_, *row_sum_, *factors_;  // the rows of statistics_
};

}  // namespace

void attention_forward(View q, View k, View v, AttentionOptions options, View out, View softmax_statistics) {
  if (q.size[1] == 0) return;
  const int64_t cost_per_score = get_cost_per_score(q.size[3]);
  const auto layouts = build_layouts(q, k, options, choose_tile_size(count_window_rows(q, k, options)));
  advise_dense_huge_pages(out);
  for_each_head_group(layouts, k.size[1], cost_per_score, [&](const HeadGroup& group) {
    const AttentionLayout& layout = group.layout;
    const int64_t tile_count = layout.count_tiles();
    for (const View& output : {out, softmax_statistics}) group.zero_masked_queries(output);
    if (tile_count == 0) return;

    const bool is_streamed = tile_count <= kMaxStreamedTileCount;
    const GroupTensors tensors{group.select_queries(q),
                               group.select_heads(options.sinks),
                               group.select_queries(out),
                               group.select_queries(softmax_statistics),
                               is_streamed,
                               KeyRows(group.select_keys(k), layout.keys, is_streamed),
                               KeyRows(group.select_keys(v), layout.keys, is_streamed),
                               load_bias_table(group, options)};
    const int64_t tile_cost = layout.estimate_score_count() * cost_per_score / tile_count;
    const int64_t max_part_count = ceil_div(layout.keys.size(), kKeyBlockSize);
    const int64_t part_count = choose_thread_count(max_part_count, tile_cost / std::max<int64_t>(1, max_part_count));
    if (tile_count >= part_count) {
      return parallel_for_dynamic(tile_count, tile_cost, [&] {
        return [worker = ForwardWorker(group, options, tensors, q.size[1])](int64_t index) mutable {
          worker.accumulate_tile(index);
          worker.store_tile();
        };
      });
    }
    // There are fewer tiles than threads, so the threads split the keys of each tile.
    std::deque<ForwardWorker> workers;
    for (int64_t part = 0; part < part_count; ++part) workers.emplace_back(group, options, tensors, q.size[1]);
    for (int64_t index = 0; index < tile_count; ++index) {
      run_partitions(part_count, [&](int64_t part) { workers[part].accumulate_tile(index, part, part_count); });
      for (int64_t part = 1; part < part_count; ++part) workers[0].merge_part(workers[part]);
      workers[0].store_tile();
    }
  });
}

}  // namespace summ
