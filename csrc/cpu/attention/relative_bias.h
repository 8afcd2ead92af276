// The relative bias of one head group, or its gradient, arranged for the lanes of a query tile.
#pragma once

#include "cpu/attention/query_tile.h"
#include "cpu/gemm.h"

namespace summ {

// Entries are ordered by lag, which is the query's position minus the key's, and then by head. Query rows have the same
// order, so the biases of one key for a tile of consecutive positions are one contiguous run. The table covers only the
// lags that a visible pair can have, and margins that repeat its first and last lag.
class BiasTable {
 public:
  // Creates a table of zeros.
  BiasTable(const HeadGroup& group, const AttentionOptions& options);

  // These two take this call's whole bias [H,2L+1], or its gradient.
  void load_bias(const View& bias);
  void add_to_gradient(const View& grad_bias) const;

  // These two take scores [block,tile]. In `grad_scores`, masked pairs and padding lanes must be 0.
  void add_to_scores(const QueryTile& tile, IndexRange block, OutputMatrix scores) const;
  void accumulate_score_grads(const QueryTile& tile, IndexRange block, InputMatrix grad_scores);

  void add_table(const BiasTable& other);

 private:
  // Keys at max_lag_ or more from every row of a tile share one run, as do those at min_lag_ or less.
  struct ConstantRun {
    IndexRange keys;
    int64_t start;
  };
  std::array<ConstantRun, 2> find_constant_runs(const QueryTile& tile, IndexRange block) const;

  int64_t get_index(int64_t lag, int64_t head) const { return (lag - min_lag_ + margin_) * group_size_ + head; }
  int64_t get_clamped_index(int64_t lag, int64_t head) const {
    return get_index(std::clamp(lag, min_lag_, max_lag_), head);
  }
  // Calls body(index, element) with each entry's index, and the element of bias [H,2L+1] that it represents.
  template <typename Body>
  void for_each_entry(const View& bias, const Body& body) const;

  const PositionMap* keys_;
  int64_t first_head_, group_size_, margin_, min_lag_ = 0, max_lag_ = 0;
  std::vector<float> entries_;
};

}  // namespace summ
