// The keys or values of one head, as zero-padded float rows in the order of a PositionMap.
#pragma once

#include "cpu/attention/layout.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace summ {

// The maximum number of keys whose scores are in cache at once.
constexpr int64_t kKeyBlockSize = 192;

class KeyRows {
 public:
  // Rows that many tiles read are gathered once, at a stride that avoids cache set conflicts. Others are streamed.
  KeyRows(const View& matrix, const PositionMap& keys, bool is_streamed)
      : matrix_(matrix), keys_(keys), is_streamed_(is_streamed) {
    if (is_streamed) return;
    gathered_ = Scratch(keys.size(), matrix.size[1]);
    parallel_for(ceil_div(keys.size(), kKeyBlockSize), 8 * kKeyBlockSize * matrix.size[1], [&](int64_t block) {
      const int64_t begin = block * kKeyBlockSize;
      copy_rows({begin, std::min(begin + kKeyBlockSize, keys.size())}, {gathered_[begin], gathered_.stride()});
    });
  }

  // Streamed rows are read in place, in their own dtype, if they are contiguous. Otherwise they are copied to `buffer`.
  View view_block(IndexRange block, const Scratch& buffer) const {
    const int64_t width = pad_to_lanes(matrix_.size[1]), first = keys_[block.begin];
    if (!is_streamed_) return gathered_.as_view(block.size(), width, block.begin);
    const bool is_dense = matrix_.size[1] == width && matrix_.stride[0] == width && matrix_.stride[1] == 1;
    if (is_dense && keys_[block.end - 1] - first == block.size() - 1) return matrix_.narrow(0, first, block.size());
    copy_rows(block, buffer);
    return buffer.as_view(block.size(), width);
  }

  // The same, except that half precision is always converted.
  InputMatrix read_block(IndexRange block, const Scratch& buffer = {}) const {
    const View rows = view_block(block, buffer);
    if (rows.dtype == DType::kFloat) return {rows.data_as<float>(), rows.stride[0]};
    copy_rows(block, buffer);
    return buffer;
  }

  // The streamed rows that follow `block`.
  PrefetchRange find_next_rows(IndexRange block) const {
    if (!is_streamed_) return {};
    const int64_t begin = keys_[block.end - 1] + 1;
    return PrefetchRange::from_matrix(matrix_.narrow(0, begin, std::min(block.size(), matrix_.size[0] - begin)));
  }

 private:
  // It prefetches, because hardware prefetchers do not follow the rows of one head in a [B,M,H,D] tensor.
  void copy_rows(IndexRange range, OutputMatrix rows) const {
    constexpr int64_t kPrefetchDistance = 8, kLineBytes = 64;
    const int64_t row_bytes = matrix_.stride[1] == 1 ? matrix_.size[1] * get_element_size(matrix_.dtype) : 0;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const char* later_row = matrix_[keys_[std::min(i + kPrefetchDistance, keys_.size() - 1)]].data;
      for (int64_t offset = 0; offset < row_bytes; offset += kLineBytes) __builtin_prefetch(later_row + offset);
      matrix_[keys_[i]].copy_to(rows[i - range.begin]);
    }
  }

  View matrix_;
  const PositionMap& keys_;
  bool is_streamed_;
  Scratch gathered_;
};

}  // namespace summ
