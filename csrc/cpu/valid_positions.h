// The unmasked positions of one sequence. Kernels compact their rows to these, so they never read a masked position.
#pragma once

#include <vector>

#include "cpu/scratch.h"

namespace summ {

class ValidPositions {
 public:
  // `mask` is [length]. If it is undefined, every position is valid.
  ValidPositions(const View& mask, int64_t length) : length_(length), buffer_(1, length) {
    indices_.reserve(length);
    for (int64_t s = 0; s < length; ++s) {
      if (!mask || mask.at<bool>(s)) indices_.push_back(s);
    }
  }

  int64_t size() const { return indices_.size(); }
  int64_t operator[](int64_t i) const { return indices_[i]; }
  // The rows of matrix [length,width] at `count` valid positions from the `start`-th, or at all of them.
  FloatRows gather_rows(const View& matrix, int64_t start, int64_t count) const {
    return {matrix, indices_.data() + start, count};
  }
  FloatRows gather_rows(const View& matrix) const { return gather_rows(matrix, 0, size()); }

  // Copies the valid elements of row [length] to the zero-padded row `compact`. An undefined row gives zeros.
  void gather(const View& row, float* compact) {
    if (row) {
      const float* elements = row.as_floats(buffer_[0]);
      for (int64_t i = 0; i < size(); ++i) compact[i] = elements[indices_[i]];
    }
    std::fill(compact + (row ? size() : 0), compact + pad_to_lanes(size()), 0.f);
  }

  // The inverse of `gather`. It writes `masked_value` at the masked positions, and nothing to an undefined row.
  void scatter(const float* compact, const View& row, float masked_value = 0) {
    if (!row || size() == length_) return row.copy_from(compact);
    std::fill_n(buffer_[0], length_, masked_value);
    for (int64_t i = 0; i < size(); ++i) buffer_[0][indices_[i]] = compact[i];
    row.copy_from(buffer_[0]);
  }

  void zero_masked_rows(const View& matrix) const {
    for (int64_t s = 0, next = 0; s < length_; ++s) {
      next < size() && indices_[next] == s ? void(++next) : matrix[s].fill(0);
    }
  }

 private:
  int64_t length_;
  std::vector<int64_t> indices_;
  Scratch buffer_;
};

}  // namespace summ
