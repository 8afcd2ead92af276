// The reverse scan of pointer attention. It reads the saved slopes instead of the keys, and keeps the coverage gradient
// in registers. A step is too short to hide a load, so it prefetches the next step's inputs before its reduction.
#include "cuda/pointer/scoring.cuh"
#include "cuda/view.cuh"

namespace summ {
namespace {

constexpr int kPositionsPerThread = 4;

struct StepsBackwardArguments {
  TensorView context_term;  // grad_context @ values^T
  TensorView grad_attention, grad_scores, grad_final_coverage, grad_coverage_loss, source_mask;
  TensorView attention, coverage, slope;
  TensorView total_grad_scores, grad_coverage;  // `total_grad_scores` may alias `context_term`
};

// All fields stay 0 at a masked position.
template <typename T>
struct StepInputs {
  float attention = 0, coverage = 0, slope = 0, context_term = 0, grad_loss = 0;
  T grad_attention = T(0.f), grad_scores = T(0.f);

  __device__ void load_step(const StepsBackwardArguments& args, int64_t row, int64_t step, int position) {
    attention = args.attention.at<float>(row, step, position);
    coverage = args.coverage.at<float>(row, step, position);
    slope = args.slope.at<float>(row, step, position);
    context_term = args.context_term.load_or_zero<float>(row, step, position);
    grad_loss = args.grad_coverage_loss.load_or_zero<float>(row, step);
    grad_attention = args.grad_attention.load_or_zero<T>(row, step, position);
    grad_scores = args.grad_scores.load_or_zero<T>(row, step, position);
  }
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    run_pointer_steps_backward(const __grid_constant__ StepsBackwardArguments args) {
  const int64_t row = cluster_id(), step_count = args.attention.size[1];
  const int64_t source = args.source_mask ? row / (args.attention.size[0] / args.source_mask.size[0]) : 0;
  const int length = args.attention.size[2];
  const auto get_position = [](int i) {
    return (i * cluster::num_blocks() + cluster::block_rank()) * kBlockThreads + int(threadIdx.x);
  };
  auto& reducer = *reinterpret_cast<ClusterReducer<float>*>(get_shared_memory());

  bool is_valid[kPositionsPerThread];
  float grad_coverage[kPositionsPerThread];
  StepInputs<T> next[kPositionsPerThread];
#pragma unroll
  for (int i = 0; i < kPositionsPerThread; ++i) {
    is_valid[i] = get_position(i) < length && args.source_mask.is_valid(source, get_position(i));
    grad_coverage[i] = is_valid[i] ? args.grad_final_coverage.load_or_zero<float>(row, get_position(i)) : 0;
    if (is_valid[i]) next[i].load_step(args, row, step_count - 1, get_position(i));
  }
  cluster::sync();  // barrier: started

  for (int64_t step = step_count - 1; step >= 0; --step) {
    StepInputs<T> current[kPositionsPerThread];
    float grad_attention[kPositionsPerThread], weighted_sum = 0;
#pragma unroll
    for (int i = 0; i < kPositionsPerThread; ++i) {
      const StepInputs<T>& inputs = current[i] = next[i];
      if (is_valid[i] && step) next[i].load_step(args, row, step - 1, get_position(i));
      const float fraction = get_attention_fraction(inputs.attention, inputs.coverage);
      grad_attention[i] =
          grad_coverage[i] + inputs.context_term + float(inputs.grad_attention) + inputs.grad_loss * fraction;
      grad_coverage[i] += inputs.grad_loss * (1 - fraction);
      weighted_sum += inputs.attention * grad_attention[i];
    }
    const float mean = reducer.reduce_sum(weighted_sum, step);
#pragma unroll
    for (int i = 0; i < kPositionsPerThread; ++i) {
      const float grad =
          is_valid[i] ? current[i].attention * (grad_attention[i] - mean) + float(current[i].grad_scores) : 0;
      grad_coverage[i] += grad * current[i].slope;
      if (get_position(i) < length) args.total_grad_scores.at<float>(row, step, get_position(i)) = grad;
    }
  }
#pragma unroll
  for (int i = 0; i < kPositionsPerThread; ++i) {
    if (get_position(i) < length) args.grad_coverage.at<float>(row, get_position(i)) = grad_coverage[i];
  }
}

// Requires non-empty tensors. A cluster barrier costs more than a thread's positions, so the cluster size is minimal.
bool launch_pointer_steps_backward(const StepsBackwardArguments& args, const LaunchContext& context) {
  const auto get_bytes = [](int64_t) -> int64_t { return sizeof(ClusterReducer<float>); };
  const auto grid = plan_grid(context.device, args.attention.size[0], args.attention.size[2],
                              {INT64_MAX, kPositionsPerThread * kBlockThreads}, get_bytes);
  return grid && dispatch_dtype((args.grad_scores ? args.grad_scores : args.grad_attention).dtype, [&](auto type) {
           return launch_kernel(run_pointer_steps_backward<decltype(type)>, context, *grid, args);
         });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(pointer_steps_backward, summ::launch_pointer_steps_backward)
