// Pointer attention, forward. One task runs all steps of a row, so the keys of its source stay in cache.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/pointer/scan.h"

namespace summ {

void pointer_forward(View query, View keys, View values, View score_weight, View coverage_weight, View coverage,
                     View source_mask, View context, View attention, View scores, View final_coverage,
                     View coverage_loss, View saved_activations) {
  const int64_t row_count = query.size[0], step_count = query.size[1], length = keys.size[1];
  if (row_count == 0) return;
  const int64_t beam_count = row_count / keys.size[0], cost_per_position = keys.size[2] * kTanhCost + values.size[2];
  const AdditiveScorer scorer(score_weight, coverage_weight, bool(saved_activations));
  const ScanOutputs outputs{attention, scores, coverage_loss, saved_activations};

  // In a decode step, a source's beams share one pass over its values, if there are enough sources for the threads.
  const int64_t rows_per_task = step_count == 1 && keys.size[0] >= 2 * at::get_num_threads() ? beam_count : 1;
  parallel_for(row_count / rows_per_task, rows_per_task * step_count * length * cost_per_position, [&](int64_t task) {
    const int64_t first = task * rows_per_task, source = first / beam_count;
    ValidPositions positions(source_mask[source], length);
    const FloatRows valid_keys = positions.gather_rows(keys[source]);
    ContextBatch contexts(positions, values[source], rows_per_task * step_count);
    for (int64_t row = first; row < first + rows_per_task; ++row) {
      const FloatRows queries(query[row]);
      ForwardScan scan(positions, coverage[row], outputs, row);
      for (int64_t t = 0; t < step_count; ++t)
        scan.run_step(t, scorer, valid_keys, queries[t], contexts.append_context(context[row][t]));
      scan.write_coverage(final_coverage[row]);
    }
    contexts.flush_contexts();
  });
}

}  // namespace summ
