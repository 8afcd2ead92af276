// The persistent forward kernel of an LSTM or a GRU. Each step is one recurrent GEMM and one cluster barrier.
#include "cuda/lstm/problem.cuh"

namespace summ {
namespace {

struct LstmForwardArguments {
  TensorView input_logits;  // [B,T,D*4H]: the input projection of all steps
  TensorView weights[2];    // [4H,H] for each direction
  TensorView bias, hidden, cell, mask;
  int64_t is_gru;
  TensorView scratch, outputs, final_hidden, final_cell;
  TensorView saved_activations;  // [D*B,T,6H], or None
};

// Prefetched one step ahead. The conversion to float is deferred to the use, so that the load does not stall.
template <typename T>
struct StepInputs {
  T logits[kGateCount];
  bool is_valid;
};

template <typename T>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    run_lstm_forward(const __grid_constant__ LstmForwardArguments args, const __grid_constant__ LstmProblem problem,
                     const __grid_constant__ LstmStorage<T> storage) {
  const LstmThread thread(problem, storage.block_units);
  const int unit_count = problem.unit_count, direction = thread.direction, unit = thread.unit;
  const int64_t row = thread.row;

  StepInputs<T> next{};
  const auto prefetch_step = [&](int64_t step) {
    const int64_t position = thread.get_position(problem, step);
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) {
      next.logits[i] = args.input_logits.at<T>(row, position, (direction * kGateCount + i) * unit_count + unit);
    }
    next.is_valid = args.mask.is_valid(row, position);
  };

  zero_shared_memory(storage.bytes);
  storage.recurrent.load_weight(problem.weights[direction]);
  for (int i = thread.index; thread.has_row && i < unit_count; i += thread.count) {
    storage.even_input[thread.slot][i] = T(args.hidden.load_as_float(direction, row, i));
  }
  UnitState state;
  GateVector bias{};
  if (thread.has_unit) {
    state = {args.hidden.load_as_float(direction, row, unit), args.cell.load_as_float(direction, row, unit)};
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) bias.data[i] = args.bias.load_as_float(direction, i * unit_count + unit, 0);
    prefetch_step(0);
  }
  cluster::sync();  // barrier: loaded

  for (int64_t step = 0; step < problem.step_count; ++step) {
    storage.recurrent.run_gemm(problem.weights[direction], storage.get_input(step));
    __syncthreads();  // barrier: gemm

    const bool is_valid = next.is_valid;
    const float previous_hidden = state.hidden;
    SavedStep saved;
    if (is_valid) {
      GateVector logits = storage.recurrent.template get_output<kGateCount>(thread.slot, thread.index);
#pragma unroll
      for (int i = 0; i < kGateCount; ++i) logits.data[i] += float(next.logits[i]) + bias.data[i];
      saved = args.is_gru ? compute_gru_forward<T>(logits, state) : compute_lstm_forward<T>(logits, state);
    }
    if (thread.has_unit) broadcast_value(storage.get_input(step + 1)[thread.slot] + unit, T(state.hidden));

    cluster::sync_with_overlap([&] {  // barrier: hidden
      if (!thread.has_unit) return;
      if (step + 1 < problem.step_count) prefetch_step(step + 1);
      const int64_t position = thread.get_position(problem, step), saved_row = direction * problem.row_count + row;
      args.outputs.at<T>(row, position, direction * unit_count + unit) = T(is_valid ? state.hidden : 0.f);
      if (!args.saved_activations) return;
      saved.store_fields(args.saved_activations, saved_row, position, unit, unit_count);
      args.saved_activations.at<float>(saved_row, position, (kGateCount + 1) * unit_count + unit) =
          is_valid ? previous_hidden : 0.f;
    });
  }

  if (!thread.has_unit) return;
  args.final_hidden.at<T>(direction, row, unit) = T(state.hidden);
  args.final_cell.at<T>(direction, row, unit) = T(state.cell);
}

bool launch_lstm_forward(const LstmForwardArguments& args, const LaunchContext& context) {
  return dispatch_dtype(args.outputs.dtype, [&](auto type) {
    using T = decltype(type);
    return launch_lstm<T>(run_lstm_forward<T>, args, args.outputs, args.final_hidden, kGateCount, context);
  });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(lstm_forward, summ::launch_lstm_forward)
