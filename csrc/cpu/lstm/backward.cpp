// Backpropagation through time. The weight gradient is accumulated every few steps, while its operands are in cache.
#include "cpu/kernels.h"
#include "cpu/lstm/gates.h"
#include "cpu/lstm/row_group.h"

namespace summ {

// The weight gradient's GEMM runs once this many (row, step) pairs are pending.
constexpr int64_t kMinWeightGradK = 160;

void lstm_backward(View grad_outputs, View grad_final_hidden, View grad_final_cell, View inputs, View weight, View mask,
                   View saved_activations, bool is_gru, View grad_inputs, View grad_weight, View grad_bias,
                   View grad_hidden, View grad_cell) {
  const int64_t batch_size = inputs.size[0], length = inputs.size[1], input_width = inputs.size[2];
  const int64_t direction_count = weight.size[0], gate_width = weight.size[1], concat_width = weight.size[2];
  const int64_t width = gate_width / 4, group_count = LstmRowGroup::choose_group_count(direction_count, batch_size);
  const int64_t task_count = direction_count * group_count;
  const OperandFormat format = choose_operand_format(inputs.dtype);
  const auto compute_cell = is_gru ? compute_gru_backward : compute_lstm_backward;
  std::vector<PackedMatrix> weights;
  for (int64_t d = 0; d < direction_count; ++d) weights.emplace_back(weight[d], format);
  std::vector<Scratch> weight_buffers(task_count), bias_sums(task_count);
  std::vector<View> weight_sums(task_count);

  parallel_for(task_count, 2 * batch_size / group_count * length * gate_width * concat_width, [&](int64_t index) {
    const LstmRowGroup group(index, group_count, mask, batch_size, length);
    const int64_t direction = group.direction, row_count = group.size();
    const View grad_output = grad_outputs.narrow(2, direction * width, width), grad_input = grad_inputs[direction];
    const View activations = saved_activations[direction];
    const Scratch grad_h(row_count, width), grad_c(row_count, width), grad_concat(row_count, concat_width);
    const int64_t capacity = std::min(kMinWeightGradK + row_count, row_count * group.count_steps());
    const Scratch concat(capacity, concat_width), grad_gates(capacity, gate_width);  // concat is [input; hidden]
    // The first group of a direction accumulates directly in grad_weight, if its rows need no padding.
    const bool is_in_place = index % group_count == 0 && concat_width % kLanes == 0;
    if (!is_in_place) weight_buffers[index] = Scratch(gate_width, concat_width);
    const View weight_sum = weight_sums[index] =
        is_in_place ? grad_weight[direction] : weight_buffers[index].as_view(gate_width, concat_width);
    const Scratch& bias_sum = bias_sums[index] = Scratch(2, gate_width);  // the total, and the pending rows' sum
    for (const Scratch* scratch : {&concat, &grad_gates, &bias_sum}) scratch->fill_zero();
    for (int64_t row = 0; group.count_steps() == 0 && row < gate_width; ++row) weight_sum[row].fill(0);
    auto mode = AccumulateMode::kOverwrite;
    for (int64_t i = 0; i < row_count; ++i) {
      grad_final_hidden[direction][group[i]].copy_to(grad_h[i]);
      grad_final_cell[direction][group[i]].copy_to(grad_c[i]);
    }

    std::vector<PrefetchRange> prefetches;
    for (int64_t step = group.count_steps() - 1, pending = 0; step >= 0; --step) {
      const int64_t active_rows = group.count_active_rows(step);
      for (int64_t i = 0; i < active_rows; ++i) {
        const float* saved = group.slice_step(activations, i, step).data_as<float>();
        group.slice_step(grad_output, i, step).add_to(grad_h[i]);
        compute_cell(saved, grad_h[i], grad_c[i], grad_gates[pending + i], width);
        add_row(bias_sum[1], grad_gates[pending + i], gate_width);
        group.slice_step(inputs, i, step).copy_to(concat[pending + i]);
        std::copy_n(saved + kPreviousHidden * width, width, concat[pending + i] + input_width);
      }
      prefetches.clear();
      group.append_prefetches(grad_input, step, prefetches);
      for (const View& view : {activations, grad_output, inputs}) group.append_prefetches(view, step - 1, prefetches);
      weights[direction].multiply(grad_gates.as_view(active_rows, gate_width, pending), grad_concat, format,
                                  prefetches);
      for (int64_t i = 0; i < active_rows; ++i) {
        group.slice_step(grad_input, i, step).copy_from(grad_concat[i]);
        std::copy_n(grad_concat[i] + input_width, width, grad_h[i]);
      }

      pending += active_rows;
      if (pending < kMinWeightGradK && step > 0) continue;
      run_gemm_tn(GemmOperand::make_mn_major(grad_gates.as_view(pending, pad_to_lanes(gate_width)), format),
                  GemmOperand::make_mn_major(concat.as_view(pending, pad_to_lanes(concat_width)), format),
                  {weight_sum.data_as<float>(), weight_sum.stride[0]}, gate_width, pad_to_lanes(concat_width), pending,
                  std::exchange(mode, AccumulateMode::kAdd), format);
      pending = 0;
      add_row(bias_sum[0], bias_sum[1], gate_width);
      std::fill_n(bias_sum[1], gate_width, 0.f);
    }

    for (int64_t i = 0; i < row_count; ++i) {
      grad_hidden[direction][group[i]].copy_from(grad_h[i]);
      grad_cell[direction][group[i]].copy_from(grad_c[i]);
      group.get_positions(i).zero_masked_rows(grad_input[group[i]]);
    }
  });

  // The groups' sums are reduced in a fixed order, so the result is deterministic.
  for (int64_t direction = 0; direction < direction_count; ++direction) {
    const int64_t first = direction * group_count, end = first + group_count;
    for (int64_t i = first + 1; i < end; ++i) add_row(bias_sums[first][0], bias_sums[i][0], gate_width);
    grad_bias[direction].copy_from(bias_sums[first][0]);
    parallel_for(gate_width, 4 * group_count * concat_width, [&](int64_t row) {
      float* total = weight_sums[first][row].data_as<float>();
      for (int64_t i = first + 1; i < end; ++i) weight_sums[i][row].add_to(total);
      if (concat_width % kLanes != 0) grad_weight[direction][row].copy_from(total);
    });
  }
}

}  // namespace summ
