// An LSTM or GRU over each row's valid positions. A step is one GEMM of [input; hidden] with the packed weight.
#include "cpu/kernels.h"
#include "cpu/lstm/gates.h"
#include "cpu/lstm/row_group.h"

namespace summ {

void lstm_forward(View inputs, View weight, View bias, View hidden, View cell, View mask, bool is_gru, View outputs,
                  View final_hidden, View final_cell, View saved_activations) {
  const int64_t batch_size = inputs.size[0], length = inputs.size[1], input_width = inputs.size[2];
  const int64_t direction_count = weight.size[0], width = weight.size[1] / 4;
  const int64_t group_count = LstmRowGroup::choose_group_count(direction_count, batch_size);
  const OperandFormat format = choose_operand_format(inputs.dtype);
  const auto compute_cell = is_gru ? compute_gru_forward : compute_lstm_forward;
  std::vector<PackedMatrix> weights;
  for (int64_t d = 0; d < direction_count; ++d) weights.push_back(PackedMatrix::from_transposed(weight[d], format));
  const FloatRows biases(bias);
  advise_huge_pages(saved_activations);

  const int64_t cost = batch_size / group_count * length * weight.size[1] * weight.size[2];
  parallel_for(direction_count * group_count, cost, [&](int64_t index) {
    const LstmRowGroup group(index, group_count, mask, batch_size, length);
    const int64_t direction = group.direction, row_count = group.size();
    const View output = outputs.narrow(2, direction * width, width), activations = saved_activations[direction];
    const Scratch gemm_inputs(row_count, input_width + width), gates(row_count, 4 * width);
    const Scratch hidden_states(row_count, width), cell_states(row_count, width);
    for (int64_t i = 0; i < row_count; ++i) {
      hidden[direction][group[i]].copy_to(hidden_states[i]);
      cell[direction][group[i]].copy_to(cell_states[i]);
    }

    std::vector<PrefetchRange> prefetches;
    for (int64_t step = 0; step < group.count_steps(); ++step) {
      const int64_t active_rows = group.count_active_rows(step);
      for (int64_t i = 0; i < active_rows; ++i) {
        group.slice_step(inputs, i, step).copy_to(gemm_inputs[i]);
        std::copy_n(hidden_states[i], width, gemm_inputs[i] + input_width);
      }
      prefetches.clear();
      for (const View& tensor : {activations, output}) group.append_prefetches(tensor, step, prefetches);
      group.append_prefetches(inputs, step + 1, prefetches);
      weights[direction].multiply(gemm_inputs.as_view(active_rows, input_width + width), gates, format, prefetches);
      for (int64_t i = 0; i < active_rows; ++i) {
        float* saved = group.slice_step(activations, i, step).data_as<float>();
        if (activations) std::copy_n(cell_states[i], width, saved + kPreviousCell * width);
        if (activations) std::copy_n(hidden_states[i], width, saved + kPreviousHidden * width);
        compute_cell(gates[i], biases[direction], hidden_states[i], cell_states[i], width);
        if (activations) std::copy_n(gates[i], 4 * width, saved);
        group.slice_step(output, i, step).copy_from(hidden_states[i]);
      }
    }

    for (int64_t i = 0; i < row_count; ++i) {
      final_hidden[direction][group[i]].copy_from(hidden_states[i]);
      final_cell[direction][group[i]].copy_from(cell_states[i]);
      for (const View& tensor : {output, activations}) group.get_positions(i).zero_masked_rows(tensor[group[i]]);
    }
  });
}

}  // namespace summ
