// Shared by the decoder's forward and backward kernels. A cluster runs every step of a few rows.
#pragma once

#include "cuda/pointer/scoring.cuh"
#include "cuda/recurrent/gates.cuh"
#include "cuda/recurrent/gemm.cuh"

namespace summ {

struct DecoderProblem {
  int64_t row_count, beam_count;
  int step_count, position_count, input_size, unit_count, attention_size;  // T, S, E, H and A
  PackedWeight input_weight, hidden_weight, query_weight;                  // transposed in backward
  ClusterLayout layout{1, 1, 0};
};

// The row that the calling thread works on.
struct DecoderThread : RowThread {
  int64_t row, source;
  int length = 0;          // the row's target length
  int cluster_length = 0;  // the maximum target length in the cluster
  bool has_row;

  __device__ DecoderThread(const DecoderProblem& problem, const TensorView& target_lengths)
      : RowThread(problem.layout) {
    const int64_t first_row = cluster_id() * problem.layout.row_count;
    row = first_row + slot, source = row / problem.beam_count, has_row = row < problem.row_count;
    for (int i = 0; i < problem.layout.row_count && first_row + i < problem.row_count; ++i) {
      const int64_t target_length = target_lengths ? target_lengths.at<int64_t>(first_row + i) : problem.step_count;
      const int clamped = target_length < 0                    ? 0
                          : target_length < problem.step_count ? target_length
                                                               : problem.step_count;
      cluster_length = max(cluster_length, clamped);
      if (i == slot) length = clamped;
    }
  }

  // Called at every step. If the compiler hoisted the addresses of all the step's tensors, registers would spill.
  __device__ void begin_step() {
    prevent_hoisting(index), prevent_hoisting(slot), prevent_hoisting(row), prevent_hoisting(source);
  }

  // Fills the row's steps from `length` onward in `tensor` [R,T,width], if not None. The blocks partition the steps.
  template <typename T>
  __device__ void fill_padding(const TensorView& tensor, float value = 0) const {
    for (int step = length + cluster::block_rank(); has_row && step < tensor.size[1]; step += cluster::num_blocks()) {
      for (int i = index; i < tensor.size[2]; i += count) tensor.at<T>(row, step, i) = T(value);
    }
  }
};

// Chooses a layout for `Storage`, packs the weights and launches `kernel`. Requires non-empty tensors, and that the
// weights of `problem` are reserved in `scratch`.
template <typename T, typename Storage, typename Arguments>
bool launch_decoder(void (*kernel)(Arguments, DecoderProblem, Storage), const Arguments& arguments,
                    DecoderProblem problem, const Arena& scratch, int barrier_count, const LaunchContext& context) {
  constexpr int kTanhPerCycle = 12;
  if (context.device.max_cluster_size == 1) return false;  // without clusters, a row could use only one SM
  if (scratch.bytes > arguments.scratch.size[0] * int64_t{sizeof(T)})
    throw "scratch is too small for the packed weights";
  const StepCost cost{barrier_count, scratch.bytes,
                      int64_t{problem.position_count} * problem.attention_size / kTanhPerCycle};
  const auto plan = choose_plan(kernel, context, 1, problem.row_count, problem.unit_count, cost,
                                [&](const ClusterLayout& layout) { return Storage(problem, layout).bytes; });
  if (!plan) return false;
  problem.layout = plan->layout;
  for (const auto& weight : {problem.input_weight, problem.hidden_weight, problem.query_weight}) {
    pack_weight<T>(weight, context);
  }
  return launch_kernel(kernel, context, plan->grid, arguments, problem, Storage(problem, plan->layout));
}

// Reads the sizes from `keys` [B,S,·], `inputs` [R,T,E], `state` [R,H] and `weight` [A].
inline DecoderProblem make_decoder_problem(const TensorView& keys, const TensorView& inputs, const TensorView& state,
                                           const TensorView& weight) {
  return {inputs.size[0],     inputs.size[0] / keys.size[0], int(inputs.size[1]),
          int(keys.size[1]),  int(inputs.size[2]),           int(state.size[1]),
          int(weight.size[0])};
}

}  // namespace summ
