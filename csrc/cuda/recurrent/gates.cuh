// The elementwise part of an LSTM or GRU step for one hidden unit. T selects the precision of tanh.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/view.cuh"

namespace summ {

constexpr int kGateCount = 4;
enum Gate { kInputGate, kForgetGate, kCandidate, kOutputGate };
// A GRU runs as an LSTM whose cell state equals its hidden state. It reuses two of the gate indices for these values.
constexpr Gate kResetGate = kInputGate, kHiddenCandidate = kOutputGate;

using GateVector = Vector<float, kGateCount>;

// The activations that one unit saves for backward. In a tensor, field f of a unit is at `f * unit_count + unit`.
struct SavedStep {
  GateVector gates{};  // after their activations
  float previous_cell = 0;

  __device__ void store_fields(const TensorView& tensor, int64_t row, int64_t step, int unit, int unit_count) const {
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) tensor.at<float>(row, step, i * unit_count + unit) = gates.data[i];
    tensor.at<float>(row, step, kGateCount * unit_count + unit) = previous_cell;
  }
  __device__ void load_fields(const TensorView& tensor, int64_t row, int64_t step, int unit, int unit_count) {
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) gates.data[i] = tensor.at<float>(row, step, i * unit_count + unit);
    previous_cell = tensor.at<float>(row, step, kGateCount * unit_count + unit);
  }
};

// A unit's state, or its gradient.
struct UnitState {
  float hidden = 0, cell = 0;
};

template <typename T>
__device__ float compute_sigmoid(float x) {
  return fmaf(compute_tanh<T>(0.5f * x), 0.5f, 0.5f);
}

// Updates `state` from the gate logits.
template <typename T>
__device__ SavedStep compute_lstm_forward(const GateVector& logits, UnitState& state) {
  SavedStep saved{{}, state.cell};
  float* const gates = saved.gates.data;
#pragma unroll
  for (int i = 0; i < kGateCount; ++i)
    gates[i] = i == kCandidate ? compute_tanh<T>(logits.data[i]) : compute_sigmoid<T>(logits.data[i]);
  state.cell = fmaf(gates[kForgetGate], state.cell, gates[kInputGate] * gates[kCandidate]);
  state.hidden = gates[kOutputGate] * compute_tanh<T>(state.cell);
  return saved;
}

template <typename T>
__device__ SavedStep compute_gru_forward(const GateVector& logits, UnitState& state) {
  SavedStep saved{logits, state.cell};
  float* const gates = saved.gates.data;
  gates[kResetGate] = compute_sigmoid<T>(gates[kResetGate]);
  gates[kForgetGate] = compute_sigmoid<T>(gates[kForgetGate]);
  gates[kCandidate] = compute_tanh<T>(fmaf(gates[kResetGate], gates[kHiddenCandidate], gates[kCandidate]));
  state.hidden = state.cell = fmaf(gates[kForgetGate], state.cell - gates[kCandidate], gates[kCandidate]);
  return saved;
}

// Returns the gradients of the gate logits, and sets `grad.cell` to the gradient of the previous cell state.
template <typename T>
__device__ GateVector compute_lstm_backward(const SavedStep& saved, UnitState& grad) {
  const float input = saved.gates.data[kInputGate], forget = saved.gates.data[kForgetGate];
  const float candidate = saved.gates.data[kCandidate], output = saved.gates.data[kOutputGate];
  const float tanh_cell = compute_tanh<T>(fmaf(forget, saved.previous_cell, input * candidate));
  const float grad_cell = fmaf(grad.hidden * output, fmaf(-tanh_cell, tanh_cell, 1.f), grad.cell);
  grad.cell = grad_cell * forget;
  return {grad_cell * candidate * input * (1 - input), grad_cell * saved.previous_cell * forget * (1 - forget),
          grad_cell * input * fmaf(-candidate, candidate, 1.f), grad.hidden * tanh_cell * output * (1 - output)};
}

__device__ inline GateVector compute_gru_backward(const SavedStep& saved, UnitState& grad) {
  const float reset = saved.gates.data[kResetGate], forget = saved.gates.data[kForgetGate];
  const float candidate = saved.gates.data[kCandidate], grad_state = grad.hidden + grad.cell;
  const float grad_logit = grad_state * (1 - forget) * fmaf(-candidate, candidate, 1.f);
  grad.cell = grad_state * forget;
  return {grad_logit * saved.gates.data[kHiddenCandidate] * reset * (1 - reset),
          grad_state * (saved.previous_cell - candidate) * forget * (1 - forget), grad_logit, grad_logit * reset};
}

}  // namespace summ
