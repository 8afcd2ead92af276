// One beam search step. It fuses the copy mixture, token rules and top-k, so a row's log-probabilities stay in cache.
#include <vector>

#include "cpu/copy/distribution.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

struct Candidate {
  float score;
  int64_t id, parent;

  // Orders by descending score. NaN comes first, so that the search detects it.
  bool operator<(const Candidate& other) const {
    if (std::isnan(score) || std::isnan(other.score)) return !std::isnan(other.score);
    return score != other.score ? score > other.score : std::tie(parent, id) < std::tie(other.parent, other.id);
  }
};
using Candidates = std::vector<Candidate>;

// If there are at least k candidates, the k-th best ends up last.
void truncate_to_top_k(Candidates& candidates, size_t k) {
  if (candidates.size() < k) return;
  std::nth_element(candidates.begin(), candidates.begin() + (k - 1), candidates.end());
  candidates.resize(k);
}

// Almost every vector has no score above the k-th best so far, and costs a single comparison.
Candidates select_top_k(float* log_probs, int64_t size, size_t k, int64_t parent) {
  std::fill(log_probs + size, log_probs + pad_to_lanes(size), -kInfinity);
  Candidates best;
  float threshold = -kInfinity;
  for (int64_t i = 0; i < size; i += kLanes) {
    if (!(load(log_probs + i) <= Vec(threshold)).zero_mask()) continue;
    for (int64_t id = i; id < i + kLanes; ++id) {
      if (!(log_probs[id] <= threshold)) best.push_back({log_probs[id], id, parent});
    }
    if (best.size() < 2 * k) continue;
    truncate_to_top_k(best, k);
    if (std::isnan(threshold = best.back().score)) break;
  }
  truncate_to_top_k(best, k);
  return best;
}

// Whether the last `count` tokens of `history` equal those of `tokens` from index `start`. Padding matches nothing.
bool ends_with(const View& history, const View& tokens, int64_t start, int64_t count) {
  if (count > history.size[0]) return false;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t token = history.at<int64_t>(history.size[0] - count + i);
    if (token < 0 || token != tokens.at<int64_t>(start + i)) return false;
  }
  return true;
}

// Applies the token rules to one row's log-probabilities.
struct RowScores {
  float* values;
  int64_t size;
  View history;

  void ban_token(int64_t id) const {
    if (id >= 0 && id < size) values[id] = -kInfinity;
  }

  // Bans each token that would complete an n-gram of `tokens`.
  void ban_ngrams(const View& tokens, int64_t n) const {
    for (int64_t start = 0; n > 0 && start + n <= tokens.size[0]; ++start) {
      if (ends_with(history, tokens, start, n - 1)) ban_token(tokens.at<int64_t>(start + n - 1));
    }
  }

  void add_biases(const View& sequences, const View& biases) const {
    for (int64_t i = 0, last = sequences.size[1] - 1; i < biases.size[0]; ++i) {
      const View sequence = sequences[i];
      const int64_t id = sequence.at<int64_t>(last);
      int64_t start = last;
      while (start > 0 && sequence.at<int64_t>(start - 1) >= 0) --start;
      if (id >= 0 && id < size && ends_with(history, sequence, start, last - start)) values[id] += biases.at<float>(i);
    }
  }

  // The penalized score is the log-probability plus `offset`.
  void penalize_repeats(float penalty, float offset) const {
    std::vector<bool> is_penalized(size);
    for (int64_t i = 0; i < history.size[0]; ++i) {
      const int64_t id = history.at<int64_t>(i);
      if (id < 0 || id >= size || is_penalized[id]) continue;
      const float score = values[id] + offset;
      values[id] = (score < 0 ? score * penalty : score / penalty) - offset;
      is_penalized[id] = true;
    }
  }

  void apply_rules(const TokenRules& rules, int64_t row, int64_t row_count, float logit_offset) const {
    const auto& [banned_ids, ngram_size, encoder_ids, encoder_ngram_size, sequences, biases, penalty, on_logits] =
        rules;
    const auto get_source_row = [&](const View& view) { return view[row / (row_count / view.size[0])]; };
    if (sequences) add_biases(get_source_row(sequences), biases);
    if (penalty != 1) penalize_repeats(penalty, on_logits ? logit_offset : 0);
    for (int64_t i = 0; i < banned_ids.size[0]; ++i) ban_token(banned_ids.at<int64_t>(i));
    ban_ngrams(history, ngram_size);
    if (encoder_ids) ban_ngrams(get_source_row(encoder_ids), encoder_ngram_size);
  }
};

}  // namespace

void decode_step(View logits, View copy_scores, View source_ids, View gate, View source_mask, View beam_scores,
                 View histories, TokenRules rules, int64_t extended_size, View scores, View ids, View parents) {
  const int64_t group_count = beam_scores.size[0], beam_count = beam_scores.size[1], k = scores.size[1];
  if (k == 0) return;
  std::vector<Candidates> row_best(group_count * beam_count);
  parallel_for_dynamic(row_best.size(), ExtendedDistribution::estimate_cost(extended_size, copy_scores.size[2]), [&] {
    return [&, distribution = ExtendedDistribution(logits, copy_scores, source_ids, gate, source_mask, extended_size)](
               int64_t row) mutable {
      const float beam_score = beam_scores[row / beam_count].at<float>(row % beam_count);
      if (beam_score == -kInfinity) return;
      float* log_probs = distribution.compute_log_probs(row, 0);
      const RowScores row_scores{log_probs, extended_size, histories[row / beam_count][row % beam_count]};
      row_scores.apply_rules(rules, row, row_best.size(), distribution.get_logit_log_sum_exp());
      row_best[row] = select_top_k(log_probs, extended_size, k, row % beam_count);
      for (Candidate& candidate : row_best[row]) candidate.score += beam_score;
    };
  });

  parallel_for(group_count, 256 * beam_count * k, [&](int64_t group) {
    Candidates best;
    for (int64_t row = group * beam_count; row < (group + 1) * beam_count; ++row)
      best.insert(best.end(), row_best[row].begin(), row_best[row].end());
    truncate_to_top_k(best, k);
    std::sort(best.begin(), best.end());
    best.resize(k, {-kInfinity, 0, 0});
    for (int64_t i = 0; i < k; ++i) {
      scores[group].at<float>(i) = best[i].score;
      ids[group].at<int64_t>(i) = best[i].id;
      parents[group].at<int64_t>(i) = best[i].parent;
    }
  });
}

}  // namespace summ
