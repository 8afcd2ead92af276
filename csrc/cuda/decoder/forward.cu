// The persistent forward kernel of the input-feeding attention decoder, with three cluster barriers per step.
//
// A block owns a slice of the LSTM units, of the query columns and of the source positions. The cluster all-gathers the
// state, then the query, and then each block's partial softmax with its weighted sum of `value_inputs`.
#include "cuda/decoder/problem.cuh"

namespace summ {
namespace {

struct DecoderForwardArguments {
  TensorView token_inputs, hidden, cell, coverage, target_lengths;
  TensorView keys, value_inputs;  // rows are aligned and padded to kVectorSize elements
  TensorView source_mask, input_weight, hidden_weight, gate_bias, query_weight, query_bias, score_weight,
      coverage_weight;
  TensorView scratch, inputs, states, scores, final_coverage, queries, gates, attention, step_coverage, slopes;
};

template <typename T>
struct ForwardStorage : SharedAllocator {
  int rows, units, columns, positions;  // slice sizes per block
  int input_stride, query_stride;
  Activations<T> input, hidden, state;  // `state` interleaves each unit's cell and hidden states
  LinearSlice<T> input_linear, hidden_linear, query_linear;
  SharedArray<float> query = allocate<float>(int64_t{rows} * query_stride);
  SharedArray<float> query_bias = allocate<float>(columns);
  SharedArray<float> score_weight = allocate<float>(query_stride);
  SharedArray<float> coverage_weight = allocate<float>(query_stride);
  SharedArray<float> scores = allocate<float>(int64_t{rows} * positions);
  SharedArray<float> slopes = allocate<float>(int64_t{rows} * positions);
  SharedArray<float> coverage = allocate<float>(int64_t{rows} * positions);
  SharedArray<bool> is_valid = allocate<bool>(int64_t{rows} * positions);
  SharedArray<float> token_inputs = allocate<float>(int64_t{rows} * input_stride);
  SharedArray<float> warp_sums = allocate<float>(int64_t{kRecurrentWarps} * input_stride);
  SharedArray<float> block_sums;  // [rank][row][input_stride]
  SharedArray<SoftmaxState> block_softmax = allocate<SoftmaxState>(kMaxClusterSize * rows);

  ForwardStorage(const DecoderProblem& problem, const ClusterLayout& layout)
      : rows(layout.row_count),
        units(layout.get_slice_size(problem.unit_count, kTileRows / kGateCount)),
        columns(layout.get_slice_size(problem.attention_size, kTileRows)),
        positions(layout.get_slice_size(problem.position_count, kGroupSize)),
        input_stride(ceil_div(problem.input_size, kVectorSize) * kVectorSize),
        query_stride(ceil_div(problem.attention_size, kWarpColumns) * kWarpColumns),
        input(*this, problem.input_weight, layout),
        hidden(*this, problem.hidden_weight, layout),
        state(*this, problem.query_weight, layout),
        input_linear(*this, problem.input_weight, layout, kGateCount * units),
        hidden_linear(*this, problem.hidden_weight, layout, kGateCount * units),
        query_linear(*this, problem.query_weight, layout, columns),
        block_sums(allocate<float>(int64_t{layout.cluster_size} * rows * input_stride)) {
    query_linear.try_reserve_cache(*this, layout);
    input_linear.try_reserve_cache(*this, layout);
    hidden_linear.try_reserve_cache(*this, layout);
  }
};

// One thread's state in the loop. A method with a `step` parameter requires `step < thread_.length`.
template <typename T>
class ForwardLoop {
 public:
  __device__ ForwardLoop(const DecoderForwardArguments& args, const DecoderProblem& problem,
                         const ForwardStorage<T>& storage)
      : args_(args),
        problem_(problem),
        storage_(storage),
        thread_(problem, args.target_lengths),
        units_(problem.unit_count, storage_.units),
        columns_(problem.attention_size, storage_.columns),
        positions_(problem.position_count, storage_.positions),
        row_offset_(thread_.slot * storage_.positions) {}

  __device__ void run_steps() {
    zero_shared_memory(storage_.bytes);
    load_constants();
    if (thread_.has_row) load_row();
    __syncthreads();  // barrier: loaded
    storage_.hidden_linear.run_gemm(problem_.hidden_weight, storage_.hidden);
    cluster::sync();  // barrier: started

    for (int step = 0; step < thread_.cluster_length; ++step) {
      thread_.begin_step();
      const bool has_step = step < thread_.length, has_next = step + 1 < thread_.length;
      const bool has_unit = has_step && thread_.index < units_.count;
      storage_.input_linear.run_gemm(problem_.input_weight, storage_.input);
      __syncthreads();  // barrier: gates
      SavedStep saved;
      if (has_unit) saved = update_state();
      cluster::sync_with_overlap([&] {  // barrier: state
        if (has_unit) store_state(step, saved);
      });

      storage_.query_linear.run_gemm(problem_.query_weight, storage_.state);
      __syncthreads();  // barrier: projected
      if (has_step) broadcast_query();
      cluster::sync_with_overlap([&] {  // barrier: query
        storage_.hidden_linear.run_gemm(problem_.hidden_weight, storage_.hidden);
      });

      if (has_step) score_positions();
      __syncthreads();  // barrier: scored
      SoftmaxState softmax;
      if (has_step) softmax = sum_value_inputs();
      __syncthreads();  // barrier: summed
      if (has_step) broadcast_sums(softmax);
      cluster::sync_with_overlap([&] {  // barrier: softmax
        if (has_next) load_token_inputs(step + 1);
        if (has_step) store_query(step);
      });

      if (has_step) finish_step(step, has_next);
      __syncthreads();  // barrier: inputs
    }
    if (thread_.has_row) finish_row();
  }

 private:
  __device__ void load_constants() const {
    storage_.input_linear.load_weight(problem_.input_weight);
    storage_.hidden_linear.load_weight(problem_.hidden_weight);
    storage_.query_linear.load_weight(problem_.query_weight);
    for (int a = threadIdx.x; a < problem_.attention_size; a += kRecurrentThreads) {
      storage_.score_weight[a] = args_.score_weight.at<float>(a);
      storage_.coverage_weight[a] = args_.coverage_weight.load_or_zero<float>(a);
      if (a < columns_.count) storage_.query_bias[a] = float(args_.query_bias.at<T>(columns_.first + a));
    }
  }

  __device__ void load_row() {
    const int64_t row = thread_.row;
    for (int i = thread_.index; i < problem_.unit_count; i += thread_.count) {
      storage_.hidden[thread_.slot][i] = args_.hidden.at<T>(row, i);
    }
    for (int e = thread_.index; thread_.length && e < problem_.input_size; e += thread_.count) {
      set_input(0, e, args_.token_inputs.at<T>(row, 0, e));
    }
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      const bool is_valid = args_.source_mask.is_valid(thread_.source, positions_.first + p);
      storage_.is_valid[row_offset_ + p] = is_valid, storage_.scores[row_offset_ + p] = -INFINITY;
      storage_.coverage[row_offset_ + p] = is_valid ? args_.coverage.load_or_zero<float>(row, positions_.first + p) : 0;
    }
    if (thread_.index >= units_.count) return;
    const int unit = units_.first + thread_.index;
    state_.cell = float(args_.cell.at<T>(row, unit));
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) bias_.data[i] = float(args_.gate_bias.at<T>(i * problem_.unit_count + unit));
  }

  // Every block computes the same inputs, so only block 0 writes them to global memory.
  __device__ void set_input(int step, int e, T value) const {
    storage_.input[thread_.slot][e] = value;
    if (cluster::block_rank() == 0) args_.inputs.at<T>(thread_.row, step, e) = value;
  }

  __device__ SavedStep update_state() {
    const int slot = thread_.slot, unit = units_.first + thread_.index;
    GateVector logits = storage_.input_linear.template get_output<kGateCount>(slot, thread_.index);
    const GateVector hidden_logits = storage_.hidden_linear.template get_output<kGateCount>(slot, thread_.index);
#pragma unroll
    for (int i = 0; i < kGateCount; ++i) logits.data[i] += hidden_logits.data[i] + bias_.data[i];
    const SavedStep saved = compute_lstm_forward<T>(logits, state_);
    broadcast_vector(storage_.state[slot] + 2 * unit, Vector<T, 2>{T(state_.cell), T(state_.hidden)});
    broadcast_value(storage_.hidden[slot] + unit, T(state_.hidden));
    return saved;
  }

  __device__ void store_state(int step, const SavedStep& saved) const {
    const int unit = units_.first + thread_.index;
    args_.states.at<T>(thread_.row, step, unit) = T(state_.cell);
    args_.states.at<T>(thread_.row, step, problem_.unit_count + unit) = T(state_.hidden);
    if (args_.gates) saved.store_fields(args_.gates, thread_.row, step, unit, problem_.unit_count);
  }

  __device__ float* get_query() const { return storage_.query + thread_.slot * storage_.query_stride; }

  // The query is rounded to T, so that backward recomputes the scores from the same values.
  __device__ void broadcast_query() const {
    for (int a = thread_.index; a < columns_.count; a += thread_.count) {
      const float sum = storage_.query_linear.template get_output<1>(thread_.slot, a).data[0] + storage_.query_bias[a];
      broadcast_value(get_query() + columns_.first + a, float(T(sum)));
    }
  }

  __device__ void store_query(int step) const {
    for (int a = thread_.index; args_.queries && a < columns_.count; a += thread_.count) {
      args_.queries.at<T>(thread_.row, step, columns_.first + a) = T(get_query()[columns_.first + a]);
    }
  }

  __device__ void score_positions() const {
    const ScoringVectors vectors{get_query(), storage_.score_weight, storage_.coverage_weight, storage_.query_stride};
    for (int p = thread_.index / kWarpSize * kGroupSize; p < positions_.count;
         p += thread_.count / kWarpSize * kGroupSize) {
      const auto is_valid = load_vector<kGroupSize>(storage_.is_valid + row_offset_ + p);
      if (!convert_to_words(is_valid).data[0]) continue;
      const T* const keys = &args_.keys.at<T>(thread_.source, positions_.first + p);
      score_group<T, 8 / sizeof(T)>(
          vectors, storage_.coverage + row_offset_ + p,
          [&](int i, int a) {
            const bool should_load = is_valid.data[i] && a < problem_.attention_size;
            return should_load ? load_vector<kVectorSize>(keys + i * args_.keys.stride[1] + a)
                               : Vector<T, kVectorSize>{};
          },
          [&](int i, float score, float slope) {
            if (is_valid.data[i])
              storage_.scores[row_offset_ + p + i] = score, storage_.slopes[row_offset_ + p + i] = slope;
          });
    }
  }

  // Returns the softmax state of the block's positions. Each warp sums its rows of `value_inputs`, weighted by
  // exp(score - max_logit).
  __device__ SoftmaxState sum_value_inputs() const {
    const float* const scores = storage_.scores + row_offset_;
    SoftmaxState softmax;
    for (int p = lane_id(); p < positions_.count; p += kWarpSize) softmax.add_logit(scores[p]);
    softmax = warp_reduce_sum(softmax);
    for (int e = lane_id() * kVectorSize; e < problem_.input_size; e += kWarpColumns) {
      Vector<float, kVectorSize> total{};
      load_in_batches<8>(
          thread_.index / kWarpSize, positions_.count, thread_.count / kWarpSize,
          [&](int p) {
            return load_vector<kVectorSize>(&args_.value_inputs.at<T>(thread_.source, positions_.first + p, e));
          },
          [&](int p, const Vector<T, kVectorSize>& values) {
            if (scores[p] == -INFINITY) return;
            const float weight = expf(scores[p] - softmax.max_logit);
#pragma unroll
            for (int i = 0; i < kVectorSize; ++i) total.data[i] = fmaf(weight, float(values.data[i]), total.data[i]);
          });
      store_vector(storage_.warp_sums + warp_id() * storage_.input_stride + e, total);
    }
    return softmax;
  }

  __device__ void broadcast_sums(const SoftmaxState& softmax) const {
    const int warp_count = thread_.count / kWarpSize, stride = storage_.input_stride;
    const int destination = cluster::block_rank() * storage_.rows + thread_.slot;
    for (int e = thread_.index; e < problem_.input_size; e += thread_.count) {
      float total = 0;
#pragma unroll 4
      for (int warp = 0; warp < warp_count; ++warp)
        total += storage_.warp_sums[(thread_.slot * warp_count + warp) * stride + e];
      broadcast_value(storage_.block_sums + destination * stride + e, total);
    }
    if (thread_.index == thread_.count - 1) broadcast_value(storage_.block_softmax + destination, softmax);
  }

  // Each thread loads the elements that it reads in `finish_step`.
  __device__ void load_token_inputs(int step) const {
    for (int e = thread_.index; e < problem_.input_size; e += thread_.count) {
      const float value = float(args_.token_inputs.at<T>(thread_.row, step, e));
      storage_.token_inputs[thread_.slot * storage_.input_stride + e] = value;
    }
  }

  // Merges the blocks' partial softmaxes, then writes the attention, the coverage and the next step's inputs.
  __device__ void finish_step(int step, bool has_next) const {
    const int slot = thread_.slot, rows = storage_.rows, stride = storage_.input_stride;
    if (thread_.index >= max(problem_.input_size, positions_.count)) return;
    SoftmaxState partials[kMaxClusterSize];
    float max_logit = -INFINITY, total = 0, factors[kMaxClusterSize];
#pragma unroll
    for (int rank = 0; rank < kMaxClusterSize; ++rank) {
      if (rank < cluster::num_blocks()) partials[rank] = storage_.block_softmax[rank * rows + slot];
      max_logit = fmaxf(max_logit, partials[rank].max_logit);
    }
#pragma unroll
    for (int rank = 0; rank < kMaxClusterSize; ++rank) {
      factors[rank] = expf(partials[rank].max_logit - get_softmax_shift(max_logit));
      total = fmaf(factors[rank], partials[rank].exp_sum, total);
    }
    const float scale = total == 0 ? 0 : 1 / total;

    for (int e = thread_.index; has_next && e < problem_.input_size; e += thread_.count) {
      float sum = 0;
#pragma unroll
      for (int rank = 0; rank < kMaxClusterSize; ++rank) {
        if (rank < cluster::num_blocks())
          sum = fmaf(factors[rank], storage_.block_sums[(rank * rows + slot) * stride + e], sum);
      }
      set_input(step + 1, e, T(fmaf(sum, scale, storage_.token_inputs[slot * stride + e])));
    }
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      const int position = positions_.first + p;
      const float score = storage_.scores[row_offset_ + p], coverage = storage_.coverage[row_offset_ + p];
      const float attention = score == -INFINITY ? 0 : expf(score - get_softmax_shift(max_logit)) * scale;
      storage_.coverage[row_offset_ + p] = coverage + attention;
      args_.scores.at<T>(thread_.row, step, position) = T(score);
      args_.attention.at<float>(thread_.row, step, position) = attention;
      args_.step_coverage.at<float>(thread_.row, step, position) = coverage;
      args_.slopes.at<float>(thread_.row, step, position) = storage_.slopes[row_offset_ + p];
    }
  }

  __device__ void finish_row() const {
    for (int p = thread_.index; p < positions_.count; p += thread_.count) {
      args_.final_coverage.at<float>(thread_.row, positions_.first + p) = storage_.coverage[row_offset_ + p];
    }
    thread_.fill_padding<T>(args_.inputs);
    thread_.fill_padding<T>(args_.states);
    thread_.fill_padding<T>(args_.queries);
    thread_.fill_padding<T>(args_.scores, -INFINITY);
    thread_.fill_padding<float>(args_.gates);
    thread_.fill_padding<float>(args_.attention);
    thread_.fill_padding<float>(args_.step_coverage);
    thread_.fill_padding<float>(args_.slopes);
  }

  const DecoderForwardArguments& args_;
  const DecoderProblem& problem_;
  const ForwardStorage<T>& storage_;
  DecoderThread thread_;
  const BlockSlice units_, columns_, positions_;
  const int row_offset_;  // into the per-position arrays
  UnitState state_;
  GateVector bias_{};
};

template <typename T>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    run_decoder_forward(const __grid_constant__ DecoderForwardArguments args,
                        const __grid_constant__ DecoderProblem problem,
                        const __grid_constant__ ForwardStorage<T> storage) {
  ForwardLoop<T>(args, problem, storage).run_steps();
}

bool launch_decoder_forward(const DecoderForwardArguments& args, const LaunchContext& context) {
  return dispatch_dtype(args.keys.dtype, [&](auto type) {
    using T = decltype(type);
    DecoderProblem problem = make_decoder_problem(args.keys, args.inputs, args.hidden, args.score_weight);
    Arena scratch{args.scratch.data};
    problem.input_weight = reserve_weight<T>(scratch, args.input_weight, kGateCount, 1);
    problem.hidden_weight = reserve_weight<T>(scratch, args.hidden_weight, kGateCount, 1);
    problem.query_weight = reserve_weight<T>(scratch, args.query_weight, 1, 2);
    return launch_decoder<T>(run_decoder_forward<T>, args, problem, scratch, 3, context);
  });
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(decoder_forward, summ::launch_decoder_forward)
