// Register-tiled GEMM for cache-resident blocks. Only PackedMatrix's constructor and `multiply` use several threads.
#pragma once

#include <span>

#include "cpu/gemm_operand.h"

namespace summ {

// A non-owning row-major matrix. It converts implicitly from Scratch, FloatRows and GemmOperand.
template <typename T>
struct MatrixRef {
  T* data;
  int64_t stride;

  MatrixRef(T* data, int64_t stride) : data(data), stride(stride) {}
  MatrixRef(const auto& storage) : data(storage[0]), stride(storage.stride()) {}

  T* operator[](int64_t row) const { return data + row * stride; }
};
using InputMatrix = MatrixRef<const float>;
using OutputMatrix = MatrixRef<float>;

// The number of rows of c that one microkernel call computes (MR in BLIS).
constexpr int kTileRows = 6;

enum class AccumulateMode { kOverwrite, kAdd };

// Address range that the next GEMM call reads. The current call prefetches it to hide memory latency.
struct PrefetchRange {
  const char* data = nullptr;
  int64_t byte_count = 0;

  // The range is empty unless the rows of `matrix` are contiguous and fill at least half of it.
  static PrefetchRange from_matrix(const View& matrix) {
    if (matrix.stride[1] != 1 || matrix.stride[0] > 2 * matrix.size[1]) return {};
    return {matrix.data, matrix.size[0] * matrix.stride[0] * get_element_size(matrix.dtype)};
  }
};

// c[m,n] = a[m,k] b[k,n], where n is a multiple of kLanes. a and b are in `format`, and k counts elements, not pairs.
void run_gemm(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k,
              AccumulateMode mode = AccumulateMode::kOverwrite, OperandFormat format = OperandFormat::kFloat32,
              PrefetchRange prefetch = {});

// c[m,n] = a[k,m]^T b[k,n], with the same conventions.
void run_gemm_tn(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k,
                 AccumulateMode mode = AccumulateMode::kOverwrite, OperandFormat format = OperandFormat::kFloat32,
                 PrefetchRange prefetch = {});

// c[m,n] = a[m,k] b[n,k]^T, where k is a multiple of kLanes.
void run_gemm_nt(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k);
// The same for a small m, and a b of any floating-point dtype that is streamed from memory.
void run_gemm_nt(InputMatrix a, const View& b, OutputMatrix c, int64_t m, OperandFormat format);

// dst[n,m] = src[m,n]^T, where m and n are multiples of kLanes.
void transpose_matrix(InputMatrix src, OutputMatrix dst, int64_t m, int64_t n);

// An operand b[k,n] that many GEMMs with a small m reuse, packed into column panels in the microkernel's read order.
class PackedMatrix {
 public:
  explicit PackedMatrix(const View& b);
  // Converts `b` to `format` first.
  PackedMatrix(const View& b, OperandFormat format)
      : PackedMatrix(format == OperandFormat::kBFloat16Pairs ? GemmOperand::make_mn_major(b, format).as_view() : b) {}
  // The same for b^T [n,k], such as a linear layer's weight.
  static PackedMatrix from_transposed(const View& b_transposed, OperandFormat format) {
    return PackedMatrix(GemmOperand::make_k_major(b_transposed, format).as_view().transpose());
  }

  // c[m,pad_to_lanes(n)] = a[m,k] b, after converting `a` to `format`. It issues `prefetches` between blocks of k.
  void multiply(const View& a, OutputMatrix c, OperandFormat format,
                std::span<const PrefetchRange> prefetches = {}) const;
  // The same for m <= kTileRows rows of an `a` that is already in `format`, and is streamed from memory.
  void multiply_streamed_rows(InputMatrix a, OutputMatrix c, int64_t m, PrefetchRange prefetch,
                              OperandFormat format) const;
  // The same for one k block of a wider `a`. The next tile's rows are not contiguous, so each panel prefetches one.
  void multiply_k_block(InputMatrix a, OutputMatrix c, int64_t m, AccumulateMode mode) const;

 private:
  int64_t k_size_, n_size_;
  Scratch panels_;
};

}  // namespace summ
