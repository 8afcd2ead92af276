// Segment pooling, which is memory-bound. Both passes are gathers: forward per segment, and backward per token.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/softmax.h"

namespace summ {
namespace {

// Accumulates out = sum(weight * row). One pass reads up to kRowsPerPass rows, for memory-level parallelism.
class WeightedSum {
 public:
  explicit WeightedSum(int64_t width) : width_(width), scratch_(kRowsPerPass + 2, width) {}

  void begin_sum(const View& out) {
    out_ = out;
    sum_ = out.dtype == DType::kFloat ? out.data_as<float>() : scratch_[kRowsPerPass];
    pass_count_ = 0;
  }
  void add_term(float weight, const View& row) {
    flush_if_full();
    add_term(weight, row.as_floats(scratch_[pending_count_]));
  }
  // `row` must stay valid until `end_sum`.
  void add_term(float weight, const float* row) {
    flush_if_full();
    weights_[pending_count_] = weight;
    rows_[pending_count_++] = row;
  }
  void end_sum() {
    if (pending_count_ == 0) return out_.fill(0);
    flush_pending();
    if (pass_count_ > kPassesPerBlock) move_sum(get_outer_sum(), sum_);
    if (out_.dtype != DType::kFloat) out_.copy_from(sum_);
  }

 private:
  static constexpr int kRowsPerPass = 8, kPassesPerBlock = 32;

  float* get_outer_sum() const { return scratch_[kRowsPerPass + 1]; }
  void move_sum(float* source, float* destination) const {
    for (int64_t e = 0; e < width_; ++e) destination[e] += std::exchange(source[e], 0.f);
  }

  void flush_if_full() {
    if (pending_count_ < kRowsPerPass) return;
    flush_pending();
    // Blocked summation limits the rounding error of a long sum.
    if (pass_count_ == kPassesPerBlock) std::fill_n(get_outer_sum(), pad_to_lanes(width_), 0.f);
    if (pass_count_ % kPassesPerBlock == 0) move_sum(sum_, get_outer_sum());
  }

  void flush_pending() {
    const bool accumulate = pass_count_++ > 0;
    dispatch_count<kRowsPerPass>(std::exchange(pending_count_, 0), [&, total = sum_, accumulate](auto count) {
      constexpr int kCount = count();
      const auto rows = rows_;  // a local copy cannot alias the stores below
      auto weights = make_zeros<kCount>();
      unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { weights[i] = Vec(weights_[i]); });
      for_each_vector(width_, [&, total, accumulate](int64_t e, int64_t lanes) SUMM_INLINE_LAMBDA {
        Vec sum = accumulate ? Vec::loadu(total + e, lanes) : Vec(0.f);
        unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { sum = fmadd(weights[i], Vec::loadu(rows[i] + e, lanes), sum); });
        sum.store(total + e, lanes);
      });
    });
  }

  int64_t width_;
  Scratch scratch_;  // the converted rows of a pass, the sum for a half-precision `out`, and the outer sum
  View out_;
  float* sum_ = nullptr;
  int64_t pass_count_ = 0;
  int pending_count_ = 0;
  std::array<float, kRowsPerPass> weights_{};
  std::array<const float*, kRowsPerPass> rows_{};
};

float compute_dot(const float* a, const float* b, int64_t width) {
  Vec sum(0.f);
  for_each_vector(width, [&](int64_t e, int64_t lanes) SUMM_INLINE_LAMBDA {
    sum = Vec::set(sum, fmadd(Vec::loadu(a + e, lanes), Vec::loadu(b + e, lanes), sum), lanes);
  });
  return reduce_sum(sum);
}

// The position of each row's first valid token, where its first segment starts. It is `length` for an empty row.
std::vector<int64_t> find_row_starts(const View& mask, int64_t batch_size, int64_t length) {
  std::vector<int64_t> starts(batch_size, 0);
  for (int64_t row = 0; mask && row < batch_size; ++row) {
    while (starts[row] < length && !mask[row].at<bool>(starts[row])) ++starts[row];
  }
  return starts;
}

}  // namespace

void segment_pool_forward(View tokens, View importance, View mask, int64_t stride, View segments, View segment_mask,
                          View weights) {
  const int64_t batch_size = tokens.size[0], length = tokens.size[1], width = tokens.size[2];
  const int64_t segment_count = weights.size[1], kernel_size = weights.size[2];
  const auto row_starts = find_row_starts(mask, batch_size, length);
  std::vector<int64_t> valid_ends(batch_size, length);  // one past each row's last valid token
  for (int64_t row = 0; mask && row < batch_size; ++row) {
    while (valid_ends[row] > 0 && !mask[row].at<bool>(valid_ends[row] - 1)) --valid_ends[row];
  }

  parallel_for_static(batch_size * segment_count, 4 * kernel_size * width, [&] {
    return [&, scores = Scratch(1, kernel_size), sum = WeightedSum(width)](int64_t index) mutable {
      const int64_t row = index / segment_count, segment = index % segment_count;
      const int64_t start = row_starts[row] + segment * stride;
      const bool is_redundant = segment > 0 && valid_ends[row] <= start - stride + kernel_size;
      float* weight = scores[0];
      const auto is_valid = [&](int64_t n) { return !is_redundant && n < length && (!mask || mask[row].at<bool>(n)); };
      for (int64_t i = 0; i < kernel_size; ++i)
        weight[i] = !is_valid(start + i) ? -kInfinity : importance ? importance[row].at<float>(start + i) : 0;
      const auto softmax = SoftmaxStats::from_scores(weight, kernel_size, weight);
      segment_mask[row].at<bool>(segment) = !softmax.is_empty();

      sum.begin_sum(segments[row][segment]);
      for (int64_t i = 0; i < kernel_size; ++i) {
        if (!is_valid(start + i)) weight[i] = 0;  // a NaN importance elsewhere in the segment makes it NaN
        if (weight[i] == 0) continue;
        weight[i] /= softmax.sum;
        sum.add_term(weight[i], tokens[row][start + i]);
      }
      weights[row][segment].copy_from(weight);
      sum.end_sum();
    };
  });
}

void segment_pool_backward(View grad_segments, View tokens, View weights, View mask, int64_t stride, View grad_tokens,
                           View grad_importance) {
  const int64_t batch_size = grad_tokens.size[0], length = grad_tokens.size[1], width = grad_tokens.size[2];
  const int64_t segment_count = weights.size[1], kernel_size = weights.size[2], overlap = ceil_div(kernel_size, stride);
  const auto row_starts = find_row_starts(mask, batch_size, length);
  // `n` counts from the row's start. Past the end, where every weight is 0, it wraps around to the leading padding.
  const auto get_position = [&](int64_t row, int64_t n) {
    const int64_t position = row_starts[row] + n;
    return position < length ? position : position - length;
  };
  advise_huge_pages(grad_tokens);
  const Scratch weighted_grads(tokens ? batch_size * segment_count : 0, kernel_size);  // weight * grad_weight
  weighted_grads.fill_zero();
  // A block of `stride` tokens belongs to at most `overlap` segments, whose gradients are loaded once per block.
  const int64_t block_count = ceil_div(length, stride), max_segments = std::min(overlap, segment_count);
  parallel_for_static(batch_size * block_count, 4 * kernel_size * width, [&] {
    return [&, sum = WeightedSum(width), token_buffer = Scratch(1, width), grad_buffer = Scratch(max_segments, width),
            grads = std::vector<const float*>(max_segments)](int64_t index) mutable {
      const int64_t row = index / block_count, block = index % block_count;
      const int64_t first = std::max<int64_t>(0, block + 1 - overlap), end = std::min(block + 1, segment_count);
      for (int64_t m = first; m < end; ++m) grads[m - first] = grad_segments[row][m].as_floats(grad_buffer[m - first]);
      const View row_weights = weights[row], row_grad_tokens = grad_tokens[row];
      for (int64_t n = block * stride; n < std::min(length, (block + 1) * stride); ++n) {
        sum.begin_sum(row_grad_tokens[get_position(row, n)]);
        const float* token = nullptr;
        for (int64_t m = first; m < end; ++m) {
          const int64_t offset = n - m * stride;
          const float weight = offset < kernel_size ? row_weights[m].at<float>(offset) : 0;
          if (weight == 0) continue;
          sum.add_term(weight, grads[m - first]);
          if (!tokens) continue;
          if (!token) token = tokens[row][get_position(row, n)].as_floats(token_buffer[0]);
          weighted_grads[row * segment_count + m][offset] = weight * compute_dot(grads[m - first], token, width);
        }
        sum.end_sum();
      }
    };
  });
  if (!grad_importance) return;

  // Softmax backward, summed over the segments that contain each token.
  std::vector<float> deltas(batch_size * segment_count);
  for (int64_t i = 0; i < batch_size * segment_count; ++i) deltas[i] = sum_row(weighted_grads[i], kernel_size);
  parallel_for(batch_size * length, 32 * overlap, [&](int64_t index) {
    const int64_t row = index / length, n = index % length, base = row * segment_count;
    const int64_t first = std::max<int64_t>(0, ceil_div(n + 1 - kernel_size, stride));
    float total = 0;
    for (int64_t m = first; m <= std::min(n / stride, segment_count - 1); ++m) {
      const float weight = weights[row][m].at<float>(n - m * stride);
      if (weight != 0) total += weighted_grads[base + m][n - m * stride] - weight * deltas[base + m];
    }
    grad_importance[row].at<float>(get_position(row, n)) = total;
  });
}

}  // namespace summ
