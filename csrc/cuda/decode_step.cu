// The fused decode step. A cluster partitions one row's extended vocabulary across its blocks' shared memory, computes
// the mixture, applies the token rules and selects each block's top k. A second kernel merges each group's candidates.
#include "cuda/reduce.cuh"
#include "cuda/view.cuh"

namespace summ {
namespace {

constexpr int kMaxBeams = 1 << 16;  // keeps a group's candidate count within an int
constexpr float kFixedPointScale = 0x1p40f;

// As in kernels/interface.py.
struct TokenRules {
  TensorView banned_ids;
  int64_t no_repeat_ngram_size;
  TensorView encoder_input_ids;
  int64_t encoder_no_repeat_ngram_size;
  TensorView bias_sequences, biases;
  double repetition_penalty;
  int64_t penalize_logits;
};

struct DecodeStepArguments {
  TensorView logits, copy_scores, source_ids, gate, source_mask, beam_scores, histories;
  TokenRules rules;
  int64_t extended_size;
  TensorView candidates;  // scratch [G, beam_count * kMaxClusterSize * k]
  TensorView scores, ids, parents;
};

// An order-preserving map from float to unsigned, as in a radix sort. NaN has the largest key.
__device__ unsigned to_radix_key(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ float from_radix_key(unsigned key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// The score's radix key, above the complement of `beam * extended_size + id`. Candidates are unique, and 0 means none.
using Candidate = unsigned long long;
__device__ Candidate make_candidate(float score, unsigned flat_index) {
  return Candidate{to_radix_key(score)} << 32 | ~flat_index;
}

struct TopKSelector {
  Candidate warp_maxima[2][kBlockWarps];

  // Thread 0 calls store(i, candidate) for the k largest of get_candidate(0..count), in descending order. Each thread
  // holds the maximum of its items. When that is selected, its warp rescans those items for the next largest.
  template <typename GetCandidate, typename Store>
  __device__ void select_top_k(int count, int k, const GetCandidate& get_candidate, const Store& store) {
    const auto find_max_candidate = [&](Candidate upper_bound, int first, int stride) {
      Candidate result = 0;
#pragma unroll 4
      for (int i = first; i < count; i += stride) {
        if (const Candidate item = get_candidate(i); item <= upper_bound && item > result) result = item;
      }
      return result;
    };
    Candidate local_best = find_max_candidate(~Candidate{0}, threadIdx.x, kBlockThreads);
    for (int i = 0; i < k; ++i) {
      Candidate winner = warp_reduce_max(local_best);
      if (lane_id() == 0) warp_maxima[i & 1][warp_id()] = winner;
      __syncthreads();  // barrier: warp maxima
      for (const Candidate other : warp_maxima[i & 1]) winner = other > winner ? other : winner;
      if (threadIdx.x == 0) store(i, winner);
      if (const unsigned winner_mask = __ballot_sync(kFullWarpMask, winner && winner == local_best && i + 1 < k)) {
        const int winner_thread = warp_id() * kWarpSize + __ffs(winner_mask) - 1;
        const Candidate next = warp_reduce_max(
            find_max_candidate(winner - 1, winner_thread + lane_id() * kBlockThreads, kWarpSize * kBlockThreads));
        if (winner == local_best) local_best = next;
      }
    }
  }
};

struct SharedStorage : Arena {
  int slice_size, position_count;
  ClusterReducer<SoftmaxState>* reducer = allocate<ClusterReducer<SoftmaxState>>();
  TopKSelector* selector = allocate<TopKSelector>();
  float* log_probs = allocate<float>(slice_size);
  unsigned* penalized_bits = allocate<unsigned>(ceil_div(slice_size, 32));
  // One position of each source token id owns that id. At the owner's index, the last two arrays hold the id's maximum
  // copy score and its sum of exp(score - maximum).
  int* owners = allocate<int>(position_count);
  unsigned* max_scores = allocate<unsigned>(position_count);
  unsigned long long* fixed_sums = allocate<unsigned long long>(position_count);

  __host__ __device__ SharedStorage(char* memory, int64_t vocab_slice_size, int64_t source_length)
      : Arena{memory}, slice_size(vocab_slice_size), position_count(source_length) {}
};

__device__ float log_sigmoid(float x) { return fminf(x, 0.f) - log1pf(expf(-fabsf(x))); }

// Maps a vocabulary logit or a copy score to its log-probability in the mixture.
struct MixtureComponent {
  float max_logit, offset;
  __device__ float operator()(float x) const { return x == -INFINITY ? x : x - max_logit + offset; }
};

// A fully masked component gets weight 0. Without `gate`, the two components share one softmax.
__device__ void compute_mixture_weights(const SoftmaxState& vocab_softmax, const SoftmaxState& copy_softmax,
                                        const TensorView& gate, int64_t row, MixtureComponent& generated,
                                        MixtureComponent& copied) {
  if (!gate) {
    SoftmaxState joint = vocab_softmax;
    joint += copy_softmax;
    generated = copied = {get_softmax_shift(joint.max_logit), -logf(joint.exp_sum)};
    return;
  }
  const float logit = copy_softmax.exp_sum == 0    ? INFINITY
                      : vocab_softmax.exp_sum == 0 ? -INFINITY
                                                   : gate.at<float>(row);
  generated = {get_softmax_shift(vocab_softmax.max_logit), log_sigmoid(logit) - logf(vocab_softmax.exp_sum)};
  copied = {get_softmax_shift(copy_softmax.max_logit), log_sigmoid(-logit) - logf(copy_softmax.exp_sum)};
}

// The calling block's slice of one row's extended vocabulary.
template <typename T>
struct VocabSlice {
  const DecodeStepArguments& args;
  const SharedStorage& storage;
  int64_t row, source, first_id;

  __device__ float load_logit(int local_id) const {
    return first_id + local_id < args.logits.size[2] ? float(args.logits.at<T>(row, 0, first_id + local_id))
                                                     : -INFINITY;
  }
  __device__ float load_score(int position) const {
    return args.source_mask.is_valid(source, position) ? args.copy_scores.load_as_float(row, 0, position) : -INFINITY;
  }
  // Returns -1 for an id outside this block's slice.
  __device__ int to_local_id(int64_t id) const {
    return id >= first_id && id < first_id + storage.slice_size && id < args.extended_size ? id - first_id : -1;
  }
  __device__ int load_local_id(int position) const {
    if (load_score(position) == -INFINITY) return -1;
    const int64_t id = args.source_ids.at<int64_t>(source, position);
    assert(id >= 0 && id < args.extended_size && "source_ids holds an id that is negative or past extended_size");
    return to_local_id(id);
  }

  // Adds the copy probability of each source token. Sums are in fixed point, so the order of atomics has no effect.
  __device__ void scatter_copy_probs(MixtureComponent generated, MixtureComponent copied) const {
    const auto for_each_position = [&](const auto& visit) {
      for (int position = threadIdx.x; position < storage.position_count; position += kBlockThreads) {
        if (const int local_id = load_local_id(position); local_id >= 0) visit(position, local_id);
      }
      __syncthreads();  // barrier: scattered
    };
    for_each_position([&](int position, int local_id) {
      atomicExch(storage.log_probs + local_id, __int_as_float(position));
      storage.max_scores[position] = 0, storage.fixed_sums[position] = 0;
    });
    for_each_position([&](int position, int local_id) {
      const int owner = storage.owners[position] = __float_as_int(storage.log_probs[local_id]);
      atomicMax(storage.max_scores + owner, to_radix_key(load_score(position)));
    });
    for_each_position([&](int position, int) {
      const int owner = storage.owners[position];
      const float term = fminf(expf(load_score(position) - from_radix_key(storage.max_scores[owner])),
                               1.f);  // NaN becomes 1
      atomicAdd(storage.fixed_sums + owner, static_cast<unsigned long long>(term * kFixedPointScale));
    });
    for_each_position([&](int position, int local_id) {
      if (storage.owners[position] != position) return;
      SoftmaxState terms{copied(from_radix_key(storage.max_scores[position])),
                         storage.fixed_sums[position] / kFixedPointScale};
      terms.add_logit(generated(load_logit(local_id)));
      storage.log_probs[local_id] = get_softmax_shift(terms.max_logit) + logf(terms.exp_sum);
    });
  }
};

// Applies the token rules to the calling block's slice of the log-probabilities.
template <typename T>
struct RowRules {
  const VocabSlice<T>& slice;
  const TokenRules& rules;
  int64_t group, beam;

  __device__ int64_t get_history_length() const { return slice.args.histories.size[2]; }
  __device__ int64_t load_history(int64_t i) const { return slice.args.histories.template at<int64_t>(group, beam, i); }
  __device__ int64_t get_source_row(const TensorView& view) const {
    return slice.row / (slice.args.beam_scores.size[0] * slice.args.beam_scores.size[1] / view.size[0]);
  }

  // Whether the history ends with the tokens load_token(0..count). Padding matches nothing.
  template <typename LoadToken>
  __device__ bool ends_with(int64_t count, const LoadToken& load_token) const {
    if (count > get_history_length()) return false;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = load_history(get_history_length() - count + i);
      if (token < 0 || token != load_token(i)) return false;
    }
    return true;
  }

  // Distinct sequences of one length that match the history end in different tokens. So with one pass for each length,
  // no two threads update the same token, and the order of the additions is fixed.
  __device__ void add_biases() const {
    const TensorView& sequences = rules.bias_sequences;
    const int64_t source = get_source_row(sequences), last = sequences.size[2] - 1;
    for (int64_t start = 0; start <= last; ++start) {
      for (int64_t i = threadIdx.x; i < sequences.size[1]; i += kBlockThreads) {
        const auto load_token = [&](int64_t j) { return sequences.at<int64_t>(source, i, start + j); };
        const int local_id = slice.to_local_id(load_token(last - start));
        if (local_id >= 0 && (start == 0 || load_token(-1) < 0) && ends_with(last - start, load_token))
          slice.storage.log_probs[local_id] += rules.biases.at<float>(i);
      }
      __syncthreads();  // barrier: biased
    }
  }

  // The penalized score is the log-probability plus `offset`. The first thread to set a token's bit updates it.
  __device__ void penalize_repeats(float offset) const {
    const SharedStorage& storage = slice.storage;
    for (int i = threadIdx.x; 32 * i < storage.slice_size; i += kBlockThreads) storage.penalized_bits[i] = 0;
    __syncthreads();  // barrier: cleared
    for (int64_t i = threadIdx.x; i < get_history_length(); i += kBlockThreads) {
      const int local_id = slice.to_local_id(load_history(i));
      if (local_id < 0) continue;
      const unsigned bit = 1u << local_id % 32;
      if (atomicOr(storage.penalized_bits + local_id / 32, bit) & bit) continue;
      const float score = storage.log_probs[local_id] + offset, penalty = rules.repetition_penalty;
      storage.log_probs[local_id] = (score < 0 ? score * penalty : score / penalty) - offset;
    }
    __syncthreads();  // barrier: penalized
  }

  __device__ void ban_token(int64_t id) const {
    if (const int local_id = slice.to_local_id(id); local_id >= 0)
      atomicExch(slice.storage.log_probs + local_id, -INFINITY);
  }

  // Bans each token that would complete an n-gram of load_token(0..length).
  template <typename LoadToken>
  __device__ void ban_ngrams(int64_t n, int64_t length, const LoadToken& load_token) const {
    for (int64_t start = threadIdx.x; n > 0 && start <= length - n; start += kBlockThreads) {
      if (ends_with(n - 1, [&](int64_t i) { return load_token(start + i); })) ban_token(load_token(start + n - 1));
    }
  }

  __device__ void apply_bans() const {
    for (int64_t i = threadIdx.x; i < rules.banned_ids.size[0]; i += kBlockThreads)
      ban_token(rules.banned_ids.at<int64_t>(i));
    ban_ngrams(rules.no_repeat_ngram_size, get_history_length(), [&](int64_t i) { return load_history(i); });
    if (const TensorView& ids = rules.encoder_input_ids; ids) {
      const int64_t source = get_source_row(ids);
      ban_ngrams(rules.encoder_no_repeat_ngram_size, ids.size[1],
                 [&](int64_t i) { return ids.at<int64_t>(source, i); });
    }
    __syncthreads();  // barrier: banned
  }
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    select_row_candidates(const __grid_constant__ DecodeStepArguments args) {
  const int64_t row = cluster_id(), beam_count = args.beam_scores.size[1];
  const int64_t group = row / beam_count, beam = row % beam_count;
  const int k = args.scores.size[1];
  Candidate* const out =
      &args.candidates.at<Candidate>(group, (beam * cluster::num_blocks() + cluster::block_rank()) * k);
  const float beam_score = args.beam_scores.at<float>(group, beam);
  if (beam_score == -INFINITY) {  // uniform across the cluster, so no thread waits at a barrier
    if (threadIdx.x < k) out[threadIdx.x] = 0;
    return;
  }
  const int64_t slice_size = ceil_div(args.extended_size, cluster::num_blocks());
  const int64_t first_id = cluster::block_rank() * slice_size;
  const SharedStorage storage(get_shared_memory(), slice_size, args.copy_scores.size[2]);
  const VocabSlice<T> slice{args, storage, row,
                            args.source_ids ? row / (args.copy_scores.size[0] / args.source_ids.size[0]) : 0, first_id};

  SoftmaxState vocab_softmax, copy_softmax;
  for (int i = threadIdx.x; i < slice_size; i += kBlockThreads) storage.log_probs[i] = -INFINITY;
  load_in_batches(
      threadIdx.x, min(slice_size, args.logits.size[2] - first_id), kBlockThreads,
      [&](int i) { return args.logits.at<T>(row, 0, first_id + i); },
      [&](int i, T logit) {
        vocab_softmax.max_logit = fmaxf(vocab_softmax.max_logit, storage.log_probs[i] = float(logit));
      });
  for (int i = threadIdx.x; i < slice_size; i += kBlockThreads) {
    vocab_softmax.exp_sum += expf(storage.log_probs[i] - get_softmax_shift(vocab_softmax.max_logit));
  }
  for (int position = cluster::block_rank() * kBlockThreads + threadIdx.x; position < storage.position_count;
       position += cluster::num_blocks() * kBlockThreads) {
    copy_softmax.add_logit(slice.load_score(position));
  }
  cluster::sync();  // barrier: started
  vocab_softmax = storage.reducer->reduce_sum(vocab_softmax, 0);
  if (storage.position_count) copy_softmax = storage.reducer->reduce_sum(copy_softmax, 1);

  MixtureComponent generated, copied;
  compute_mixture_weights(vocab_softmax, copy_softmax, args.gate, row, generated, copied);
  for (int i = threadIdx.x; i < slice_size; i += kBlockThreads) storage.log_probs[i] = generated(storage.log_probs[i]);
  __syncthreads();  // barrier: normalized
  if (storage.position_count) slice.scatter_copy_probs(generated, copied);
  const RowRules<T> rules{slice, args.rules, group, beam};
  if (args.rules.bias_sequences) rules.add_biases();
  if (args.rules.repetition_penalty != 1)
    rules.penalize_repeats(args.rules.penalize_logits && vocab_softmax.exp_sum ? -generated(0.f) : 0.f);
  rules.apply_bans();

  const unsigned flat_index = beam * args.extended_size + first_id;
  storage.selector->select_top_k(
      min(slice_size, args.extended_size - first_id), k,
      [&](int i) { return make_candidate(storage.log_probs[i] + beam_score, flat_index + i); },
      [&](int i, Candidate best) { out[i] = best; });
}

__global__ void __launch_bounds__(kBlockThreads)
    merge_candidates(const __grid_constant__ DecodeStepArguments args, int count) {
  const int64_t group = blockIdx.x;
  reinterpret_cast<TopKSelector*>(get_shared_memory())
      ->select_top_k(
          count, args.scores.size[1], [&](int i) { return args.candidates.at<Candidate>(group, i); },
          [&](int i, Candidate best) {
            const unsigned flat_index = best ? ~static_cast<unsigned>(best) : 0, size = args.extended_size;
            args.scores.at<float>(group, i) = best ? from_radix_key(best >> 32) : -INFINITY;
            args.ids.at<int64_t>(group, i) = flat_index % size;
            args.parents.at<int64_t>(group, i) = flat_index / size;
          });
}

// Requires a non-empty `scores`.
bool launch_decode_step(const DecodeStepArguments& args, const LaunchContext& context) {
  const int64_t group_count = args.beam_scores.size[0], beam_count = args.beam_scores.size[1], k = args.scores.size[1];
  const int64_t source_length = args.copy_scores.size[2], max_bytes = context.device.max_shared_bytes;
  if (k > kBlockThreads || source_length > max_bytes || beam_count > kMaxBeams ||
      args.extended_size > INT32_MAX / beam_count)
    return false;
  const auto get_bytes = [&](int64_t slice_size) -> int64_t {
    return SharedStorage(nullptr, slice_size, source_length).bytes;
  };
  const auto grid = plan_grid(context.device, group_count * beam_count, args.extended_size,
                              {4 * kBlockThreads, max_bytes}, get_bytes);
  return grid &&
         dispatch_dtype(
             args.logits.dtype,
             [&](auto type) { return launch_kernel(select_row_candidates<decltype(type)>, context, *grid, args); }) &&
         launch_kernel(merge_candidates, context, {group_count, 1, sizeof(TopKSelector)}, args,
                       static_cast<int>(beam_count * grid->cluster_size * k));
}

}  // namespace
}  // namespace summ

SUMM_EXPORT(decode_step, summ::launch_decode_step)
