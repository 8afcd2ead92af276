// Shared by the LSTM's forward and backward kernels. A cluster runs every step of a few rows in one direction.
#pragma once

#include "cuda/recurrent/gates.cuh"
#include "cuda/recurrent/gemm.cuh"

namespace summ {

struct LstmProblem {
  int64_t row_count, step_count;
  int direction_count, unit_count;
  int outputs_per_unit;  // of the recurrent GEMM: kGateCount in forward, and 1 in backward
  PackedWeight weights[2];
  ClusterLayout layout{1, 1, 0};
};

template <typename T>
struct LstmStorage : SharedAllocator {
  int block_units;
  Activations<T> even_input, odd_input;  // double-buffered, because a block may run one step ahead of another
  LinearSlice<T> recurrent;

  LstmStorage(const LstmProblem& problem, const ClusterLayout& layout)
      : block_units(layout.get_slice_size(problem.unit_count, kTileRows / problem.outputs_per_unit)),
        even_input(*this, problem.weights[0], layout),
        odd_input(*this, problem.weights[0], layout),
        recurrent(*this, problem.weights[0], layout, block_units * problem.outputs_per_unit) {
    recurrent.try_reserve_cache(*this, layout);
  }

  __device__ Activations<T> get_input(int64_t step) const { return step & 1 ? odd_input : even_input; }
};

// The row and the hidden unit whose state the calling thread keeps in registers.
struct LstmThread : RowThread {
  int direction, unit;
  int64_t row;
  bool has_row, has_unit;

  __device__ LstmThread(const LstmProblem& problem, int block_units) : RowThread(problem.layout) {
    const BlockSlice units(problem.unit_count, block_units);
    direction = cluster_id() % problem.direction_count, unit = units.first + index;
    row = cluster_id() / problem.direction_count * problem.layout.row_count + slot;
    has_row = row < problem.row_count, has_unit = has_row && index < units.count;
  }

  // The second direction runs right to left.
  __device__ int64_t get_position(const LstmProblem& problem, int64_t step) const {
    return direction ? problem.step_count - 1 - step : step;
  }
};

// Packs each direction's weight, and launches `kernel`. Requires non-empty tensors.
template <typename T, typename Arguments>
bool launch_lstm(void (*kernel)(Arguments, LstmProblem, LstmStorage<T>), const Arguments& arguments,
                 const TensorView& sequence, const TensorView& state, int outputs_per_unit,
                 const LaunchContext& context) {
  LstmProblem problem{sequence.size[0], sequence.size[1], int(state.size[0]), int(state.size[2]), outputs_per_unit};
  Arena scratch{arguments.scratch.data};
  for (int direction = 0; direction < problem.direction_count; ++direction) {
    problem.weights[direction] =
        reserve_weight<T>(scratch, arguments.weights[direction], outputs_per_unit, kGateCount / outputs_per_unit);
  }
  if (scratch.bytes > arguments.scratch.size[0] * int64_t{sizeof(T)})
    throw "scratch is too small for the packed weights";
  const auto plan = choose_plan(kernel, context, problem.direction_count, problem.row_count, problem.unit_count,
                                {1, problem.weights[0].count_bytes(), 0},
                                [&](const ClusterLayout& layout) { return LstmStorage<T>(problem, layout).bytes; });
  if (!plan) return false;
  problem.layout = plan->layout;
  for (int direction = 0; direction < problem.direction_count; ++direction) {
    pack_weight<T>(problem.weights[direction], context);
  }
  return launch_kernel(kernel, context, plan->grid, arguments, problem, LstmStorage<T>(problem, plan->layout));
}

}  // namespace summ
