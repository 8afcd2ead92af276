// The beam search update after a decode step, in one call instead of about thirty operators on tiny tensors.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"

namespace summ {
namespace {

constexpr float kEmptyScore = -std::numeric_limits<float>::infinity();

// A stable descending argsort that puts NaN first.
std::vector<int64_t> argsort_descending(const std::vector<float>& scores) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return !std::isnan(scores[b]) && (std::isnan(scores[a]) || scores[a] > scores[b]);
  });
  return order;
}

// A copy of one source's sequences [K,L], so that the original rows can be overwritten in any order.
class SequenceSnapshot {
 public:
  explicit SequenceSnapshot(const View& rows)
      : length_(rows.size[1]), tokens_(rows.data_as<int64_t>(), rows.data_as<int64_t>() + rows.size[0] * length_) {}

  void copy_row(int64_t row, int64_t* out) const { std::copy_n(&tokens_[row * length_], length_, out); }
  // Shifts the row left by one token, and appends `id`.
  void extend_row(int64_t row, int64_t id, int64_t* out) const {
    *std::copy_n(tokens_.data() + row * length_ + 1, length_ - 1, out) = id;
  }

 private:
  int64_t length_;
  std::vector<int64_t> tokens_;
};

}  // namespace

void advance_beams(View candidate_scores, View candidate_ids, View candidate_parents, View eos_token_ids,
                   bool is_last_step, bool stops_early, View divisors, View histories, View scores, View parents,
                   View finished, View finished_scores, View saw_nan) {
  const int64_t source_count = scores.size[0], beam_count = scores.size[1], candidate_count = candidate_scores.size[1];
  const auto is_eos = [&](int64_t id) {
    const int64_t* ids = eos_token_ids.data_as<int64_t>();
    return std::count(ids, ids + eos_token_ids.size[0], id) > 0;
  };
  for (int64_t source = 0; source < source_count; ++source) {
    const int64_t group_count = candidate_scores.size[0] / source_count, group_size = beam_count / group_count;
    const SequenceSnapshot previous(histories[source]);
    const auto get_group = [&](int64_t beam) { return source * group_count + beam / group_size; };
    // These two refer to candidate i of the group that contains `beam`.
    const auto get_parent = [&](int64_t beam, int64_t i) {
      return beam / group_size * group_size + candidate_parents[get_group(beam)].at<int64_t>(i);
    };
    const auto write_candidate = [&](int64_t beam, int64_t i, int64_t* out) {
      previous.extend_row(get_parent(beam, i), candidate_ids[get_group(beam)].at<int64_t>(i), out);
    };

    // final_scores holds the previously finished sequences, followed by those that finish at this step.
    std::vector<float> final_scores(2 * beam_count, kEmptyScore), active_scores(candidate_count);
    float best_active = kEmptyScore;
    bool any_finished = false;
    for (int64_t first = 0; first < beam_count; first += group_size) {
      for (int64_t i = 0; i < candidate_count; ++i) {
        const float score = active_scores[i] = candidate_scores[get_group(first)].at<float>(i);
        if (std::isnan(score)) saw_nan.at<bool>(0) = true;
        if (!is_last_step && !is_eos(candidate_ids[get_group(first)].at<int64_t>(i))) continue;
        active_scores[i] = kEmptyScore;
        if (i < group_size) final_scores[beam_count + first + i] = score / divisors.at<float>(0), any_finished = true;
      }
      const auto order = argsort_descending(active_scores);
      for (int64_t beam = first; beam < first + group_size; ++beam) {
        const int64_t i = order[beam - first];
        best_active = std::max(best_active, scores[source].at<float>(beam) = active_scores[i]);
        parents[source].at<int64_t>(beam) = source * beam_count + get_parent(beam, i);
        write_candidate(beam, i, histories[source][beam].data_as<int64_t>());
      }
    }

    if (any_finished) {
      std::copy_n(finished_scores[source].data_as<float>(), beam_count, final_scores.begin());
      const SequenceSnapshot previous_finished(finished[source]);
      const auto order = argsort_descending(final_scores);
      for (int64_t rank = 0; rank < beam_count; ++rank) {
        const int64_t i = order[rank];
        int64_t* out = finished[source][rank].data_as<int64_t>();
        finished_scores[source].at<float>(rank) = final_scores[i];
        i < beam_count ? previous_finished.copy_row(i, out) : write_candidate(i - beam_count, i % group_size, out);
      }
    }

    const float worst = finished_scores[source].at<float>(beam_count - 1);
    const bool can_improve = stops_early ? worst == kEmptyScore : best_active / divisors.at<float>(1) > worst;
    if (!can_improve) scores[source].fill(kEmptyScore);
  }
}

}  // namespace summ
