// The copy loss's projection to vocabulary logits, fused with their softmax, for one chunk of targets at a time.
#pragma once

#include "cpu/gemm.h"
#include "cpu/softmax.h"

namespace summ {

// A target that is not ignored.
struct Target {
  int64_t row, step, id;

  // Set by OutputProjection::forward.
  SoftmaxStats softmax;
  float logit = -kInfinity;  // of `id`, if it is in the vocabulary
  float mean_logit = 0;      // relative to softmax.max

  // Read by OutputProjection::backward: grad_logits = grad_softmax * softmax + grad_uniform + grad_logit * one_hot(id).
  float grad_softmax = 0, grad_uniform = 0, grad_logit = 0;
};

// Logits are stored as [token, target], in blocks of tokens. The weight is then the GEMM's broadcast operand and needs
// no packing, the softmax needs no horizontal reduction, and a block is exponentiated while it is still in cache.
class OutputProjection {
 public:
  // A `softcap` of 0 leaves the logits uncapped.
  OutputProjection(View hidden, View weight, View bias, View grad_hidden, View grad_weight, View grad_bias,
                   int64_t target_count, float softcap);

  // The maximum `count` of one call.
  int64_t chunk_size() const { return chunk_size_; }
  void forward(Target* targets, int64_t count);
  // Takes the targets of the last `forward`. The first call overwrites grad_weight and grad_bias, and later ones add.
  void backward(const Target* targets, int64_t count);

 private:
  void forward_block(int64_t block, Target* targets, int64_t count, const PackedMatrix& packed_hidden, float* buffer);
  void compute_logit_grads(int64_t block, const Target* targets, int64_t count, const Scratch& coefficients);
  void compute_capped_logit_grads(int64_t block, const Target* targets, int64_t count, const Scratch& coefficients);
  void accumulate_weight_grad(int64_t block, const View& grad_logits, InputMatrix hidden, const Scratch& tile,
                              AccumulateMode mode) const;
  int64_t count_tokens(int64_t block) const;

  View hidden_, weight_, bias_, grad_hidden_, grad_weight_, grad_bias_;
  int64_t vocab_size_, width_, block_count_, chunk_size_, target_count_, finished_count_ = 0;
  float softcap_;
  OperandFormat format_;
  bool needs_backward_;
  Scratch hidden_rows_;      // [target, width]
  Scratch grad_weight_sum_;  // accumulates a half-precision grad_weight in float32, if there are several chunks
  // [token, target]: exp(logit - block maximum), which backward replaces with grad_logits. With a softcap it holds the
  // capped logit instead, from which backward derives both the exponential and the slope of the cap.
  Scratch exps_;
  Scratch block_max_, exp_sums_, logit_sums_;  // [block, target]; the two sums are relative to block_max_
};

}  // namespace summ
