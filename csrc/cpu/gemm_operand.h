// Conversion of a matrix to the element format that the GEMM microkernel reads.
#pragma once

#include "cpu/scratch.h"

namespace summ {

// The content of each 32-bit lane. A bfloat16 pair holds two consecutive values of k. Accumulators are always float32.
enum class OperandFormat { kFloat32, kBFloat16Pairs };

// Selects pairs for bfloat16 on a CPU with AVX512-BF16, whose dot product has twice the throughput of a float32 FMA.
OperandFormat choose_operand_format(DType dtype);

constexpr int64_t count_k_steps(int64_t k_size, OperandFormat format) {
  return format == OperandFormat::kBFloat16Pairs ? ceil_div(k_size, 2) : k_size;
}

// Whether the rows of `matrix` are contiguous, 4-byte aligned bfloat16 of even length.
bool is_readable_as_pairs(const View& matrix);

// A floating-point matrix in an OperandFormat. It aliases the matrix if possible, and is a converted copy otherwise.
class GemmOperand {
 public:
  // For a matrix [m or n, k].
  static GemmOperand make_k_major(const View& matrix, OperandFormat format);
  // For a matrix [k, m or n]. The rows of the result are padded.
  static GemmOperand make_mn_major(const View& matrix, OperandFormat format);

  // The view's dtype is float32 for pairs too, so packing or transposing it moves each pair as one element.
  const View& as_view() const { return view_; }
  const float* operator[](int64_t row) const { return view_.data_as<float>() + row * stride(); }
  int64_t stride() const { return view_.stride[0]; }

 private:
  explicit GemmOperand(const View& alias) : view_(alias) {}
  GemmOperand(int64_t row_count, int64_t width) : copy_(row_count, width), view_(copy_.as_view(row_count, width)) {}
  static GemmOperand copy_as_floats(const View& matrix);

  Scratch copy_;
  View view_;
};

}  // namespace summ
