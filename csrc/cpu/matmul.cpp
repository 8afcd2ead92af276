// out = a b + bias for large float32 matrices of any strides: the three GEMMs of a linear layer in training.
#include <numeric>

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

// A packed [kBlockK, kBlockN] block of b stays in the L2 cache while the rows of a are streamed.
constexpr int64_t kBlockN = 384, kBlockK = kLanes < 16 ? 192 : 384;
// Rows of a that are transposed together: a multiple of both kTileRows and kLanes.
constexpr int64_t kBlockM = 48;

// Returns `a` in place if it is row-major, and otherwise a row-major copy in `buffer`.
InputMatrix as_row_major(const View& a, const Scratch& buffer) {
  if (a.stride[1] == 1) return {a.data_as<float>(), a.stride[0]};
  const bool can_vectorize = a.stride[0] == 1 && a.size[0] % kLanes == 0;
  const int64_t tail_start = can_vectorize ? a.size[1] / kLanes * kLanes : 0;
  transpose_matrix({a.data_as<float>(), a.stride[1]}, buffer, tail_start, a.size[0]);
  for (int64_t i = 0; i < a.size[0] && tail_start < a.size[1]; ++i)
    a[i].narrow(0, tail_start, a.size[1] - tail_start).copy_to(buffer[i] + tail_start);
  return buffer;
}

void multiply_block(const View& a, const View& b, const View& bias, const View& out, const Scratch& a_buffer) {
  const int64_t k_size = a.size[1], block_k = pad_to_lanes(ceil_div(k_size, ceil_div(k_size, kBlockK)));
  const bool is_in_place = out.size[1] % kLanes == 0;  // otherwise a row's last vector store would overrun it
  const Scratch c_buffer(is_in_place ? 0 : kTileRows, out.size[1]);
  for (int64_t k_start = 0; k_start < k_size; k_start += block_k) {
    const int64_t k_count = std::min(block_k, k_size - k_start);
    const PackedMatrix packed_b(b.narrow(0, k_start, k_count));
    const auto mode = k_start > 0 || bias ? AccumulateMode::kAdd : AccumulateMode::kOverwrite;
    for (int64_t m_start = 0; m_start < a.size[0]; m_start += kBlockM) {
      const int64_t m_count = std::min(kBlockM, a.size[0] - m_start);
      const InputMatrix a_block = as_row_major(a.narrow(0, m_start, m_count).narrow(1, k_start, k_count), a_buffer);
      for (int64_t i = 0; i < m_count; i += kTileRows) {
        const int64_t m = std::min<int64_t>(kTileRows, m_count - i);
        const View tile = out.narrow(0, m_start + i, m);
        const auto c = is_in_place ? OutputMatrix(tile.data_as<float>(), tile.stride[0]) : OutputMatrix(c_buffer);
        for (int64_t row = 0; row < m; ++row) {
          if (k_start == 0 ? bool(bias) : !is_in_place) (k_start == 0 ? bias : tile[row]).copy_to(c[row]);
        }
        packed_b.multiply_k_block({a_block[i], a_block.stride}, c, m, mode);
        for (int64_t row = 0; !is_in_place && row < m; ++row) tile[row].copy_from(c[row]);
      }
    }
  }
}

}  // namespace

bool is_matmul_faster_than_torch() {
#ifdef CPU_CAPABILITY_AVX512
  return __builtin_cpu_is("amd");  // on AMD CPUs, MKL uses only half of the vector width
#else
  return false;
#endif
}

void matmul(View a, View b, View bias, View out) {
  const int64_t m = out.size[0], n = out.size[1], k = a.size[1];
  if (m == 0 || n == 0) return;
  if (k == 0) {
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j) out[i].at<float>(j) = bias ? bias.at<float>(j) : 0;
    }
    return;
  }
  const int64_t m_blocks = ceil_div(m, kBlockM), n_splits = ceil_div(n, kBlockN);
  const int64_t thread_count = choose_thread_count(m_blocks * ceil_div(n, kLanes), kBlockM * kLanes * k);
  // Each task packs its own blocks of b, so m is split only until the task count is a multiple of thread_count.
  const int64_t m_splits = std::min(m_blocks, thread_count / std::gcd(thread_count, n_splits));
  const int64_t block_n = ceil_div(ceil_div(n, n_splits), 64) * 64;
  advise_huge_pages(out);
  parallel_for_dynamic(n_splits * m_splits, m / m_splits * block_n * k, [&] {
    return [&, a_buffer = Scratch(kBlockM, kBlockK)](int64_t task) {
      const int64_t m_start = m_blocks * (task / n_splits) / m_splits * kBlockM, n_start = task % n_splits * block_n;
      const int64_t m_count = std::min(m_blocks * (task / n_splits + 1) / m_splits * kBlockM, m) - m_start;
      const int64_t n_count = std::min(block_n, n - n_start);
      if (n_count <= 0) return;
      multiply_block(a.narrow(0, m_start, m_count), b.narrow(1, n_start, n_count), bias.narrow(0, n_start, n_count),
                     out.narrow(0, m_start, m_count).narrow(1, n_start, n_count), a_buffer);
    };
  });
}

}  // namespace summ
