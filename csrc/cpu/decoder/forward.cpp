// The attention decoder, forward. A step is a GEMM for the gates, the LSTM cell, a GEMM for the query, and attention.
#include <deque>
#include <optional>

#include "cpu/decoder/row_group.h"
#include "cpu/kernels.h"
#include "cpu/lstm/gates.h"
#include "cpu/pointer/scan.h"

namespace summ {
namespace {

// Packing a weight costs about as much as it saves in this many steps.
constexpr int64_t kMinStepsToPack = 4;

// A linear layer that every step applies.
class LinearLayer {
 public:
  LinearLayer(const View& weight, const View& bias, int64_t step_count)
      : weight_(weight), format_(choose_operand_format(weight.dtype)), bias_(1, bias.size[0]) {
    bias.copy_to(bias_[0]);
    if (step_count >= kMinStepsToPack) packed_ = PackedMatrix::from_transposed(weight, format_);
  }

  // output = input weight^T, for the first `row_count` rows. The caller adds the bias.
  void apply_weight(const Scratch& input, const Scratch& output, int64_t row_count) const {
    const View rows = input.as_view(row_count, weight_.size[1]);
    if (packed_) return packed_->multiply(rows, output, format_);
    linear(rows, weight_, {}, output.as_view(row_count, get_width()));
  }
  int64_t get_width() const { return weight_.size[0]; }
  const float* get_bias() const { return bias_[0]; }

 private:
  View weight_;
  OperandFormat format_;
  Scratch bias_;
  std::optional<PackedMatrix> packed_;
};

// The arguments that all groups share. Shapes are those of `decoder_forward`.
struct CellArguments {
  View token_inputs, hidden, cell, inputs, states, queries, gates;
  const LinearLayer &gate_layer, &query_layer;
};

// The part of a step that precedes attention, for one group. An argument i is an index into the group.
class DecoderCell {
 public:
  DecoderCell(const CellArguments& arguments, const RowGroup& group)
      : arguments_(arguments),
        group_(group),
        input_width_(arguments.token_inputs.size[2]),
        width_(arguments.hidden.size[1]),
        inputs_(group.size(), input_width_),
        concat_(group.size(), input_width_ + width_ + kLanes),  // copy_to pads the hidden state, at any offset
        logits_(group.size(), 4 * width_),
        cells_(group.size(), width_),
        states_(group.size(), 2 * width_),
        queries_(group.size(), arguments.query_layer.get_width()) {
    inputs_.fill_zero();
    queries_.fill_zero();
    for (size_t i = 0; i < group.size(); ++i) {
      arguments.hidden[group[i].row].copy_to(concat_[i] + input_width_);
      arguments.cell[group[i].row].copy_to(cells_[i]);
    }
  }

  // The caller stores attention @ value_inputs here, which is the input-feeding term of the next step.
  float* get_next_input(int64_t i) const { return inputs_[i]; }
  const Scratch& get_queries() const { return queries_; }

  // Computes the states and queries of step t for the first `active_count` rows.
  void run_step(int64_t t, int64_t active_count) const {
    for (int64_t i = 0; i < active_count; ++i) {
      arguments_.token_inputs[group_[i].row][t].add_to(inputs_[i]);
      arguments_.inputs[group_[i].row][t].copy_from(inputs_[i]);
      std::copy_n(inputs_[i], input_width_, concat_[i]);
    }
    arguments_.gate_layer.apply_weight(concat_, logits_, active_count);
    parallel_for(active_count, kCellCost * width_, [&](int64_t i) { update_state(t, i); });
    arguments_.query_layer.apply_weight(states_, queries_, active_count);
    for (int64_t i = 0; i < active_count; ++i) {
      add_row(queries_[i], arguments_.query_layer.get_bias(), arguments_.query_layer.get_width());
      arguments_.queries[group_[i].row][t].copy_from(queries_[i]);
    }
  }

 private:
  void update_state(int64_t t, int64_t i) const {
    float *saved = arguments_.gates[group_[i].row][t].data_as<float>(), *hidden = concat_[i] + input_width_;
    if (saved) std::copy_n(cells_[i], width_, saved + kPreviousCell * width_);
    compute_lstm_forward(logits_[i], arguments_.gate_layer.get_bias(), hidden, cells_[i], width_);
    if (saved) std::copy_n(logits_[i], 4 * width_, saved);
    std::copy_n(cells_[i], width_, states_[i]);
    std::copy_n(hidden, width_, states_[i] + width_);
    arguments_.states[group_[i].row][t].copy_from(states_[i]);
  }

  const CellArguments& arguments_;
  const RowGroup& group_;
  int64_t input_width_, width_;
  Scratch inputs_, concat_, logits_, cells_, states_, queries_;  // concat_ is [input; hidden], states_ [cell; hidden]
};

}  // namespace

void decoder_forward(View token_inputs, View hidden, View cell, View coverage, View target_lengths, View keys,
                     View values, View value_inputs, View source_mask, View gate_weight, View gate_bias,
                     View query_weight, View query_bias, View score_weight, View coverage_weight, View inputs,
                     View states, View contexts, View scores, View coverage_loss, View final_coverage, View queries,
                     View gates, View saved_activations) {
  const int64_t row_count = token_inputs.size[0], step_count = token_inputs.size[1], query_width = keys.size[2];
  if (row_count == 0) return;
  const LinearLayer gate_layer(gate_weight, gate_bias, step_count), query_layer(query_weight, query_bias, step_count);
  const CellArguments arguments{token_inputs, hidden, cell, inputs, states, queries, gates, gate_layer, query_layer};

  // A single step has no recurrence, so the threads split each weight, and a source's beams share its keys and values.
  if (step_count == 1 && !target_lengths) {
    RowGroup group(row_count);
    for (int64_t row = 0; row < row_count; ++row) group[row].row = row;
    const DecoderCell lstm(arguments, group);
    lstm.run_step(0, row_count);
    const View query = lstm.get_queries().as_view(row_count, query_width).unsqueeze(1);
    return pointer_forward(query, keys, values, score_weight, coverage_weight, coverage, source_mask, contexts, {},
                           scores, final_coverage, coverage_loss, saved_activations);
  }

  const AdditiveScorer scorer(score_weight, coverage_weight, bool(saved_activations));
  const ScanOutputs scan_outputs{{}, scores, coverage_loss, saved_activations};
  const int64_t gemm_cost = gate_weight.size[0] * gate_weight.size[1] + query_width * query_weight.size[1];
  const auto groups = partition_rows(row_count, step_count, target_lengths, keys, source_mask, gemm_cost);
  run_partitions(groups.size(), [&](int64_t index) {
    const RowGroup& group = groups[index];
    const DecoderCell lstm(arguments, group);
    std::deque<RowSource> sources;  // a deque keeps the references in `scans` and `context_batches` valid
    std::vector<ForwardScan> scans;
    std::vector<ContextBatch> context_batches;
    for (const RowSpec& spec : group) {
      ValidPositions& positions = sources.emplace_back(spec, keys, value_inputs, source_mask).positions;
      scans.emplace_back(positions, coverage[spec.row], scan_outputs, spec.row);
      context_batches.emplace_back(positions, values[spec.source], spec.step_count);
    }

    for (int64_t t = 0, active_count; (active_count = count_active_rows(group, t)) > 0; ++t) {
      lstm.run_step(t, active_count);
      for (int64_t i = 0; i < active_count; ++i) {
        const RowSource& source = sources[i];
        float* attention = context_batches[i].append_context(contexts[group[i].row][t]);
        scans[i].run_step(t, scorer, source.keys, lstm.get_queries()[i], attention);
        if (t + 1 == group[i].step_count) continue;
        run_gemm({attention, 0}, source.value_inputs, {lstm.get_next_input(i), 0}, 1, pad_to_lanes(inputs.size[2]),
                 source.positions.size());
      }
    }

    for (size_t i = 0; i < group.size(); ++i) {
      context_batches[i].flush_contexts();
      scans[i].write_coverage(final_coverage[group[i].row]);
      for (const View& output : {inputs, states, contexts, coverage_loss.unsqueeze(2), queries, gates})
        fill_masked_steps(output, group[i]);
      for (int64_t j = 0; j < saved_activations.size[0]; ++j) fill_masked_steps(saved_activations[j], group[i]);
      fill_masked_steps(scores, group[i], -kInfinity);
    }
  });
}

}  // namespace summ
