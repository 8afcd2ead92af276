// The persistent backward kernel of an LSTM or a GRU. The caller computes the other gradients from `grad_gates`.
#include "cuda/lstm/problem.cuh"

namespace summ {
namespace {

struct LstmBackwardArguments {
  TensorView grad_outputs, grad_final_hidden, grad_final_cell;
  TensorView weights[2];  // [H,4H] for each direction: the transposed recurrent weight
  TensorView mask, saved_activations;
  int64_t is_gru;
  TensorView scratch;
  TensorView grad_gates;  // [B,T,D*4H]
  TensorView grad_hidden, grad_cell;
};

// Prefetched one step ahead.
template <typename T>
struct StepInputs {
  SavedStep saved;
  T grad_output;
  bool is_valid;
};

template <typename T>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    run_lstm_backward(const __grid_constant__ LstmBackwardArguments args, const __grid_constant__ LstmProblem problem,
                      const __grid_constant__ LstmStorage<T> storage) {
  const LstmThread thread(problem, storage.block_units);
  const int unit_count = problem.unit_count, direction = thread.direction, unit = thread.unit;
  const int64_t row = thread.row;

  StepInputs<T> next{};
  const auto prefetch_step = [&](int64_t step) {
    const int64_t position = thread.get_position(problem, step);
    next.saved.load_fields(args.saved_activations, direction * problem.row_count + row, position, unit, unit_count);
    next.grad_output = args.grad_outputs.at<T>(row, position, direction * unit_count + unit);
    next.is_valid = args.mask.is_valid(row, position);
  };

  zero_shared_memory(storage.bytes);
  storage.recurrent.load_weight(problem.weights[direction]);
  UnitState grad;
  if (thread.has_unit) {
    grad = {args.grad_final_hidden.load_as_float(direction, row, unit),
            args.grad_final_cell.load_as_float(direction, row, unit)};
    prefetch_step(problem.step_count - 1);
  }
  cluster::sync();  // barrier: loaded

  for (int64_t step = problem.step_count - 1; step >= 0; --step) {
    const bool is_valid = next.is_valid;
    GateVector grad_logits{};
    if (is_valid) {
      grad.hidden += float(next.grad_output);
      grad_logits = args.is_gru ? compute_gru_backward(next.saved, grad) : compute_lstm_backward<T>(next.saved, grad);
    }
    const auto grad_gates = convert_vector<T>(grad_logits);
    if (thread.has_unit) broadcast_vector(storage.get_input(step)[thread.slot] + kGateCount * unit, grad_gates);

    cluster::sync_with_overlap([&] {  // barrier: gates
      if (!thread.has_unit) return;
      if (step) prefetch_step(step - 1);
      const int64_t position = thread.get_position(problem, step);
#pragma unroll
      for (int i = 0; i < kGateCount; ++i) {
        args.grad_gates.at<T>(row, position, (direction * kGateCount + i) * unit_count + unit) = grad_gates.data[i];
      }
    });

    storage.recurrent.run_gemm(problem.weights[direction], storage.get_input(step));
    __syncthreads();  // barrier: gemm
    if (is_valid) grad.hidden = storage.recurrent.template get_output<1>(thread.slot, thread.index).data[0];
  }

  if (!thread.has_unit) return;
  args.grad_hidden.at<float>(direction, row, unit) = grad.hidden;
  args.grad_cell.at<float>(direction, row, unit) = grad.cell;
}

bool launch_lstm_backward(const LstmBackwardArguments& args, const LaunchContext& context) {
  return dispatch_dtype(args.grad_gates.dtype, [&](auto type) {
    using T = decltype(type);
    return launch_lstm<T>(run_lstm_backward<T>, args, args.grad_gates, args.grad_hidden, 1, context);
  });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(lstm_backward, summ::launch_lstm_backward)
