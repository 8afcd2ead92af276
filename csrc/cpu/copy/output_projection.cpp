#include "cpu/copy/output_projection.h"

#include "cpu/parallel.h"

namespace summ {
namespace {

constexpr int64_t kBlockTokens = 192;
// A larger chunk makes fewer passes over the weight and its gradient. Above kMaxChunkSize, a block exceeds the cache.
constexpr int64_t kMaxChunkBytes = 52 << 20, kMaxChunkSize = 320, kTileTargets = 4 * kLanes;
// The rows of the backward pass's per-target coefficients.
enum { kRowMax, kSoftmaxScale, kGradUniform };

// Splits the targets into equal chunks within the limits above, each a multiple of kTileTargets.
int64_t choose_chunk_size(int64_t target_count, int64_t vocab_size) {
  const int64_t max_by_bytes = kMaxChunkBytes / (sizeof(float) * std::max<int64_t>(vocab_size, 1));
  const int64_t max_size = std::clamp(max_by_bytes / kTileTargets * kTileTargets, kTileTargets, kMaxChunkSize);
  const int64_t balanced_size = ceil_div(target_count, ceil_div(target_count, max_size));
  return std::min(ceil_div(balanced_size, kTileTargets) * kTileTargets, pad_to_lanes(target_count));
}

// Replaces each logit of a padded row with softcap * tanh((logit + bias) / softcap).
void apply_softcap(float* row, int64_t count, float bias, float softcap) {
  const Vec offset(bias), cap(softcap), inverse_cap(1 / softcap);
  for (int64_t i = 0; i < count; i += kLanes) (tanh((load(row + i) + offset) * inverse_cap) * cap).store(row + i);
}

// The derivative of the softcap, from its result.
template <typename T>
SUMM_INLINE T compute_cap_slope(T capped_logit, float softcap) {
  return (T(softcap) - capped_logit) * T(1 / softcap) * ((T(softcap) + capped_logit) * T(1 / softcap));
}

}  // namespace

OutputProjection::OutputProjection(View hidden, View weight, View bias, View grad_hidden, View grad_weight,
                                   View grad_bias, int64_t target_count, float softcap)
    : hidden_(hidden),
      weight_(weight),
      bias_(bias),
      grad_hidden_(grad_hidden),
      grad_weight_(grad_weight),
      grad_bias_(grad_bias),
      vocab_size_(weight.size[0]),
      width_(weight.size[1]),
      block_count_(ceil_div(vocab_size_, kBlockTokens)),
      chunk_size_(choose_chunk_size(target_count, vocab_size_)),
      target_count_(target_count),
      softcap_(softcap),
      format_(choose_operand_format(weight.dtype)),
      needs_backward_(grad_hidden || grad_weight || grad_bias),
      hidden_rows_(chunk_size_, width_),
      grad_weight_sum_(grad_weight.dtype != DType::kFloat && target_count > chunk_size_ ? vocab_size_ : 0, width_),
      exps_(needs_backward_ ? vocab_size_ : 0, chunk_size_),
      block_max_(block_count_, chunk_size_),
      exp_sums_(block_count_, chunk_size_),
      logit_sums_(block_count_, chunk_size_) {
  advise_huge_pages(grad_weight);
}

int64_t OutputProjection::count_tokens(int64_t block) const {
  return std::min(kBlockTokens, vocab_size_ - block * kBlockTokens);
}

void OutputProjection::forward(Target* targets, int64_t count) {
  for (int64_t i = 0; i < count; ++i) hidden_[targets[i].row][targets[i].step].copy_to(hidden_rows_[i]);
  const auto packed_hidden = PackedMatrix::from_transposed(hidden_rows_.as_view(count, width_), format_);
  parallel_for_dynamic(block_count_, kBlockTokens * pad_to_lanes(count) * (width_ + 16), [&] {
    return [&, buffer = Scratch(needs_backward_ ? 0 : kBlockTokens, chunk_size_)](int64_t block) {
      forward_block(block, targets, count, packed_hidden, needs_backward_ ? exps_[block * kBlockTokens] : buffer[0]);
    };
  });

  // Merges the blocks' softmax statistics.
  parallel_for(ceil_div(count, kLanes), kLanes * block_count_ * 32, [&](int64_t vector) {
    const int64_t start = vector * kLanes;
    Vec max(kLowest), exp_sum(0.f), logit_sum(0.f);
    for (int64_t block = 0; block < block_count_; ++block)
      max = at::vec::clamp_min(max, load(block_max_[block] + start));
    for (int64_t block = 0; block < block_count_; ++block) {
      const Vec offset = load(block_max_[block] + start) - max;
      exp_sum = fmadd(load(exp_sums_[block] + start), exp(offset), exp_sum);
      logit_sum = logit_sum + fmadd(offset, Vec(count_tokens(block)), load(logit_sums_[block] + start));
    }
    float maxima[kLanes], sums[kLanes], means[kLanes];
    max.store(maxima);
    exp_sum.store(sums);
    (logit_sum / Vec(vocab_size_)).store(means);
    for (int64_t i = 0; i < std::min(kLanes, count - start); ++i) {
      targets[start + i].softmax = {maxima[i], sums[i]};
      targets[start + i].mean_logit = means[i];
    }
  });
}

void OutputProjection::forward_block(int64_t block, Target* targets, int64_t count, const PackedMatrix& packed_hidden,
                                     float* buffer) {
  const int64_t first = block * kBlockTokens, token_count = count_tokens(block), padded_count = pad_to_lanes(count);
  const OutputMatrix logits(buffer, exps_.stride());
  for (int64_t token = 0; token < token_count; token += kTileRows) {
    const View tile = weight_.narrow(0, first + token, std::min<int64_t>(kTileRows, token_count - token));
    const auto next_tile = PrefetchRange::from_matrix(weight_.narrow(0, first + token + kTileRows, kTileRows));
    packed_hidden.multiply_streamed_rows(GemmOperand::make_k_major(tile, format_), {logits[token], logits.stride},
                                         tile.size[0], next_tile, format_);
  }

  float bias[kBlockTokens] = {};
  if (bias_) bias_.narrow(0, first, token_count).copy_to(bias);
  const bool is_capped = softcap_ > 0;
  for (int64_t token = 0; is_capped && token < token_count; ++token)
    apply_softcap(logits[token], count, std::exchange(bias[token], 0.f), softcap_);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t token = targets[i].id - first;
    if (token >= 0 && token < token_count) targets[i].logit = logits[token][i] + bias[token];
  }

  // The maxima and sums of kTileTargets targets stay in registers.
  for (int64_t start = 0; start < padded_count; start += kTileTargets) {
    dispatch_count<kTileTargets / kLanes>((padded_count - start) / kLanes, [&](auto vectors) {
      constexpr int kCount = vectors();
      const auto for_each_logit = [&](const auto& body) SUMM_INLINE_LAMBDA {
        for (int64_t token = 0; token < token_count; ++token) {
          const Vec offset(bias[token]);
          float* row = logits[token] + start;
          unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { body(i, row + i * kLanes, load(row + i * kLanes) + offset); });
        }
      };
      auto max = make_zeros<kCount>(), exp_sum = make_zeros<kCount>(), logit_sum = make_zeros<kCount>();
      unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { max[i] = Vec(kLowest); });
      for_each_logit([&](int i, float*, Vec logit) SUMM_INLINE_LAMBDA { max[i] = at::vec::clamp_min(max[i], logit); });
      for_each_logit([&](int i, float* address, Vec logit) SUMM_INLINE_LAMBDA {
        const Vec shifted = logit - max[i], value = exp(shifted);
        if (!is_capped) value.store(address);
        exp_sum[i] = exp_sum[i] + value;
        logit_sum[i] = logit_sum[i] + shifted;
      });
      unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
        max[i].store(block_max_[block] + start + i * kLanes);
        exp_sum[i].store(exp_sums_[block] + start + i * kLanes);
        logit_sum[i].store(logit_sums_[block] + start + i * kLanes);
      });
    });
  }
}

void OutputProjection::backward(const Target* targets, int64_t count) {
  if (!needs_backward_) return;
  const Scratch coefficients(3, count);
  coefficients.fill_zero();
  for (int64_t i = 0; i < count; ++i) {
    coefficients[kRowMax][i] = targets[i].softmax.max;
    coefficients[kSoftmaxScale][i] = targets[i].grad_softmax * targets[i].softmax.inverse_sum();
    coefficients[kGradUniform][i] = targets[i].grad_uniform;
  }

  // Each thread has a fixed range of blocks and a private grad_hidden accumulator, so the result is deterministic.
  const int64_t width = pad_to_lanes(width_);
  const int64_t thread_count = choose_thread_count(block_count_, 2 * kBlockTokens * count * width);
  const auto mode = finished_count_ > 0 ? AccumulateMode::kAdd : AccumulateMode::kOverwrite;
  finished_count_ += count;
  const auto hidden = GemmOperand::make_mn_major(hidden_rows_.as_view(count, width), format_);
  const Scratch partial_sums(grad_hidden_ ? thread_count * count : 0, width);
  run_partitions(thread_count, [&](int64_t thread) {
    const Scratch tile(std::min(kBlockTokens, vocab_size_), width);
    if (grad_hidden_) std::fill(partial_sums[thread * count], partial_sums[(thread + 1) * count], 0.f);
    const int64_t end_block = block_count_ * (thread + 1) / thread_count;
    for (int64_t block = block_count_ * thread / thread_count; block < end_block; ++block) {
      const int64_t first = block * kBlockTokens, token_count = count_tokens(block);
      if (softcap_ > 0) {
        compute_capped_logit_grads(block, targets, count, coefficients);
      } else {
        compute_logit_grads(block, targets, count, coefficients);
      }
      for (int64_t token = first; grad_bias_ && token < first + token_count; ++token) {
        float& grad = grad_bias_.at<float>(token);
        grad = (mode == AccumulateMode::kAdd ? grad : 0) + sum_row(exps_[token], count);
      }
      // Each GEMM prefetches the next one's uncached operand: this block's weight, then the next block's exps_.
      if (grad_weight_) accumulate_weight_grad(block, exps_.as_view(token_count, count, first), hidden, tile, mode);
      if (!grad_hidden_) continue;
      run_gemm_tn(GemmOperand::make_mn_major(exps_.as_view(token_count, pad_to_lanes(count), first), format_),
                  GemmOperand::make_mn_major(weight_.narrow(0, first, token_count), format_),
                  {partial_sums[thread * count], partial_sums.stride()}, count, width, token_count,
                  AccumulateMode::kAdd, format_,
                  PrefetchRange::from_matrix(exps_.as_view(token_count, count, first + token_count)));
    }
  });

  if (!grad_hidden_) return;
  parallel_for(count, thread_count * width * 4, [&](int64_t i) {
    for (int64_t thread = 1; thread < thread_count; ++thread)
      add_row(partial_sums[i], partial_sums[thread * count + i], width);
    grad_hidden_[targets[i].row][targets[i].step].copy_from(partial_sums[i]);
  });
}

void OutputProjection::accumulate_weight_grad(int64_t block, const View& grad_logits, InputMatrix hidden,
                                              const Scratch& tile, AccumulateMode mode) const {
  const int64_t first = block * kBlockTokens, token_count = grad_logits.size[0], width = pad_to_lanes(width_);
  const View out = grad_weight_.narrow(0, first, token_count);
  const auto multiply_into = [&](OutputMatrix c) {
    run_gemm(GemmOperand::make_k_major(grad_logits, format_), hidden, c, token_count, width, grad_logits.size[1], mode,
             format_, PrefetchRange::from_matrix(weight_.narrow(0, first, token_count)));
  };
  if (out.dtype == DType::kFloat && width == width_) return multiply_into({out.data_as<float>(), width});
  const bool sums_in_output = out.dtype == DType::kFloat || target_count_ <= chunk_size_;
  const View sums = sums_in_output ? out : grad_weight_sum_.as_view(token_count, width_, first);
  for (int64_t i = 0; mode == AccumulateMode::kAdd && i < token_count; ++i) sums[i].copy_to(tile[i]);
  multiply_into(tile);
  for (int64_t i = 0; i < token_count; ++i) (finished_count_ == target_count_ ? out : sums)[i].copy_from(tile[i]);
}

// Rescales exps_ from the block maximum to the row maximum, which avoids a second exp per logit.
void OutputProjection::compute_logit_grads(int64_t block, const Target* targets, int64_t count,
                                           const Scratch& coefficients) {
  const int64_t first = block * kBlockTokens, end = first + count_tokens(block);
  const float *row_max = coefficients[kRowMax], *uniform = coefficients[kGradUniform];
  float* scale = block_max_[block];  // overwritten in place
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec factor = exp(load(scale + i) - load(row_max + i)) * load(coefficients[kSoftmaxScale] + i);
    Vec::set(Vec(0.f), factor, std::min(kLanes, count - i)).store(scale + i);
  }
  for (int64_t token = first; token < end; ++token) {
    float* row = exps_[token];
    for (int64_t i = 0; i < count; i += kLanes) fmadd(load(row + i), load(scale + i), load(uniform + i)).store(row + i);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (const int64_t id = targets[i].id; id >= first && id < end) exps_[id][i] += targets[i].grad_logit;
  }
}

void OutputProjection::compute_capped_logit_grads(int64_t block, const Target* targets, int64_t count,
                                                  const Scratch& coefficients) {
  const int64_t first = block * kBlockTokens, end = first + count_tokens(block);
  const float *row_max = coefficients[kRowMax], *scale = coefficients[kSoftmaxScale];
  const float *uniform = coefficients[kGradUniform], softcap = softcap_;
  for (int64_t token = first; token < end; ++token) {
    float* row = exps_[token];
    for (int64_t i = 0; i < count; i += kLanes) {
      // The clamp keeps the padding lanes finite: their row maximum and coefficients are 0.
      const Vec logit = load(row + i), shifted = at::vec::clamp_max(logit - load(row_max + i), Vec(0.f));
      (fmadd(exp(shifted), load(scale + i), load(uniform + i)) * compute_cap_slope(logit, softcap)).store(row + i);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    if (const int64_t id = targets[i].id; id >= first && id < end)
      exps_[id][i] += targets[i].grad_logit * compute_cap_slope(targets[i].logit, softcap);
  }
}

}  // namespace summ
