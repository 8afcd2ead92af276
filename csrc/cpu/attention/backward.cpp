// Window and segment attention, backward: a single pass over the query tiles, with five GEMMs per key block.
//
// Every sum across threads or head groups is reduced in a fixed order, so the results are deterministic.
#include <cmath>

#include "cpu/attention/scorer.h"
#include "cpu/kernels.h"

namespace summ {
namespace {

// The tile size is the k dimension of the grad_k and grad_v GEMMs, so it is as large as the masked fraction allows.
int64_t choose_tile_size(int64_t window_rows, int64_t key_count) {
  return window_rows >= std::min<int64_t>(2 * key_count, 2000) ? 128 : window_rows >= 384 ? 64 : 32;
}

int64_t get_cost_per_score(int64_t width) { return 5 * width + 16; }

// What the workers of one head group share. The query tensors are [group_size,N,...].
struct GroupTensors {
  View grad_out, out, softmax_statistics, q, sinks, grad_q;
  KeyRows k, v;
  std::optional<BiasTable> bias;
};

// One worker's or one head group's share of the gradients that all sequences contribute to.
struct ParameterGrads {
  std::optional<BiasTable> bias;
  std::vector<double> sinks;  // [group_size], or empty

  void add_grads(const ParameterGrads& other) {
    if (bias) bias->add_table(*other.bias);
    for (size_t head = 0; head < sinks.size(); ++head) sinks[head] += other.sinks[head];
  }
};

enum KeyGradient { kGradK, kGradV };

// Processes one thread's range of query tiles, with private grad_k and grad_v accumulators for the visible keys.
class BackwardWorker {
 public:
  BackwardWorker(const HeadGroup& group, const AttentionOptions& options, const GroupTensors& tensors,
                 int64_t query_head_count, IndexRange tiles, bool needs_bias_grad)
      : layout_(group.layout),
        tensors_(tensors),
        tiles_(tiles),
        width_(tensors.q.size[2]),
        has_softcap_(options.softcap > 0),
        local_keys_{layout_.keys.local_count(), 0},
        tile_(group, options, query_head_count),
        scorer_(layout_, options, tensors.bias, tile_, width_),
        grad_out_(tile_.capacity, width_),
        grad_out_t_(pad_to_lanes(width_), tile_.capacity),
        grad_q_(tile_.capacity, width_),
        weights_(kKeyBlockSize, tile_.capacity),
        grad_scores_(kKeyBlockSize, tile_.capacity),
        cap_slopes_(has_softcap_ ? kKeyBlockSize : 0, tile_.capacity),
        statistics_(3, tile_.capacity),
        out_row_(1, width_) {
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const IndexRange keys = layout_.find_visible_keys(layout_.get_tile(index))[0];
      local_keys_ = {std::min(local_keys_.begin, keys.begin), std::max(local_keys_.end, keys.end)};
    }
    local_keys_.end = std::max(local_keys_.end, local_keys_.begin);
    for (Scratch& sums : sums_) (sums = Scratch(local_keys_.size() + layout_.keys.global_count(), width_)).fill_zero();
    if (needs_bias_grad) parameter_grads.bias.emplace(group, options);
    if (tensors.sinks) parameter_grads.sinks.resize(layout_.group_size);
  }
  BackwardWorker(const BackwardWorker&) = delete;

  // Returns null if `key` is visible to none of this worker's tiles.
  float* find_accumulator(int gradient, int64_t key) const {
    const int64_t local_count = layout_.keys.local_count();
    if (key >= local_count) return sums_[gradient][local_keys_.size() + key - local_count];
    return key >= local_keys_.begin && key < local_keys_.end ? sums_[gradient][key - local_keys_.begin] : nullptr;
  }

  void compute_tiles() {
    for (int64_t index = tiles_.begin; index < tiles_.end; ++index) {
      load_tile(index);
      if (tensors_.sinks) accumulate_sink_grads();
      layout_.for_each_key_block(tile_.rows, kKeyBlockSize, 0, 1, [&](const KeyRange& block) { compute_block(block); });
      for (int64_t i = 0; i < tile_.size(); ++i) scale_row(grad_q_[i], scorer_.query_scale(), width_);
      tile_.store_rows(grad_q_, tensors_.grad_q);
    }
  }

  ParameterGrads parameter_grads;

 private:
  enum { kRowMax, kLogSum, kDelta };  // the rows of statistics_

  void load_tile(int64_t index) {
    tile_.select_tile(index);
    scorer_.load_queries(tensors_.q);
    tile_.load_rows(tensors_.grad_out, 1, grad_out_);
    transpose_matrix(grad_out_, grad_out_t_, tile_.padded_size, pad_to_lanes(width_));
    grad_q_.fill_zero();
    for (int64_t i = 0; i < tile_.padded_size; ++i) {
      const View statistics = tile_.select_row(tensors_.softmax_statistics, i);
      // An infinite maximum gives a padding lane weights of 0.
      statistics_[kRowMax][i] = i < tile_.size() ? statistics.at<float>(kRowMax) : kInfinity;
      statistics_[kLogSum][i] = statistics.at<float>(kLogSum);
      // The softmax backward needs delta = sum(weight * grad_weight), which equals dot(out, grad_out).
      tile_.select_row(tensors_.out, i).copy_to(out_row_[0]);
      statistics_[kDelta][i] =
          sum_vectors(width_, [&](int64_t d) { return load(out_row_[0] + d) * load(grad_out_[i] + d); });
    }
  }

  // A sink's value is 0, so the gradient of its score is -weight * delta.
  void accumulate_sink_grads() {
    for (int64_t i = 0; i < tile_.size(); ++i) {
      const float sink = tensors_.sinks.at<float>(tile_.heads[i]);
      const float weight = std::exp((sink - statistics_[kRowMax][i]) - statistics_[kLogSum][i]);
      parameter_grads.sinks[tile_.heads[i]] -= weight * statistics_[kDelta][i];
    }
  }

  void compute_block(const KeyRange& block) {
    const int64_t key_count = block.size(), row_count = tile_.size(), padded_width = pad_to_lanes(width_);
    scorer_.compute_scores(tensors_.k, block, {}, weights_, &cap_slopes_);
    run_gemm(tensors_.v.read_block(block), grad_out_t_, grad_scores_, key_count, tile_.padded_size, width_);
    tile_.has_dropout() ? compute_score_grads<true>(block) : compute_score_grads<false>(block);
    if (parameter_grads.bias) parameter_grads.bias->accumulate_score_grads(tile_, block, grad_scores_);
    if (has_softcap_) apply_cap_slopes(key_count);

    const OutputMatrix grad_k(find_accumulator(kGradK, block.begin), sums_[kGradK].stride());
    const OutputMatrix grad_v(find_accumulator(kGradV, block.begin), sums_[kGradV].stride());
    run_gemm(weights_, grad_out_, grad_v, key_count, padded_width, row_count, AccumulateMode::kAdd);
    run_gemm(grad_scores_, scorer_.queries(), grad_k, key_count, padded_width, row_count, AccumulateMode::kAdd);
    run_gemm_tn(grad_scores_, tensors_.k.read_block(block), grad_q_, row_count, padded_width, key_count,
                AccumulateMode::kAdd);
  }

  // In place, converts weights_ from scores to weights after dropout, and grad_scores_ from weight to score gradients.
  template <bool kHasDropout>
  void compute_score_grads(IndexRange block) {
    const float *row_max = statistics_[kRowMax], *log_sum = statistics_[kLogSum], *delta = statistics_[kDelta];
    const int64_t padded_size = tile_.padded_size;
    for (int64_t j = 0; j < block.size(); ++j) {
      float *weights = weights_[j], *grad_scores = grad_scores_[j];
      for (int64_t i = 0; i < padded_size; i += kLanes) {
        const Vec weight = exp((load(weights + i) - load(row_max + i)) - load(log_sum + i));
        Vec applied_weight = weight, grad_weight = load(grad_scores + i);
        if constexpr (kHasDropout) {
          const Vec factor = tile_.compute_dropout_factors(i, block.begin + j);
          applied_weight = applied_weight * factor;
          grad_weight = grad_weight * factor;
        }
        applied_weight.store(weights + i);
        // A weight of exactly 1 has a zero gradient. There, grad_weight - delta is only the rounding error of `out`.
        ((weight & (weight != Vec(1.f))) * (grad_weight - load(delta + i))).store(grad_scores + i);
      }
    }
  }

  void apply_cap_slopes(int64_t key_count) {
    const int64_t padded_size = tile_.padded_size;
    for (int64_t j = 0; j < key_count; ++j) {
      float *grad_scores = grad_scores_[j], *slopes = cap_slopes_[j];
      for (int64_t i = 0; i < padded_size; i += kLanes)
        (load(grad_scores + i) * load(slopes + i)).store(grad_scores + i);
    }
  }

  const AttentionLayout& layout_;
  const GroupTensors& tensors_;
  IndexRange tiles_;
  int64_t width_;
  bool has_softcap_;
  IndexRange local_keys_;  // the union over tiles_ of the visible local keys
  QueryTile tile_;
  Scorer scorer_;
  // The suffix _t marks a transposed tile, [D, query row].
  Scratch grad_out_, grad_out_t_, grad_q_, weights_, grad_scores_, cap_slopes_, statistics_, out_row_, sums_[2];
};

// Returns part_count + 1 boundaries that split the tiles into ranges with nearly equal numbers of visible keys.
std::vector<int64_t> partition_tiles(const AttentionLayout& layout, int64_t part_count) {
  std::vector<int64_t> boundaries{0}, cumulative_costs{0};
  for (int64_t index = 0; part_count > 1 && index < layout.count_tiles(); ++index) {
    const auto [local_keys, global_keys] = layout.find_visible_keys(layout.get_tile(index));
    cumulative_costs.push_back(cumulative_costs.back() + local_keys.size() + global_keys.size());
  }
  for (int64_t part = 1; part < part_count; ++part) {
    const auto boundary = std::ranges::lower_bound(cumulative_costs, cumulative_costs.back() * part / part_count);
    boundaries.push_back(boundary - cumulative_costs.begin());
  }
  boundaries.push_back(layout.count_tiles());
  return boundaries;
}

// Sums the workers' accumulators for `gradient` into matrix [M,D].
void store_key_grads(const std::vector<std::optional<BackwardWorker>>& workers, const PositionMap& keys,
                     KeyGradient gradient, const View& matrix) {
  const int64_t width = matrix.size[1];
  parallel_for(keys.size(), 8 * width, [&](int64_t key) {
    float* total = nullptr;
    for (const auto& worker : workers) {
      if (float* sum = worker->find_accumulator(gradient, key)) total ? add_row(total, sum, width) : void(total = sum);
    }
    total ? matrix[keys[key]].copy_from(total) : matrix[keys[key]].fill(0);
  });
  keys.zero_masked_rows(matrix);
}

// Sums the head groups' shares, which are ordered by sequence and then by key head.
void store_parameter_grads(const std::vector<ParameterGrads>& shares, const View& grad_bias, const View& grad_sinks) {
  for (int64_t head = 0; grad_bias && head < grad_bias.size[0]; ++head) grad_bias[head].fill(0);
  std::vector<double> sinks(grad_sinks.size[0]);
  size_t sink_index = 0;
  for (const ParameterGrads& share : shares) {
    if (share.bias) share.bias->add_to_gradient(grad_bias);
    for (const double grad : share.sinks) sinks[sink_index++ % sinks.size()] += grad;
  }
  for (size_t head = 0; head < sinks.size(); ++head) grad_sinks.at<float>(head) = sinks[head];
}

}  // namespace

void attention_backward(View grad_out, View out, View softmax_statistics, View q, View k, View v,
                        AttentionOptions options, View grad_q, View grad_k, View grad_v, View grad_relative_bias,
                        View grad_sinks) {
  if (k.size[1] == 0) return;
  const int64_t cost_per_score = get_cost_per_score(q.size[3]);
  const auto layouts = build_layouts(q, k, options, choose_tile_size(count_window_rows(q, k, options), k.size[2]));
  std::vector<ParameterGrads> parameter_grads(layouts.size() * k.size[1]);
  for (const View& grad : {grad_q, grad_k, grad_v}) advise_dense_huge_pages(grad);

  for_each_head_group(layouts, k.size[1], cost_per_score, [&](const HeadGroup& group) {
    const AttentionLayout& layout = group.layout;
    const GroupTensors tensors{group.select_queries(grad_out),
                               group.select_queries(out),
                               group.select_queries(softmax_statistics),
                               group.select_queries(q),
                               grad_sinks ? group.select_heads(options.sinks) : View{},
                               group.select_queries(grad_q),
                               KeyRows(group.select_keys(k), layout.keys, false),
                               KeyRows(group.select_keys(v), layout.keys, false),
                               load_bias_table(group, options)};
    const int64_t tile_count = layout.count_tiles();
    const int64_t tile_cost = layout.estimate_score_count() * cost_per_score / std::max<int64_t>(1, tile_count);
    std::vector<std::optional<BackwardWorker>> workers(choose_thread_count(tile_count, tile_cost));
    const auto boundaries = partition_tiles(layout, workers.size());
    run_partitions(workers.size(), [&](int64_t i) {
      const IndexRange tiles{boundaries[i], boundaries[i + 1]};
      workers[i].emplace(group, options, tensors, q.size[1], tiles, bool(grad_relative_bias)).compute_tiles();
    });

    group.zero_masked_queries(grad_q);
    store_key_grads(workers, layout.keys, kGradK, group.select_keys(grad_k));
    store_key_grads(workers, layout.keys, kGradV, group.select_keys(grad_v));
    for (size_t i = 1; i < workers.size(); ++i) workers[0]->parameter_grads.add_grads(workers[i]->parameter_grads);
    parameter_grads[group.index] = std::move(workers[0]->parameter_grads);
  });
  store_parameter_grads(parameter_grads, grad_relative_bias, grad_sinks);
}

}  // namespace summ
