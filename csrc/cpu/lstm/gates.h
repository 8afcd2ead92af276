// The elementwise part of an LSTM or GRU step, for one row. The cell state and its gradients are padded rows.
#pragma once

#include "cpu/simd.h"

namespace summ {

// The layout of one position's saved activations, in units of H. The gates are saved after their nonlinearities.
enum Activation { kInputGate, kForgetGate, kCandidate, kOutputGate, kPreviousCell, kPreviousHidden };
// A GRU uses the same layout, with cell == hidden. kHiddenCandidate is the hidden state's term of the candidate logit.
constexpr Activation kResetGate = kInputGate, kUpdateGate = kForgetGate, kHiddenCandidate = kOutputGate;

// The cost of one hidden unit's gates, in multiply-adds.
constexpr int64_t kCellCost = 128;

// Updates `hidden` and `cell` from the gate logits, and replaces those with the activated gates.
inline void compute_lstm_forward(float* gates, const float* bias, float* hidden, float* cell, int64_t width) {
  for_each_vector(width, [&](int64_t h, int64_t lanes) SUMM_INLINE_LAMBDA {
    // sigmoid(x) = (1 + tanh(x / 2)) / 2, so one interleaved tanh call activates all four gates.
    const Vec half(0.5f);
    auto gate = make_zeros<4>();
    unroll<4>([&](int i) SUMM_INLINE_LAMBDA {
      gate[i] = Vec::loadu(gates + i * width + h, lanes) + Vec::loadu(bias + i * width + h, lanes);
      if (i != kCandidate) gate[i] = gate[i] * half;
    });
    tanh(gate);
    unroll<4>([&](int i) SUMM_INLINE_LAMBDA {
      if (i != kCandidate) gate[i] = fmadd(gate[i], half, half);
      gate[i].store(gates + i * width + h, lanes);
    });
    fmadd(gate[kForgetGate], load(cell + h), gate[kInputGate] * gate[kCandidate]).store(cell + h);
  });
  for_each_vector(width, [&](int64_t h, int64_t lanes) SUMM_INLINE_LAMBDA {
    (Vec::loadu(gates + kOutputGate * width + h, lanes) * tanh(load(cell + h))).store(hidden + h, lanes);
  });
}

inline void compute_gru_forward(float* gates, const float* bias, float* hidden, float* cell, int64_t width) {
  for_each_vector(width, [&](int64_t h, int64_t lanes) SUMM_INLINE_LAMBDA {
    const Vec half(0.5f);
    auto gate = make_zeros<4>();
    unroll<4>([&](int i) SUMM_INLINE_LAMBDA {
      gate[i] = Vec::loadu(gates + i * width + h, lanes) + Vec::loadu(bias + i * width + h, lanes);
    });
    for (const Activation i : {kResetGate, kUpdateGate}) gate[i] = fmadd(tanh(gate[i] * half), half, half);
    gate[kCandidate] = tanh(fmadd(gate[kResetGate], gate[kHiddenCandidate], gate[kCandidate]));
    unroll<4>([&](int i) SUMM_INLINE_LAMBDA { gate[i].store(gates + i * width + h, lanes); });
    const Vec state = fmadd(gate[kUpdateGate], load(cell + h) - gate[kCandidate], gate[kCandidate]);
    state.store(cell + h);
    state.store(hidden + h, lanes);
  });
}

// Computes the gradients of the gate logits, and replaces `grad_cell` with the gradient of the previous cell state.
inline void compute_lstm_backward(const float* saved, const float* grad_hidden, float* grad_cell, float* grad_gates,
                                  int64_t width) {
  for_each_vector(width, [&](int64_t h, int64_t lanes) SUMM_INLINE_LAMBDA {
    const auto load_saved = [&](Activation i) SUMM_INLINE_LAMBDA { return Vec::loadu(saved + i * width + h, lanes); };
    const auto store_grad = [&](Activation i, Vec x) SUMM_INLINE_LAMBDA { x.store(grad_gates + i * width + h, lanes); };
    const Vec input_gate = load_saved(kInputGate), forget_gate = load_saved(kForgetGate);
    const Vec candidate = load_saved(kCandidate), output_gate = load_saved(kOutputGate);
    const Vec previous_cell = load_saved(kPreviousCell), grad_h = load(grad_hidden + h), one(1.f);
    const Vec tanh_cell = tanh(fmadd(forget_gate, previous_cell, input_gate * candidate));
    const Vec grad_c = fmadd(grad_h * output_gate, fnmadd(tanh_cell, tanh_cell, one), load(grad_cell + h));
    store_grad(kInputGate, grad_c * candidate * fnmadd(input_gate, input_gate, input_gate));
    store_grad(kForgetGate, grad_c * previous_cell * fnmadd(forget_gate, forget_gate, forget_gate));
    store_grad(kCandidate, grad_c * input_gate * fnmadd(candidate, candidate, one));
    store_grad(kOutputGate, grad_h * tanh_cell * fnmadd(output_gate, output_gate, output_gate));
    (grad_c * forget_gate).store(grad_cell + h);
  });
}

inline void compute_gru_backward(const float* saved, const float* grad_hidden, float* grad_cell, float* grad_gates,
                                 int64_t width) {
  for_each_vector(width, [&](int64_t h, int64_t lanes) SUMM_INLINE_LAMBDA {
    const auto load_saved = [&](Activation i) SUMM_INLINE_LAMBDA { return Vec::loadu(saved + i * width + h, lanes); };
    const auto store_grad = [&](Activation i, Vec x) SUMM_INLINE_LAMBDA { x.store(grad_gates + i * width + h, lanes); };
    const Vec reset = load_saved(kResetGate), update = load_saved(kUpdateGate), candidate = load_saved(kCandidate);
    const Vec grad_state = load(grad_hidden + h) + load(grad_cell + h);
    const Vec grad_logit = fnmadd(grad_state, update, grad_state) * fnmadd(candidate, candidate, Vec(1.f));
    store_grad(kResetGate, grad_logit * load_saved(kHiddenCandidate) * fnmadd(reset, reset, reset));
    store_grad(kUpdateGate, grad_state * (load_saved(kPreviousCell) - candidate) * fnmadd(update, update, update));
    store_grad(kCandidate, grad_logit);
    store_grad(kHiddenCandidate, grad_logit * reset);
    (grad_state * update).store(grad_cell + h);
  });
}

}  // namespace summ
