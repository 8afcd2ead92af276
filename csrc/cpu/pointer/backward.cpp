// Pointer attention, backward: a cheap reverse scan over the steps, then a compute-bound pass with independent steps.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/pointer/gradient_tile.h"
#include "cpu/pointer/scan.h"

namespace summ {
namespace {

// The steps of all beams of one source, flattened into one index.
struct SourceSteps {
  int64_t first_row, beam_count, step_count;

  int64_t size() const { return beam_count * step_count; }
  View slice_step(const View& tensor, int64_t i) const { return tensor[first_row + i / step_count][i % step_count]; }
  Scratch copy_rows(const View& tensor) const {
    Scratch rows(size(), tensor.size[2]);
    for (int64_t i = 0; i < size(); ++i) slice_step(tensor, i).copy_to(rows[i]);
    return rows;
  }
  Scratch gather_positions(const View& tensor, ValidPositions& positions) const {
    Scratch rows(size(), positions.size());
    for (int64_t i = 0; i < size(); ++i) positions.gather(slice_step(tensor, i), rows[i]);
    return rows;
  }
};

void store_scaled(float* row, const float* scale, const View& out) {
  for (int64_t a = 0; a < out.size[0]; a += kLanes) (load(row + a) * load(scale + a)).store(row + a);
  out.copy_from(row);
}

// The backward pass through tanh for one source, with every view narrowed to one range of columns. It adds the score
// weight's gradient to weight_grads[0], and the coverage weight's to weight_grads[1].
void compute_tanh_grads(const SourceSteps& steps, ValidPositions& positions, const View& grad_scores,
                        const View& coverage, const View& query, const View& keys, const View& score_weight,
                        const View& coverage_weight, const View& grad_query, const View& grad_keys,
                        OutputMatrix weight_grads) {
  const int64_t width = pad_to_lanes(keys.size[1]);
  const Scratch queries = steps.copy_rows(query), score_grads = steps.gather_positions(grad_scores, positions);
  const Scratch coverages = steps.gather_positions(coverage, positions);
  const Scratch weights(2, width), query_grads(steps.size(), width), sums(kTilePositions + 2, width);
  score_weight.copy_to(weights[0]);
  coverage_weight.copy_to(weights[1]);
  query_grads.fill_zero();
  const bool is_blocked = positions.size() > kSumBlockSize * kTilePositions;
  const Scratch outer_query_grads(is_blocked ? steps.size() : 0, width);
  outer_query_grads.fill_zero();
  // A padding step has zero gradients, so it contributes to no sum.
  std::vector<int64_t> active_steps;
  for (int64_t step = 0; step < steps.size(); ++step) {
    if (std::any_of(score_grads[step], score_grads[step] + positions.size(), [](float grad) { return grad != 0; }))
      active_steps.push_back(step);
  }

  GradientTile tile;
  for (int i = 0; i < kTilePositions; ++i) tile.grad_key[i] = sums[i];
  tile.grad_score_weight = sums[kTilePositions];
  tile.grad_coverage_weight = sums[kTilePositions + 1];
  const bool has_coverage(coverage_weight);
  const auto kernel = grad_keys ? tile.select_kernel<true>(has_coverage) : tile.select_kernel<false>(has_coverage);

  for (int64_t start = 0; start < positions.size(); start += kTilePositions) {
    const int64_t count = std::min<int64_t>(kTilePositions, positions.size() - start);
    const FloatRows tile_keys = positions.gather_rows(keys, start, count);
    tile.set_keys(tile_keys, count);
    if (grad_keys) sums.fill_zero();
    for (size_t index = 0; index < active_steps.size(); ++index) {
      const int64_t step = active_steps[index];
      tile.set_step(score_grads[step] + start, coverages[step] + start, count);
      (tile.*kernel)(queries[step], weights[1], query_grads[step], width);
      if (!grad_keys || ((index + 1) % kSumBlockSize != 0 && index + 1 < active_steps.size())) continue;
      for (int64_t a = 0; a < width; a += kLanes) {
        (load(weight_grads[0] + a) + load(tile.grad_score_weight + a)).store(weight_grads[0] + a);
        fmadd(load(tile.grad_coverage_weight + a), load(weights[0] + a), load(weight_grads[1] + a))
            .store(weight_grads[1] + a);
        Vec(0.f).store(tile.grad_score_weight + a);
        Vec(0.f).store(tile.grad_coverage_weight + a);
      }
    }
    if (is_blocked && (start / kTilePositions + 1) % kSumBlockSize == 0) {
      add_row(outer_query_grads[0], query_grads[0], steps.size() * query_grads.stride());
      query_grads.fill_zero();
    }
    for (int i = 0; grad_keys && i < count; ++i) store_scaled(sums[i], weights[0], grad_keys[positions[start + i]]);
  }
  positions.zero_masked_rows(grad_keys);
  for (int64_t step = 0; step < steps.size(); ++step) {
    if (is_blocked) add_row(query_grads[step], outer_query_grads[step], width);
    store_scaled(query_grads[step], weights[0], steps.slice_step(grad_query, step));
  }
}

// grad_values = attention^T grad_context, for one source.
void compute_value_grads(const SourceSteps& steps, ValidPositions& positions, const View& attention,
                         const View& grad_context, const View& grad_values) {
  constexpr int64_t kBlockPositions = 48;  // these share one pass over grad_context
  const int64_t width = pad_to_lanes(grad_context.size[2]);
  const Scratch weights = steps.gather_positions(attention, positions), grads = steps.copy_rows(grad_context);
  parallel_for_dynamic(ceil_div(positions.size(), kBlockPositions), kBlockPositions * width * steps.size(), [&] {
    return [&, sums = Scratch(kBlockPositions, width)](int64_t block) {
      const int64_t start = block * kBlockPositions, count = std::min(kBlockPositions, positions.size() - start);
      run_gemm_tn({weights[0] + start, weights.stride()}, grads, sums, count, width, steps.size());
      for (int64_t i = 0; i < count; ++i) grad_values[positions[start + i]].copy_from(sums[i]);
    };
  });
  positions.zero_masked_rows(grad_values);
}

}  // namespace

void pointer_steps_backward(View grad_context, View grad_attention, View grad_scores, View grad_final_coverage,
                            View grad_coverage_loss, View values, View source_mask, View saved_activations,
                            View total_grad_scores, View grad_coverage) {
  const int64_t row_count = saved_activations.size[1], step_count = saved_activations.size[2];
  const int64_t length = saved_activations.size[3];
  const int64_t source_count = values ? values.size[0] : source_mask ? source_mask.size[0] : row_count;
  const ScanGradients grads{grad_context, grad_scores, grad_final_coverage, grad_coverage_loss};

  parallel_for(row_count, step_count * length * (grad_context.size[2] + 32), [&](int64_t row) {
    const int64_t source = row / (row_count / source_count);
    ValidPositions positions(source_mask[source], length);
    ReverseScan scan(positions, values[source], saved_activations, grads, row, step_count);
    for (int64_t t = step_count - 1; t >= 0; --t) {
      positions.gather(grad_attention[row][t], scan.get_attention_grad());
      scan.run_step(t, total_grad_scores[row][t]);
    }
    scan.write_coverage_grad(grad_coverage[row]);
  });
}

void pointer_scores_backward(View total_grad_scores, View grad_context, View query, View keys, View score_weight,
                             View coverage_weight, View source_mask, View saved_activations, View grad_query,
                             View grad_keys, View grad_weights, View grad_values) {
  const int64_t source_count = keys.size[0], length = keys.size[1], width = keys.size[2], step_count = query.size[1];
  const int64_t beam_count = source_count ? query.size[0] / source_count : 0;
  const int64_t scores_per_source = beam_count * step_count * length;

  // Columns are independent, so with few sources the threads also split each source's columns. Each source has its own
  // partial sums of the weight gradients, so the result does not depend on the thread count.
  if (grad_query || grad_keys) {
    constexpr int64_t kMinTaskWidth = 4 * kLanes;
    const int64_t max_splits = ceil_div(2 * at::get_num_threads(), std::max<int64_t>(source_count, 1));
    const int64_t task_width = std::max(kMinTaskWidth, pad_to_lanes(ceil_div(width, max_splits)));
    const int64_t split_count = ceil_div(width, task_width);
    const Scratch partial_sums(grad_keys ? 2 * source_count : 0, width);
    partial_sums.fill_zero();
    parallel_for(source_count * split_count, scores_per_source * task_width * kTanhCost, [&](int64_t task) {
      const int64_t source = task / split_count, start = task % split_count * task_width;
      const int64_t count = std::min(task_width, width - start);
      const auto narrow = [&](const View& view, int dim) { return view ? view.narrow(dim, start, count) : view; };
      ValidPositions positions(source_mask[source], length);
      compute_tanh_grads({source * beam_count, beam_count, step_count}, positions, total_grad_scores,
                         saved_activations[kSavedCoverage], narrow(query, 2), narrow(keys[source], 1),
                         narrow(score_weight, 0), narrow(coverage_weight, 0), narrow(grad_query, 2),
                         narrow(grad_keys[source], 1),
                         {grad_keys ? partial_sums[2 * source] + start : nullptr, partial_sums.stride()});
    });
    for (int i = 0; grad_weights && i < 2; ++i) {
      std::vector<double> total(width);
      for (int64_t source = 0; source < source_count; ++source) {
        for (int64_t a = 0; a < width; ++a) total[a] += partial_sums[2 * source + i][a];
      }
      std::ranges::copy(total, grad_weights[i].data_as<float>());
    }
  }

  if (!grad_values) return;
  parallel_for(source_count, scores_per_source * grad_values.size[2], [&](int64_t source) {
    ValidPositions positions(source_mask[source], length);
    compute_value_grads({source * beam_count, beam_count, step_count}, positions, saved_activations[kSavedAttention],
                        grad_context, grad_values[source]);
  });
}

}  // namespace summ
