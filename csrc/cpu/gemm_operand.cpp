#include "cpu/gemm_operand.h"

#include "cpu/float_conversion.h"

namespace summ {
namespace {

// Rounds the concatenation of `first` and `second` to 2 * kLanes bfloat16 values.
SUMM_INLINE Vec pair_adjacent(Vec first, Vec second) {
#ifdef CPU_CAPABILITY_AVX512
  __m512 pairs;  // inline assembly, because the intrinsic would need a separate build with -mavx512bf16
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(__m512(second)), "v"(__m512(first)));
  return pairs;
#else
  float pairs[kLanes];
  at::vec::convert_from_float<c10::BFloat16>(first, second).store(pairs);
  return load(pairs);
#endif
}

// Lane i of the result is the bfloat16 pair (first[i], second[i]).
SUMM_INLINE Vec pair_interleaved(Vec first, Vec second) {
  const auto [low, high] = at::vec::interleave2(first, second);
  return pair_adjacent(low, high);
}

}  // namespace

OperandFormat choose_operand_format([[maybe_unused]] DType dtype) {
#ifdef CPU_CAPABILITY_AVX512
  if (dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16")) return OperandFormat::kBFloat16Pairs;
#endif
  return OperandFormat::kFloat32;
}

bool is_readable_as_pairs(const View& matrix) {
  return matrix.dtype == DType::kBFloat16 && matrix.stride[1] == 1 &&
         (matrix.size[1] | matrix.stride[0] | reinterpret_cast<uintptr_t>(matrix.data) / 2) % 2 == 0;
}

GemmOperand GemmOperand::copy_as_floats(const View& matrix) {
  GemmOperand operand(matrix.size[0], matrix.size[1]);
  for (int64_t i = 0; i < matrix.size[0]; ++i) matrix[i].copy_to(operand.copy_[i]);
  return operand;
}

GemmOperand GemmOperand::make_k_major(const View& matrix, OperandFormat format) {
  const int64_t row_count = matrix.size[0], k_steps = count_k_steps(matrix.size[1], format);
  if (format == OperandFormat::kFloat32)
    return matrix.dtype == DType::kFloat && matrix.stride[1] == 1 ? GemmOperand(matrix) : copy_as_floats(matrix);
  if (is_readable_as_pairs(matrix))
    return GemmOperand({matrix.data, true, DType::kFloat, {row_count, k_steps}, {matrix.stride[0] / 2, 1}});
  if (matrix.stride[1] != 1) return make_k_major(copy_as_floats(matrix).as_view(), format);
  GemmOperand operand(row_count, k_steps);
  dispatch_vector_loader(matrix, [&](const auto& load_at) {
    for (int64_t i = 0; i < row_count; ++i) {
      float* row = operand.copy_[i];
      for (int64_t j = 0; j < k_steps; j += kLanes)
        pair_adjacent(load_at(i, 2 * j), load_at(i, 2 * j + kLanes)).store(row + j);
    }
  });
  return operand;
}

GemmOperand GemmOperand::make_mn_major(const View& matrix, OperandFormat format) {
  const int64_t k_steps = count_k_steps(matrix.size[0], format), width = matrix.size[1];
  if (format == OperandFormat::kFloat32) return width % kLanes ? copy_as_floats(matrix) : make_k_major(matrix, format);
  if (matrix.stride[1] != 1) return make_mn_major(copy_as_floats(matrix).as_view(), format);
  GemmOperand operand(k_steps, width);
  dispatch_vector_loader(matrix, [&](const auto& load_at) {
    for (int64_t i = 0; i < k_steps; ++i) {
      float* row = operand.copy_[i];
      for (int64_t j = 0; j < width; j += kLanes)
        pair_interleaved(load_at(2 * i, j), load_at(2 * i + 1, j)).store(row + j);
    }
  });
  return operand;
}

}  // namespace summ
