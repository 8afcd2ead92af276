// The persistent backward kernel of the input-feeding attention decoder, with four cluster barriers per step.
//
// The cluster all-gathers the gradients of the scores, the query, the gates and the inputs, in that order. The query
// gradient is a sum over positions, so a block takes a slice of the key columns and needs no cross-block reduction.
#include "cuda/decoder/problem.cuh"

namespace summ {
namespace {

constexpr int kLanesPerPosition = 4;  // in the dot product with `value_inputs`

struct DecoderBackwardArguments {
  TensorView grad_inputs, grad_states, context_terms, grad_scores, grad_coverage_loss, grad_final_coverage,
      target_lengths;
  TensorView keys, value_inputs;  // rows are aligned and padded to kVectorSize elements
  TensorView source_mask;
  TensorView input_weight, hidden_weight, query_weight;  // transposed
  TensorView score_weight, coverage_weight, queries, gates, attention, coverage, slopes, scratch;
  TensorView total_grad_inputs, grad_gates, grad_queries;
  TensorView total_grad_scores;  // may alias `context_terms`, which is grad_contexts @ values^T
  TensorView grad_hidden, grad_cell, grad_coverage;
};

// One source position in the current step. The gradient of its score is `uncentered_grad - attention * mean`.
struct alignas(16) Position {
  float attention, coverage, uncentered_grad;
};

// The fields that only the block that owns the position reads.
struct alignas(16) LocalPosition {
  float context_term, grad_score, slope, grad_coverage;
};

template <typename T>
struct BackwardStorage : SharedAllocator {
  int rows, units, columns, inputs, positions;  // slice sizes per block
  int input_stride, position_count;
  Activations<T> grad_query, grad_gates;
  LinearSlice<T> state_linear, input_linear, hidden_linear;
  SharedArray<Position> all_positions = allocate<Position>(int64_t{rows} * position_count);
  SharedArray<LocalPosition> local_positions = allocate<LocalPosition>(int64_t{rows} * positions);
  SharedArray<bool> is_valid = allocate<bool>(int64_t{rows} * positions);
  SharedArray<float> means = allocate<float>(kMaxClusterSize * kRecurrentWarps);  // [row][rank][warp of the row]
  SharedArray<float> query = allocate<float>(int64_t{rows} * columns);
  SharedArray<float> score_weight = allocate<float>(columns);
  SharedArray<float> coverage_weight = allocate<float>(columns);
  SharedArray<float> warp_sums = allocate<float>(int64_t{kRecurrentWarps} * columns);
  SharedArray<float> upstream_grad_input = allocate<float>(int64_t{rows} * inputs);
  SharedArray<float> grad_input = allocate<float>(int64_t{rows} * input_stride);

  BackwardStorage(const DecoderProblem& problem, const ClusterLayout& layout)
      : rows(layout.row_count),
        units(layout.get_slice_size(problem.unit_count, kTileRows)),
        columns(layout.get_slice_size(problem.attention_size, kVectorSize)),
        inputs(layout.get_slice_size(problem.input_size, kTileRows)),
        positions(layout.get_slice_size(problem.position_count, 1)),
        input_stride(ceil_div(problem.input_size, kVectorSize) * kVectorSize),
        position_count(problem.position_count),
        grad_query(*this, problem.query_weight, layout),
        grad_gates(*this, problem.input_weight, layout),
        state_linear(*this, problem.query_weight, layout, 2 * units),
        input_linear(*this, problem.input_weight, layout, inputs),
        hidden_linear(*this, problem.hidden_weight, layout, units) {
    state_linear.try_reserve_cache(*this, layout);
    input_linear.try_reserve_cache(*this, layout);
    hidden_linear.try_reserve_cache(*this, layout);
  }
};

// One thread's state in the loop. A method with a `step` parameter requires `step < thread_.length`. Until the loop
// reaches a row's last step, that row's gradients in shared memory are zero.
template <typename T>
class BackwardLoop {
 public:
  __device__ BackwardLoop(const DecoderBackwardArguments& args, const DecoderProblem& problem,
                          const BackwardStorage<T>& storage)
      : args_(args),
        problem_(problem),
        storage_(storage),
        thread_(problem, args.target_lengths),
        units_(problem.unit_count, storage_.units),
        columns_(problem.attention_size, storage_.columns),
        inputs_(problem.input_size, storage_.inputs),
        positions_(problem.position_count, storage_.positions),
        all_positions_(storage_.all_positions + thread_.slot * problem.position_count),
        local_positions_(storage_.local_positions + thread_.slot * storage_.positions),
        is_valid_(storage_.is_valid + thread_.slot * storage_.positions) {}

  __device__ void run_steps() {
    zero_shared_memory(storage_.bytes);
    load_constants();
    if (thread_.has_row) load_row();
    if (thread_.length && thread_.length == thread_.cluster_length) {
      load_attention(thread_.length - 1);
      load_local_inputs(thread_.length - 1);
    }
    cluster::sync();  // barrier: loaded

    for (int step = thread_.cluster_length - 1; step >= 0; --step) {
      thread_.begin_step();
      const bool has_step = step < thread_.length, has_previous = step && step <= thread_.length;
      const bool has_unit = has_step && thread_.index < units_.count;
      if (has_step) broadcast_score_grads();
      UnitInputs unit_inputs;
      cluster::sync_with_overlap([&] {  // barrier: scores
        if (has_unit) unit_inputs = load_unit_inputs(step);
        if (has_step) load_upstream_grad_input(step);
      });

      if (has_step) {
        const float mean = sum_means();
        store_score_grads(step, mean);
        sum_query_grads(mean);
      }
      __syncthreads();  // barrier: summed
      if (has_step) broadcast_query_grad();
      cluster::sync_with_overlap([&] {  // barrier: query
        if (has_previous) load_attention(step - 1);
      });

      storage_.state_linear.run_gemm(problem_.query_weight, storage_.grad_query);
      __syncthreads();  // barrier: state
      Vector<T, kGateCount> grad_gates;
      if (has_unit) grad_gates = broadcast_gate_grads(unit_inputs);
      cluster::sync_with_overlap([&] {  // barrier: gates
        if (has_previous) load_local_inputs(step - 1);
        if (has_unit) store_gate_grads(step, grad_gates);
        if (has_step) store_query_grad(step);
      });

      storage_.input_linear.run_gemm(problem_.input_weight, storage_.grad_gates);
      __syncthreads();  // barrier: input gemm
      if (has_step) broadcast_input_grad(step);
      cluster::sync_with_overlap([&] {  // barrier: inputs
        storage_.hidden_linear.run_gemm(problem_.hidden_weight, storage_.grad_gates);
      });
    }
    __syncthreads();  // barrier: hidden
    if (thread_.has_row) finish_row();
  }

 private:
  struct UnitInputs {
    SavedStep saved;
    T grad_cell, grad_hidden;
  };

  __device__ void load_constants() const {
    storage_.state_linear.load_weight(problem_.query_weight);
    storage_.input_linear.load_weight(problem_.input_weight);
    storage_.hidden_linear.load_weight(problem_.hidden_weight);
    for (int a = threadIdx.x; a < columns_.count; a += kRecurrentThreads) {
      storage_.score_weight[a] = args_.score_weight.at<float>(columns_.first + a);
      storage_.coverage_weight[a] = args_.coverage_weight.load_or_zero<float>(columns_.first + a);
    }
  }

  __device__ void load_row() const {
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      is_valid_[p] = args_.source_mask.is_valid(thread_.source, positions_.first + p);
      if (is_valid_[p])
        local_positions_[p].grad_coverage =
            args_.grad_final_coverage.load_or_zero<float>(thread_.row, positions_.first + p);
    }
  }

  __device__ void load_attention(int step) const {
    load_in_batches<4>(
        thread_.index, problem_.position_count, thread_.count,
        [&](int s) {
          return Vector<float, 2>{args_.attention.at<float>(thread_.row, step, s),
                                  args_.coverage.at<float>(thread_.row, step, s)};
        },
        [&](int s, const Vector<float, 2>& values) { store_vector(all_positions_ + s, values); });
  }

  // The two loops start from opposite ends of the row's threads, so that their loads overlap.
  __device__ void load_local_inputs(int step) {
    const int64_t row = thread_.row;
    grad_loss_ = args_.grad_coverage_loss.load_or_zero<float>(row, step);
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      const int s = positions_.first + p;
      const float context_term = args_.context_terms.load_or_zero<float>(row, step, s),
                  slope = args_.slopes.at<float>(row, step, s);
      const float grad_score = float(args_.grad_scores.load_or_zero<T>(row, step, s));
      local_positions_[p].context_term = context_term, local_positions_[p].grad_score = grad_score,
      local_positions_[p].slope = slope;
    }
    for (int a = thread_.count - 1 - thread_.index; a < columns_.count; a += thread_.count) {
      storage_.query[thread_.slot * storage_.columns + a] = float(args_.queries.at<T>(row, step, columns_.first + a));
    }
  }

  __device__ UnitInputs load_unit_inputs(int step) const {
    const int unit = units_.first + thread_.index;
    UnitInputs inputs;
    inputs.saved.load_fields(args_.gates, thread_.row, step, unit, problem_.unit_count);
    inputs.grad_cell = args_.grad_states.load_or_zero<T>(thread_.row, step, unit);
    inputs.grad_hidden = args_.grad_states.load_or_zero<T>(thread_.row, step, problem_.unit_count + unit);
    return inputs;
  }

  __device__ void load_upstream_grad_input(int step) const {
    for (int e = thread_.index; e < inputs_.count; e += thread_.count) {
      const float grad = float(args_.grad_inputs.load_or_zero<T>(thread_.row, step, inputs_.first + e));
      storage_.upstream_grad_input[thread_.slot * storage_.inputs + e] = grad;
    }
  }

  // Broadcasts `uncentered_grad` for the block's positions, and each warp's partial sum of attention * grad_attention.
  __device__ void broadcast_score_grads() const {
    const float* const grad_input = storage_.grad_input + thread_.slot * storage_.input_stride;
    const int lane = thread_.index % kLanesPerPosition;
    float weighted_sum = 0;
    for (int start = 0; start < positions_.count; start += thread_.count / kLanesPerPosition) {
      const int p = start + thread_.index / kLanesPerPosition, s = positions_.first + p;
      const bool is_valid = p < positions_.count && is_valid_[p];
      float input_term = 0;
      load_in_batches<8>(
          lane, is_valid ? storage_.input_stride / kVectorSize : 0, kLanesPerPosition,
          [&](int i) {
            return load_vector<kVectorSize>(&args_.value_inputs.at<T>(thread_.source, s) + i * kVectorSize);
          },
          [&](int i, const Vector<T, kVectorSize>& values) {
            const auto grad = load_vector<kVectorSize>(grad_input + i * kVectorSize);
#pragma unroll
            for (int j = 0; j < kVectorSize; ++j) input_term = fmaf(grad.data[j], float(values.data[j]), input_term);
          });
#pragma unroll
      for (int lane_mask = 1; lane_mask < kLanesPerPosition; lane_mask *= 2) {
        input_term += __shfl_xor_sync(kFullWarpMask, input_term, lane_mask);
      }
      if (!is_valid || lane) continue;
      const LocalPosition local = local_positions_[p];
      const float attention = all_positions_[s].attention,
                  fraction = get_attention_fraction(attention, all_positions_[s].coverage);
      const float weighted =
          attention * (input_term + local.context_term + local.grad_coverage + grad_loss_ * fraction);
      local_positions_[p].grad_coverage = local.grad_coverage + grad_loss_ * (1 - fraction);
      broadcast_value(&all_positions_[s].uncentered_grad, weighted + local.grad_score);
      weighted_sum += weighted;
    }
    weighted_sum = warp_reduce_sum(weighted_sum);
    float* const mean = get_means() + cluster::block_rank() * (thread_.count / kWarpSize) + thread_.index / kWarpSize;
    if (lane_id() < cluster::num_blocks()) *cluster::map_shared_rank(mean, lane_id()) = weighted_sum;
  }

  __device__ float* get_means() const {
    return storage_.means + thread_.slot * kMaxClusterSize * (thread_.count / kWarpSize);
  }

  __device__ float sum_means() const {
    float total = 0;
    for (int i = lane_id(); i < cluster::num_blocks() * (thread_.count / kWarpSize); i += kWarpSize)
      total += get_means()[i];
    return warp_reduce_sum(total);
  }

  __device__ void store_score_grads(int step, float mean) const {
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      const Position position = all_positions_[positions_.first + p];
      const float grad = is_valid_[p] ? fmaf(-position.attention, mean, position.uncentered_grad) : 0;
      local_positions_[p].grad_coverage = fmaf(grad, local_positions_[p].slope, local_positions_[p].grad_coverage);
      args_.total_grad_scores.at<float>(thread_.row, step, positions_.first + p) = grad;
    }
  }

  // Each warp's partial query gradient, before scaling by `score_weight`. `lane_count` adjacent lanes read one key.
  __device__ void sum_query_grads(float mean) const {
    int log_lanes = 0;
    while ((1 << log_lanes) < kWarpSize && (kVectorSize << log_lanes) < storage_.columns) ++log_lanes;
    const int lane_count = 1 << log_lanes;
    for (int start = 0; start < columns_.count; start += lane_count * kVectorSize) {
      const int a = start + (thread_.index & (lane_count - 1)) * kVectorSize;
      Vector<float, kVectorSize> total{};
      if (a < columns_.count) {
        const auto query = load_vector<kVectorSize>(storage_.query + thread_.slot * storage_.columns + a);
        const auto coverage_weight = load_vector<kVectorSize>(storage_.coverage_weight + a);
        const T* const keys = &args_.keys.at<T>(thread_.source, 0, columns_.first + a);
        load_in_batches<28 / sizeof(T)>(
            thread_.index >> log_lanes, problem_.position_count, thread_.count >> log_lanes,
            [&](int s) { return load_vector<kVectorSize>(keys + s * args_.keys.stride[1]); },
            [&](int s, const Vector<T, kVectorSize>& key) {
              const Position position = all_positions_[s];
              const float grad = fmaf(-position.attention, mean, position.uncentered_grad);
#pragma unroll
              for (int i = 0; i < kVectorSize; ++i) {
                const float hidden = compute_tanh<T>(
                    fmaf(position.coverage, coverage_weight.data[i], float(key.data[i]) + query.data[i]));
                // The gradient is 0 at a masked position, whose key may be NaN.
                if (grad != 0) total.data[i] = fmaf(grad, fmaf(-hidden, hidden, 1.f), total.data[i]);
              }
            });
      }
      for (int lane_mask = lane_count; lane_mask < kWarpSize; lane_mask *= 2) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) total.data[i] += __shfl_xor_sync(kFullWarpMask, total.data[i], lane_mask);
      }
      if (a < columns_.count && lane_id() < lane_count)
        store_vector(storage_.warp_sums + warp_id() * storage_.columns + a, total);
    }
  }

  __device__ void broadcast_query_grad() const {
    const int warp_count = thread_.count / kWarpSize;
    for (int a = thread_.index; a < columns_.count; a += thread_.count) {
      float total = 0;
#pragma unroll 4
      for (int warp = 0; warp < warp_count; ++warp)
        total += storage_.warp_sums[(thread_.slot * warp_count + warp) * storage_.columns + a];
      broadcast_value(storage_.grad_query[thread_.slot] + columns_.first + a, T(total * storage_.score_weight[a]));
    }
  }

  __device__ void store_query_grad(int step) const {
    for (int a = columns_.first + thread_.index; a < columns_.first + columns_.count; a += thread_.count) {
      args_.grad_queries.at<T>(thread_.row, step, a) = storage_.grad_query[thread_.slot][a];
    }
  }

  __device__ float get_hidden_grad() const {
    return storage_.hidden_linear.template get_output<1>(thread_.slot, thread_.index).data[0];
  }

  __device__ Vector<T, kGateCount> broadcast_gate_grads(const UnitInputs& inputs) {
    const auto query_term = storage_.state_linear.template get_output<2>(thread_.slot, thread_.index);
    grad_.cell += query_term.data[0] + float(inputs.grad_cell);
    grad_.hidden = query_term.data[1] + float(inputs.grad_hidden) + get_hidden_grad();
    const auto grad_gates = convert_vector<T>(compute_lstm_backward<T>(inputs.saved, grad_));
    broadcast_vector(storage_.grad_gates[thread_.slot] + kGateCount * (units_.first + thread_.index), grad_gates);
    return grad_gates;
  }

  __device__ void store_gate_grads(int step, const Vector<T, kGateCount>& grad_gates) const {
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) {
      args_.grad_gates.at<T>(thread_.row, step, i * problem_.unit_count + units_.first + thread_.index) =
          grad_gates.data[i];
    }
  }

  __device__ void broadcast_input_grad(int step) const {
    for (int e = thread_.index; e < inputs_.count; e += thread_.count) {
      const float grad = storage_.input_linear.template get_output<1>(thread_.slot, e).data[0] +
                         storage_.upstream_grad_input[thread_.slot * storage_.inputs + e];
      broadcast_value(storage_.grad_input + thread_.slot * storage_.input_stride + inputs_.first + e, grad);
      args_.total_grad_inputs.at<T>(thread_.row, step, inputs_.first + e) = T(grad);
    }
  }

  __device__ void finish_row() const {
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      args_.grad_coverage.at<float>(thread_.row, positions_.first + p) = local_positions_[p].grad_coverage;
    }
    if (thread_.index < units_.count) {
      args_.grad_hidden.at<T>(thread_.row, units_.first + thread_.index) = T(get_hidden_grad());
      args_.grad_cell.at<T>(thread_.row, units_.first + thread_.index) = T(grad_.cell);
    }
    thread_.fill_padding<T>(args_.total_grad_inputs);
    thread_.fill_padding<T>(args_.grad_gates);
    thread_.fill_padding<T>(args_.grad_queries);
    thread_.fill_padding<float>(args_.total_grad_scores);
  }

  const DecoderBackwardArguments& args_;
  const DecoderProblem& problem_;
  const BackwardStorage<T>& storage_;
  DecoderThread thread_;
  const BlockSlice units_, columns_, inputs_, positions_;
  Position* const all_positions_;
  LocalPosition* const local_positions_;
  bool* const is_valid_;
  UnitState grad_;
  float grad_loss_ = 0;
};

template <typename T>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    run_decoder_backward(const __grid_constant__ DecoderBackwardArguments args,
                         const __grid_constant__ DecoderProblem problem,
                         const __grid_constant__ BackwardStorage<T> storage) {
  BackwardLoop<T>(args, problem, storage).run_steps();
}

bool launch_decoder_backward(const DecoderBackwardArguments& args, const LaunchContext& context) {
  return dispatch_dtype(args.keys.dtype, [&](auto type) {
    using T = decltype(type);
    DecoderProblem problem =
        make_decoder_problem(args.keys, args.total_grad_inputs, args.grad_hidden, args.score_weight);
    Arena scratch{args.scratch.data};
    problem.input_weight = reserve_weight<T>(scratch, args.input_weight, 1, kGateCount);
    problem.hidden_weight = reserve_weight<T>(scratch, args.hidden_weight, 1, kGateCount);
    problem.query_weight = reserve_weight<T>(scratch, args.query_weight, 2, 1);
    return launch_decoder<T>(run_decoder_backward<T>, args, problem, scratch, 4, context);
  });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(decoder_backward, summ::launch_decoder_backward)
