// Scratch buffers. They come from torch's allocator, so that its profiler accounts for them.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "cpu/simd.h"
#include "cpu/view.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace summ {

// With 4 KiB pages, the first-touch page faults of a new buffer can cost more than the arithmetic that fills it.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t byte_count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPageSize = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kPageSize - 1) & -kPageSize, end = (address + byte_count) & -kPageSize;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

inline void advise_huge_pages(const View& output) {
  advise_huge_pages(output.data, output.size[0] * output.stride[0] * get_element_size(output.dtype));
}

// An uninitialized row-major float matrix with padded rows.
class Scratch {
 public:
  Scratch() = default;
  Scratch(int64_t row_count, int64_t width)
      : row_count_(row_count),
        // A stride of an odd number of cache lines avoids cache set conflicts between the elements of a column.
        stride_((ceil_div(pad_to_lanes(width), kFloatsPerCacheLine) | 1) * kFloatsPerCacheLine),
        memory_(c10::GetCPUAllocator()->allocate(count_bytes())) {
    advise_huge_pages(memory_.get(), count_bytes());
  }

  float* operator[](int64_t row) const { return static_cast<float*>(memory_.get()) + row * stride_; }
  int64_t stride() const { return stride_; }
  View as_view(int64_t row_count, int64_t width, int64_t first_row = 0) const {
    return {reinterpret_cast<char*>((*this)[first_row]), true, DType::kFloat, {row_count, width}, {stride_, 1}};
  }
  void fill_zero() const { std::fill_n((*this)[0], row_count_ * stride_, 0.f); }

 private:
  static constexpr int64_t kFloatsPerCacheLine = 16;
  int64_t count_bytes() const { return row_count_ * stride_ * sizeof(float); }

  int64_t row_count_ = 0, stride_ = 0;
  c10::DataPtr memory_;
};

// Read-only, zero-padded float rows of a matrix. They alias the matrix if it has that layout, and are copied otherwise.
class FloatRows {
 public:
  explicit FloatRows(const View& matrix) : FloatRows(matrix, nullptr, matrix.size[0]) {}
  // Selects rows indices[0], ..., indices[count - 1], which must ascend. A null `indices` selects the leading rows.
  FloatRows(const View& matrix, const int64_t* indices, int64_t count) {
    if (count == 0) return;
    const bool is_consecutive = !indices || indices[count - 1] - indices[0] == count - 1;
    if (is_consecutive && matrix.dtype == DType::kFloat && matrix.stride[1] == 1 && matrix.size[1] % kLanes == 0) {
      data_ = matrix[indices ? indices[0] : 0].data_as<float>();
      stride_ = matrix.stride[0];
    } else {
      copy_ = Scratch(count, matrix.size[1]);
      for (int64_t i = 0; i < count; ++i) matrix[indices ? indices[i] : i].copy_to(copy_[i]);
      data_ = copy_[0];
      stride_ = copy_.stride();
    }
  }

  const float* operator[](int64_t row) const { return data_ + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  Scratch copy_;
  const float* data_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace summ
