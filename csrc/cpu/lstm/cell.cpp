// The elementwise part of one LSTM or GRU step, for a caller that runs the GEMMs and the time loop itself.
#include "cpu/kernels.h"
#include "cpu/lstm/gates.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace summ {

void cell_forward(View gates, View hidden_gates, View state, View hidden, View cell, View saved_activations) {
  const int64_t width = state.size[1];
  parallel_for_dynamic(state.size[0], kCellCost * width, [&] {
    return [&, buffers = Scratch(2, 4 * width + kLanes), states = Scratch(2, width)](int64_t row) {
      float *logits = buffers[0], *bias = buffers[1], *cell_state = states[0], *hidden_state = states[1];
      gates[row].copy_to(logits);
      std::fill(logits + gates.size[1], logits + 4 * width, 0.f);
      std::fill_n(bias, 4 * width, 0.f);
      if (hidden_gates) {  // a GRU's hidden logits take the role of the bias, with the candidate's term kept separate
        hidden_gates[row].narrow(0, 0, 2 * width).copy_to(bias);
        hidden_gates[row].narrow(0, 2 * width, width).copy_to(bias + kHiddenCandidate * width);
      }
      state[row].copy_to(cell_state);
      float* saved = saved_activations[row].data_as<float>();
      if (saved_activations) std::copy_n(cell_state, width, saved + kPreviousCell * width);
      (hidden_gates ? compute_gru_forward : compute_lstm_forward)(logits, bias, hidden_state, cell_state, width);
      if (saved_activations) std::copy_n(logits, 4 * width, saved);
      hidden[row].copy_from(hidden_state);
      cell[row].copy_from(cell_state);
    };
  });
}

void cell_backward(View grad_hidden, View grad_cell, View saved_activations, View grad_gates, View grad_hidden_gates,
                   View grad_state) {
  const int64_t width = grad_state.size[1];
  const auto compute_cell = grad_hidden_gates ? compute_gru_backward : compute_lstm_backward;
  parallel_for_dynamic(grad_state.size[0], kCellCost * width, [&] {
    return [&, grad_logits = Scratch(1, 4 * width), grad_states = Scratch(2, width)](int64_t row) {
      grad_states.fill_zero();
      if (grad_hidden) grad_hidden[row].copy_to(grad_states[0]);
      if (grad_cell) grad_cell[row].copy_to(grad_states[1]);
      compute_cell(saved_activations[row].data_as<float>(), grad_states[0], grad_states[1], grad_logits[0], width);
      grad_state[row].copy_from(grad_states[1]);
      grad_gates[row].copy_from(grad_logits[0]);
      if (!grad_hidden_gates) return;
      std::copy_n(grad_logits[0] + kHiddenCandidate * width, width, grad_logits[0] + kCandidate * width);
      grad_hidden_gates[row].copy_from(grad_logits[0]);
    };
  });
}

}  // namespace summ
