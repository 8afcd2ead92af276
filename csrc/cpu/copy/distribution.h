// The distribution over the extended vocabulary. A dense pass shifts every logit, and a sparse pass then overwrites the
// ids that occur in the source.
#pragma once

#include <c10/util/Exception.h>

#include <memory>

#include "cpu/copy/mixture.h"
#include "cpu/scratch.h"

namespace summ {

// Per-thread scratch that processes one row at a time. Shapes are those of `copy_log_probs_forward`.
class ExtendedDistribution {
 public:
  ExtendedDistribution(const View& logits, const View& copy_scores, const View& source_ids, const View& gate,
                       const View& source_mask, int64_t extended_size)
      : logits_(logits),
        copy_scores_(copy_scores),
        source_ids_(source_ids),
        gate_(gate),
        source_mask_(source_mask),
        vocab_size_(logits.size[2]),
        length_(copy_scores.size[2]),
        extended_size_(extended_size),
        dense_(kDenseRowCount, extended_size),
        sparse_(kSparseRowCount, length_),
        position_to_slot_(new int64_t[length_]),
        slot_to_id_(new int64_t[length_]),
        id_to_slot_(new int64_t[extended_size]) {}

  static int64_t estimate_cost(int64_t extended_size, int64_t length) { return extended_size * 16 + length * 128; }

  // Writes the log-probabilities to `out`, or to a padded internal row if it is null, and returns their address.
  float* compute_log_probs(int64_t row, int64_t t, float* out = nullptr) {
    const CopyMixture mixture = sum_by_source_id(row, t, nullptr);
    if (!out) out = dense_[kOutput];
    for_each_vector(vocab_size_,
                    [&, log_prob = mixture.generate_log_prob, logits = row_logits_](int64_t v, int64_t lanes)
                        SUMM_INLINE_LAMBDA { log_prob(Vec::loadu(logits + v, lanes)).store(out + v, lanes); });
    std::fill(out + vocab_size_, out + extended_size_, -kInfinity);

    float *max = sparse_[kSlotMax], *total = sparse_[kSlotTotal];
    for (int64_t i = 0; i < slot_count_; i += kLanes) (load(total + i).log() + load(max + i)).store(total + i);
    for (int64_t slot = 0; slot < slot_count_; ++slot) out[slot_to_id_[slot]] = total[slot];
    return out;
  }

  // Of the row that was processed last. It is 0 if every logit is masked.
  float get_logit_log_sum_exp() const {
    return vocab_softmax_.is_empty() ? 0 : vocab_softmax_.max + vocab_softmax_.log_sum();
  }

  void compute_gradients(int64_t row, int64_t t, const View& grad_log_probs, const View& grad_logits,
                         const View& grad_copy_scores, float* grad_gate) {
    float *exps = dense_[kLogitExps], *grad = dense_[kOutput], *copied = sparse_[kCopyTerms];
    const CopyMixture mixture = sum_by_source_id(row, t, exps);
    grad_log_probs.copy_to(grad);

    // An id's gradient is split among its terms in proportion to their probabilities. An id of probability 0 has none.
    const float *total = sparse_[kSlotTotal], *generated = sparse_[kGenerateTerms];
    const auto split_gradient = [&](int64_t slot, float term) {
      return slot < 0 || total[slot] == 0 ? 0 : grad[slot_to_id_[slot]] * (term / total[slot]);
    };
    for (int64_t s = 0; s < length_; ++s) copied[s] = split_gradient(position_to_slot_[s], copied[s]);
    for (int64_t slot = 0; slot < slot_count_; ++slot) grad[slot_to_id_[slot]] = split_gradient(slot, generated[slot]);
    const auto log_prob = mixture.generate_log_prob;
    for_each_vector(vocab_size_, [&, log_prob, logits = row_logits_](int64_t v, int64_t lanes) SUMM_INLINE_LAMBDA {
      (load(grad + v) & (log_prob(Vec::loadu(logits + v, lanes)) != Vec(-kInfinity))).store(grad + v);
    });
    std::fill(grad + vocab_size_, grad + pad_to_lanes(vocab_size_), 0.f);

    const auto grads = mixture.compute_gradients(sum_row(grad, vocab_size_), sum_row(copied, length_));
    subtract_softmax(grad, exps, grads.vocab_scale * vocab_softmax_.inverse_sum(), grad_logits);
    subtract_softmax(copied, sparse_[kScoreExps], grads.source_scale * source_softmax_.inverse_sum(), grad_copy_scores);
    if (grad_gate) *grad_gate = grads.grad_gate;
  }

 private:
  enum { kLogits, kLogitExps, kOutput, kDenseRowCount };
  enum { kScoreExps, kCopyTerms, kGenerateTerms, kSlotMax, kSlotTotal, kSparseRowCount };

  static void subtract_softmax(float* grad, const float* exps, float scale, const View& out) {
    for (int64_t i = 0; i < out.size[0]; i += kLanes)
      fnmadd(Vec(scale), load(exps + i), load(grad + i)).store(grad + i);
    out.copy_from(grad);
  }

  // Assigns a slot to each distinct source id, and sums its probability terms. To avoid underflow, kCopyTerms (by
  // position), kGenerateTerms and kSlotTotal (by slot) are relative to kSlotMax, the log of the slot's largest term.
  CopyMixture sum_by_source_id(int64_t row, int64_t t, float* logit_exps) {
    const int64_t source = source_ids_ ? row / (copy_scores_.size[0] / source_ids_.size[0]) : 0;
    float *copied = sparse_[kCopyTerms], *generated = sparse_[kGenerateTerms];
    float *max = sparse_[kSlotMax], *total = sparse_[kSlotTotal];
    row_logits_ = logits_[row][t].as_floats(dense_[kLogits]);
    load_masked_scores(copy_scores_[row][t], source_mask_[source], copied);
    vocab_softmax_ = SoftmaxStats::from_scores(row_logits_, vocab_size_, logit_exps);
    source_softmax_ = SoftmaxStats::from_scores(copied, length_, sparse_[kScoreExps]);
    const CopyMixture mixture(vocab_softmax_, source_softmax_, gate_ ? &gate_[row].at<float>(t) : nullptr);

    // Only this row's ids are read from id_to_slot_, so only their entries are reset.
    const View ids = source_ids_[source];
    for (int64_t s = 0; s < length_; ++s) {
      if (copied[s] == -kInfinity) continue;
      const int64_t id = ids.at<int64_t>(s);
      TORCH_CHECK(id >= 0 && id < extended_size_, "source_ids must be in [0, ", extended_size_, "), but contains ", id);
      id_to_slot_[id] = -1;
    }
    slot_count_ = 0;
    for (int64_t s = 0; s < length_; ++s) {
      position_to_slot_[s] = -1;
      if (copied[s] == -kInfinity) continue;
      const int64_t id = ids.at<int64_t>(s);
      if (id_to_slot_[id] < 0) {
        slot_to_id_[slot_count_] = id;
        generated[slot_count_] = id < vocab_size_ ? mixture.generate_log_prob(row_logits_[id]) : -kInfinity;
        max[slot_count_] = std::max(kLowest, generated[slot_count_]);
        id_to_slot_[id] = slot_count_++;
      }
      const int64_t slot = position_to_slot_[s] = id_to_slot_[id];
      copied[s] = mixture.copy_log_prob(copied[s]);
      max[slot] = std::max(max[slot], copied[s]);
    }

    for (float* array : {generated, max}) std::fill(array + slot_count_, array + pad_to_lanes(slot_count_), 0.f);
    for (int64_t i = 0; i < slot_count_; i += kLanes) {
      const Vec term = exp(load(generated + i) - load(max + i));
      term.store(generated + i);
      term.store(total + i);
    }
    for (int64_t s = 0; s < length_; ++s) copied[s] -= position_to_slot_[s] < 0 ? 0 : max[position_to_slot_[s]];
    for (int64_t s = 0; s < length_; s += kLanes) exp(load(copied + s)).store(copied + s);
    for (int64_t s = 0; s < length_; ++s) {
      if (position_to_slot_[s] >= 0) total[position_to_slot_[s]] += copied[s];
    }
    return mixture;
  }

  View logits_, copy_scores_, source_ids_, gate_, source_mask_;
  int64_t vocab_size_, length_, extended_size_;
  Scratch dense_, sparse_;
  std::unique_ptr<int64_t[]> position_to_slot_, slot_to_id_, id_to_slot_;  // a masked position has slot -1

  const float* row_logits_ = nullptr;
  SoftmaxStats vocab_softmax_, source_softmax_;
  int64_t slot_count_ = 0;
};

}  // namespace summ
