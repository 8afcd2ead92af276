// One decode step of attention over an indexed KV cache. It is memory-bound, so each key is loaded once for all beams.
#include <c10/util/Exception.h>

#include <vector>

#include "cpu/float_conversion.h"
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace summ {
namespace {

constexpr int kTileKeys = 4, kTileBeams = 2;
constexpr int64_t kPrefetchDistance = 2 * kTileKeys;  // in keys

// The key or value rows of one tile in one head, and the rows to prefetch while they are processed.
template <typename T>
struct CacheTile {
  std::array<const T*, kTileKeys> rows, prefetch_rows;

  // Calls body(d, vectors), where vectors[n] is rows[n][d : d + kLanes].
  template <typename Body>
  SUMM_INLINE void for_each_column(int64_t width, const Body& body) const {
    for_each_vector(width, [&](int64_t d, int64_t lanes) SUMM_INLINE_LAMBDA {
      auto vectors = make_zeros<kTileKeys>();
      unroll<kTileKeys>([&](int n) SUMM_INLINE_LAMBDA {
        __builtin_prefetch(prefetch_rows[n] + d);
        vectors[n] = load_as_floats(rows[n] + d, lanes);
      });
      body(d, vectors);
    });
  }
};

template <int kBeams, typename T>
SUMM_INLINE void compute_scores(CacheTile<T> keys, OutputMatrix queries, OutputMatrix scores, int64_t width) {
  constexpr int kCount = kBeams * kTileKeys;
  auto sums = make_zeros<kCount>();
  keys.for_each_column(width, [&](int64_t d, const auto& k) SUMM_INLINE_LAMBDA {
    unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
      sums[i] = fmadd(load(queries[i / kTileKeys] + d), k[i % kTileKeys], sums[i]);
    });
  });
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { scores[i / kTileKeys][i % kTileKeys] = reduce_sum(sums[i]); });
}

template <int kBeams, typename T>
SUMM_INLINE void accumulate_values(CacheTile<T> values, OutputMatrix outputs, OutputMatrix weights, int64_t width) {
  constexpr int kCount = kBeams * kTileKeys;
  auto factors = make_zeros<kCount>();
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { factors[i] = Vec(weights[i / kTileKeys][i % kTileKeys]); });
  values.for_each_column(width, [&](int64_t d, const auto& v) SUMM_INLINE_LAMBDA {
    unroll<kBeams>([&](int beam) SUMM_INLINE_LAMBDA {
      Vec sum = load(outputs[beam] + d);
      unroll<kTileKeys>([&](int n) SUMM_INLINE_LAMBDA { sum = fmadd(factors[beam * kTileKeys + n], v[n], sum); });
      sum.store(outputs[beam] + d);
    });
  });
}

// Per-thread scratch that processes one source's beams over a range of heads. The heads of a key are contiguous in
// memory, so they are the inner loop.
template <typename T>
class IndexedAttentionWorker {
 public:
  IndexedAttentionWorker(int64_t beam_count, int64_t head_count, int64_t width, int64_t length)
      : beam_count_(beam_count),
        width_(width),
        rows_(head_count * beam_count, width),
        weights_(head_count * beam_count, length + kTileKeys),
        bias_row_(1, length),
        inverse_sums_(head_count * beam_count) {}

  // q and out are [beams,heads,D]; k and v are [P,heads,D]; bias is [heads,L] or undefined.
  void compute_attention(const View& q, const View& k, const View& v, const View& index, const View& bias, float scale,
                         const View& out) {
    const int64_t query_count = q.size[1] * beam_count_, count = collect_slots(index, k.size[0]);
    for (int64_t i = 0; i < query_count; ++i) {
      q[i % beam_count_][i / beam_count_].copy_to(rows_[i]);
      scale_row(rows_[i], scale, width_);
    }
    for_each_tile(k, count, [](auto beams, auto... tile) SUMM_INLINE_LAMBDA { compute_scores<beams()>(tile...); });
    if (bias) add_bias(bias, count);
    for (int64_t i = 0; i < query_count; ++i) {
      inverse_sums_[i] = SoftmaxStats::from_scores(weights_[i], count, weights_[i]).inverse_sum();
      std::fill_n(weights_[i] + count, kTileKeys, 0.f);
    }
    rows_.fill_zero();
    for_each_tile(v, count, [](auto beams, auto... tile) SUMM_INLINE_LAMBDA { accumulate_values<beams()>(tile...); });
    for (int64_t i = 0; i < query_count; ++i) {
      scale_row(rows_[i], inverse_sums_[i], width_);
      out[i % beam_count_][i / beam_count_].copy_from(rows_[i]);
    }
  }

 private:
  // Returns the number of unmasked entries of `index`. The last one is repeated to pad the last tile and its prefetch.
  int64_t collect_slots(const View& index, int64_t cache_size) {
    slots_.clear(), columns_.clear();
    for (int64_t j = 0; j < index.size[0]; ++j) {
      const int64_t slot = index.at<int64_t>(j);
      TORCH_CHECK(slot < cache_size, "index must be below the number of keys (", cache_size, "), but contains ", slot);
      if (slot >= 0) slots_.push_back(slot), columns_.push_back(j);
    }
    const int64_t count = slots_.size();
    if (count) slots_.resize(count + kTileKeys + kPrefetchDistance, slots_.back());
    return count;
  }

  void add_bias(const View& bias, int64_t count) {
    for (int64_t head = 0; head < bias.size[0]; ++head) {
      const float* values = bias[head].as_floats(bias_row_[0]);
      for (int64_t i = head * beam_count_; i < (head + 1) * beam_count_; ++i) {
        for (int64_t j = 0; j < count; ++j) weights_[i][j] += values[columns_[j]];
      }
    }
  }

  template <typename Body>
  void for_each_tile(const View& cache, int64_t count, const Body& body) const {
    // Local copies, because the compiler must assume that a vector store aliases the members.
    const int64_t beam_count = beam_count_, width = width_, head_count = cache.size[1], stride = cache.stride[1];
    const OutputMatrix rows(rows_), weights(weights_);
    for (int64_t j = 0; j < count; j += kTileKeys) {
      CacheTile<T> tile;
      unroll<kTileKeys>([&](int n) SUMM_INLINE_LAMBDA {
        tile.rows[n] = cache.data_as<T>() + slots_[j + n] * cache.stride[0];
        tile.prefetch_rows[n] = cache.data_as<T>() + slots_[j + n + kPrefetchDistance] * cache.stride[0];
      });
      for (int64_t head = 0; head < head_count; ++head) {
        for (int64_t i = head * beam_count, end = i + beam_count; i < end; i += kTileBeams) {
          dispatch_count<kTileBeams>(end - i, [&](auto beams) SUMM_INLINE_LAMBDA {
            body(beams, tile, OutputMatrix(rows[i], rows.stride), OutputMatrix(weights[i] + j, weights.stride), width);
          });
        }
        unroll<kTileKeys>([&](int n) SUMM_INLINE_LAMBDA { tile.rows[n] += stride, tile.prefetch_rows[n] += stride; });
      }
    }
  }

  int64_t beam_count_, width_;
  Scratch rows_, weights_;  // row head * beam_count_ + beam; rows_ holds the queries first, and then the outputs
  Scratch bias_row_;
  std::vector<int64_t> slots_, columns_;  // of each unmasked entry of the index
  std::vector<float> inverse_sums_;
};

}  // namespace

void indexed_attention(View q, View k, View v, View index, View bias, double scale, View out) {
  const int64_t source_count = index.size[0], length = index.size[1], head_count = q.size[1], width = q.size[2];
  if (q.size[0] == 0 || head_count == 0) return;
  // The heads are split only if there are too few sources to balance the threads.
  const int64_t beam_count = q.size[0] / source_count, thread_count = at::get_num_threads();
  const int64_t task_heads = ceil_div(head_count, source_count < 8 * thread_count ? thread_count : 1);
  const int64_t split_count = ceil_div(head_count, task_heads);
  dispatch_float_type(k, [&]<typename T>(const T*) {
    parallel_for_dynamic(source_count * split_count, 16 * length * task_heads * width, [&] {
      return [&, worker = IndexedAttentionWorker<T>(beam_count, task_heads, width, length)](int64_t task) mutable {
        const int64_t source = task / split_count, first = task % split_count * task_heads;
        const int64_t count = std::min(task_heads, head_count - first);
        const auto slice_heads = [&](const View& x) { return x.narrow(1, first, count); };
        worker.compute_attention(slice_heads(q).narrow(0, source * beam_count, beam_count), slice_heads(k),
                                 slice_heads(v), index[source], bias.narrow(0, first, count), scale,
                                 slice_heads(out).narrow(0, source * beam_count, beam_count));
      };
    });
  });
}

}  // namespace summ
