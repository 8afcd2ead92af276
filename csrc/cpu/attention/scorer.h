// The scores of a query tile. Both passes use this code, so the backward pass recomputes them exactly.
//
// Scores are stored as [key, query row], with one row per SIMD lane, so the softmax needs no horizontal reduction and
// the keys need no GEMM packing.
#pragma once

#include <optional>

#include "cpu/attention/key_rows.h"
#include "cpu/attention/relative_bias.h"

namespace summ {

// Returns the bias table of `group`, if the call has a bias.
std::optional<BiasTable> load_bias_table(const HeadGroup& group, const AttentionOptions& options);

class Scorer {
 public:
  Scorer(const AttentionLayout& layout, const AttentionOptions& options, const std::optional<BiasTable>& bias,
         const QueryTile& tile, int64_t width);

  // Loads the rows of the selected tile from q [group_size,N,D].
  void load_queries(const View& q);
  // Writes scores [block,tile]: scaled, capped, biased, and -inf outside each row's window. `key_buffer` is scratch
  // for streamed keys. `scores` needs pad_to_lanes(block.size()) rows. A `cap_slopes` that is not null receives the
  // derivative of the cap.
  void compute_scores(const KeyRows& k, const KeyRange& block, const Scratch& key_buffer, OutputMatrix scores,
                      const Scratch* cap_slopes = nullptr) const;

  // The factor of the loaded queries. It includes the division by the softcap.
  float query_scale() const { return query_scale_; }
  const Scratch& queries() const { return q_; }

 private:
  void cap_scores(int64_t key_count, OutputMatrix scores, const Scratch* cap_slopes) const;
  void mask_scores(const KeyRange& block, OutputMatrix scores) const;

  const AttentionLayout& layout_;
  const std::optional<BiasTable>& bias_;
  const QueryTile& tile_;
  int64_t width_;
  float softcap_, query_scale_;
  bool uses_dot_products_;  // the rows fill less than a vector, as in decoding, so the GEMM is vectorized along D
  Scratch q_, q_t_;         // [tile,D] and its transpose
  Scratch dot_products_;    // [tile,block]
};

}  // namespace summ
