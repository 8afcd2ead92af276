// The attention decoder's backpropagation through time. The op computes the weight, key and value gradients afterwards.
#include <deque>

#include "cpu/decoder/row_group.h"
#include "cpu/kernels.h"
#include "cpu/lstm/gates.h"
#include "cpu/pointer/scan.h"

namespace summ {

void decoder_backward(View grad_inputs, View grad_states, View grad_contexts, View grad_scores, View grad_coverage_loss,
                      View grad_final_coverage, View target_lengths, View keys, View values, View value_inputs,
                      View source_mask, View gate_weight, View query_weight, View score_weight, View coverage_weight,
                      View queries, View gates, View saved_activations, View total_grad_inputs, View grad_gates,
                      View grad_queries, View total_grad_scores, View grad_hidden, View grad_cell, View grad_coverage) {
  const int64_t row_count = queries.size[0], step_count = queries.size[1], query_width = queries.size[2];
  const int64_t input_width = value_inputs.size[2], width = grad_hidden.size[1];
  if (row_count == 0) return;
  const OperandFormat format = choose_operand_format(gate_weight.dtype);
  const PackedMatrix packed_gate_weight(gate_weight, format), packed_query_weight(query_weight, format);
  const AdditiveScorer scorer(score_weight, coverage_weight, false);
  const ScanGradients scan_grads{grad_contexts, grad_scores, grad_final_coverage, grad_coverage_loss};
  const int64_t gemm_cost = 4 * width * (input_width + width) + query_width * 2 * width;
  const auto groups = partition_rows(row_count, step_count, target_lengths, keys, source_mask, gemm_cost);

  run_partitions(groups.size(), [&](int64_t index) {
    const RowGroup& group = groups[index];
    const int64_t size = group.size();
    std::deque<RowSource> sources;  // a deque keeps the references in `scans` valid
    std::vector<ReverseScan> scans;
    for (const RowSpec& spec : group) {
      ValidPositions& positions = sources.emplace_back(spec, keys, value_inputs, source_mask).positions;
      scans.emplace_back(positions, values[spec.source], saved_activations, scan_grads, spec.row, spec.step_count);
    }
    // These three carry the gradients of the LSTM's input, hidden state and cell state from step t + 1 to step t.
    const Scratch grad_x(size, input_width), grad_h(size, width), grad_c(size, width);
    const Scratch grad_query(size, query_width), grad_state(size, 2 * width), grad_logits(size, 4 * width);
    const Scratch grad_concat(size, input_width + width), query(1, query_width);
    for (const Scratch* scratch : {&grad_x, &grad_h, &grad_c}) scratch->fill_zero();

    for (int64_t t = group.front().step_count - 1; t >= 0; --t) {
      const int64_t active_count = count_active_rows(group, t);
      for (int64_t i = 0; i < active_count; ++i) {
        const int64_t row = group[i].row;
        const auto& [positions, valid_keys, valid_value_inputs] = sources[i];
        ReverseScan& scan = scans[i];
        std::fill_n(scan.get_attention_grad(), pad_to_lanes(positions.size()), 0.f);
        if (t + 1 < group[i].step_count) {
          run_gemm_nt({grad_x[i], 0}, valid_value_inputs, {scan.get_attention_grad(), 0}, 1, positions.size(),
                      pad_to_lanes(input_width));
        }
        scan.run_step(t, total_grad_scores[row][t]);
        queries[row][t].copy_to(query[0]);
        scorer.compute_query_grad(valid_keys, positions.size(), query[0], scan.get_coverage(), scan.get_score_grad(),
                                  grad_query[i]);
        grad_queries[row][t].copy_from(grad_query[i]);
      }

      packed_query_weight.multiply(grad_query.as_view(active_count, query_width), grad_state, format);
      for (int64_t i = 0; i < active_count; ++i) {
        const int64_t row = group[i].row;
        const View grad_state_row = grad_state.as_view(size, 2 * width)[i];
        grad_states[row][t].add_to(grad_state[i]);
        grad_state_row.narrow(0, 0, width).add_to(grad_c[i]);
        grad_state_row.narrow(0, width, width).add_to(grad_h[i]);
        compute_lstm_backward(gates[row][t].data_as<float>(), grad_h[i], grad_c[i], grad_logits[i], width);
        grad_gates[row][t].copy_from(grad_logits[i]);
      }

      packed_gate_weight.multiply(grad_logits.as_view(active_count, 4 * width), grad_concat, format);
      for (int64_t i = 0; i < active_count; ++i) {
        std::copy_n(grad_concat[i], input_width, grad_x[i]);
        std::copy_n(grad_concat[i] + input_width, width, grad_h[i]);
        grad_inputs[group[i].row][t].add_to(grad_x[i]);
        total_grad_inputs[group[i].row][t].copy_from(grad_x[i]);
      }
    }

    for (int64_t i = 0; i < size; ++i) {
      grad_hidden[group[i].row].copy_from(grad_h[i]);
      grad_cell[group[i].row].copy_from(grad_c[i]);
      scans[i].write_coverage_grad(grad_coverage[group[i].row]);
      for (const View& output : {total_grad_inputs, grad_gates, grad_queries, total_grad_scores})
        fill_masked_steps(output, group[i]);
    }
  });
}

}  // namespace summ
