// The recurrence of attention and coverage over one row's steps, compacted to the valid source positions.
#pragma once

#include <vector>

#include "cpu/pointer/scorer.h"
#include "cpu/valid_positions.h"

namespace summ {

// The number of steps that share one GEMM with the values, and so one pass over them.
constexpr int64_t kStepsPerValuePass = 48;
// The indices into the first dimension of `saved_activations`.
enum { kSavedAttention, kSavedCoverage, kSavedDerivatives };

// Shapes are those of `pointer_forward`.
struct ScanOutputs {
  View attention, scores, coverage_loss, saved_activations;
};

class ForwardScan {
 public:
  // `coverage` [S] is the row's initial coverage, and may be undefined.
  ForwardScan(ValidPositions& positions, const View& coverage, const ScanOutputs& outputs, int64_t row);

  // Writes step t of the outputs. `attention` receives the zero-padded weights of the valid positions.
  void run_step(int64_t t, const AdditiveScorer& scorer, InputMatrix keys, const float* query, float* attention);
  void write_coverage(const View& coverage) { positions_.scatter(state_[kCoverage], coverage); }

 private:
  enum { kCoverage, kScores, kDerivatives, kStateRowCount };

  ValidPositions& positions_;
  const ScanOutputs& outputs_;
  int64_t row_;
  Scratch state_;
};

// Buffers attention rows, and multiplies them by one source's `values` [S,C], which may be undefined, in one GEMM.
class ContextBatch {
 public:
  ContextBatch(const ValidPositions& positions, const View& values, int64_t step_count);

  // Returns the buffer for the attention weights of `context` [C]. The caller fills it before the next call.
  float* append_context(const View& context);
  void flush_contexts();

 private:
  const ValidPositions& positions_;
  View values_;
  Scratch attention_;
  std::vector<View> contexts_;
};

// The gradients of a scan's outputs, any of which may be undefined. Shapes are those of `pointer_steps_backward`.
struct ScanGradients {
  View context, scores, final_coverage, coverage_loss;
};

class ReverseScan {
 public:
  // Runs steps step_count - 1, ..., 0 of `row`, whose source has `values` [S,C].
  ReverseScan(ValidPositions& positions, const View& values, const View& saved_activations, const ScanGradients& grads,
              int64_t row, int64_t step_count);

  // Before each step, the caller fills this with the attention's gradient from every use other than the context.
  float* get_attention_grad() const { return state_[kGradAttention]; }
  // Writes `total_grad_scores` [S] for step t.
  void run_step(int64_t t, const View& total_grad_scores);
  // These two return compact rows of the most recent step.
  const float* get_score_grad() const { return state_[kGradScores]; }
  const float* get_coverage() const { return state_[kCoverage]; }
  void write_coverage_grad(const View& grad_coverage) { positions_.scatter(state_[kGradCoverage], grad_coverage); }

 private:
  enum { kAttention, kCoverage, kDerivatives, kGradAttention, kGradScores, kGradCoverage, kStateRowCount };

  ValidPositions& positions_;
  View values_, saved_activations_;
  const ScanGradients& grads_;
  int64_t row_, step_count_;
  Scratch state_, context_terms_;  // context_terms_ is grad_context values^T, for one pass over the values
};

}  // namespace summ
