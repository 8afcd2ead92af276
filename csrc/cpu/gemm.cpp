#include "cpu/gemm.h"

#include "cpu/float_conversion.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

// The accumulator tile takes the registers that the operands leave free: 12 of 16 in AVX2, 24 of 32 in AVX-512 or NEON.
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int64_t kTileWidth = kTileVectors * kLanes;
// A [kBlockK, kTileWidth] block of b stays in the L1 cache while a column of tiles reuses it.
constexpr int64_t kBlockK = std::min<int64_t>(320, 6144 / kTileWidth);
constexpr int64_t kStreamedBBlockK = 8;
// A [kTileRows, kStreamedABlockK] block of a stays in the L1 cache while every panel of b reuses it.
constexpr int64_t kStreamedABlockK = 1024;
// Up to this n, the summation order depends on k alone. Attention's backward relies on it to recompute scores exactly.
constexpr int64_t kMaxReproducibleN = 128;
constexpr int64_t kCacheLineBytes = 64;

// Each iteration of a k loop prefetches the cache line at `address`, and then advances it by `step` bytes.
struct Prefetcher {
  const char* address;
  int64_t step;

  // For an empty range it stays at `cached_address`, because prefetching an unmapped address costs a page walk.
  static Prefetcher from_range(PrefetchRange range, int64_t iteration_count, const float* cached_address) {
    if (range.byte_count == 0) return {reinterpret_cast<const char*>(cached_address), 0};
    return {range.data, ceil_div(range.byte_count, std::max<int64_t>(1, iteration_count))};
  }
};

template <OperandFormat kFormat>
SUMM_INLINE Vec multiply_add(Vec a, Vec b, Vec accumulator) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (kFormat == OperandFormat::kBFloat16Pairs) {
    __m512 result = accumulator;  // inline assembly, because the intrinsic needs a separate build with -mavx512bf16
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(__m512(a)), "v"(__m512(b)));
    return result;
  }
#endif
  return fmadd(a, b, accumulator);
}

// Calls body with `format` as a compile-time constant.
template <typename Body>
SUMM_INLINE void dispatch_format([[maybe_unused]] OperandFormat format, const Body& body) {
#ifdef CPU_CAPABILITY_AVX512
  constexpr auto kPairs = OperandFormat::kBFloat16Pairs;
  if (format == kPairs) return body(std::integral_constant<OperandFormat, kPairs>{});
#endif
  body(std::integral_constant<OperandFormat, OperandFormat::kFloat32>{});
}

// Computes a [kRows, kVectors * kLanes] tile of c as a sum of outer products, with the accumulators in registers.
template <bool kTransposeA, int kRows, int kVectors, OperandFormat kFormat>
__attribute__((noinline)) void run_microkernel(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t k_size,
                                               bool accumulate, Prefetcher prefetcher) {
  constexpr int kCount = kRows * kVectors;
  auto sums = make_zeros<kCount>();
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA { __builtin_prefetch(c[i / kVectors] + i % kVectors * kLanes, 1); });
  for (int64_t k = 0; k < k_size; ++k) {
    // A short tile has too few FMAs to hide a cache miss on b, so it prefetches run_blocked_gemm's next k block.
    if constexpr (kRows < 4) __builtin_prefetch(b[k + kStreamedBBlockK]);
    __builtin_prefetch(prefetcher.address + k * prefetcher.step);
    auto b_row = make_zeros<kVectors>();
    unroll<kVectors>([&](int j) SUMM_INLINE_LAMBDA { b_row[j] = load(b[k] + j * kLanes); });
    unroll<kRows>([&](int i) SUMM_INLINE_LAMBDA {
      const Vec a_element(kTransposeA ? a[k][i] : a[i][k]);
      unroll<kVectors>([&](int j) SUMM_INLINE_LAMBDA {
        sums[i * kVectors + j] = multiply_add<kFormat>(a_element, b_row[j], sums[i * kVectors + j]);
      });
    });
  }
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
    float* destination = c[i / kVectors] + i % kVectors * kLanes;
    (accumulate ? sums[i] + load(destination) : sums[i]).store(destination);
  });
}

// Runs the microkernel for the first min(m, kTileRows) rows and min(n, kTileWidth) columns of c.
template <bool kTransposeA, OperandFormat kFormat>
SUMM_INLINE void compute_tile(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k_size,
                              bool accumulate, Prefetcher prefetcher) {
  dispatch_count<kTileRows>(m, [&](auto rows) SUMM_INLINE_LAMBDA {
    dispatch_count<kTileVectors>(n / kLanes, [&](auto vectors) SUMM_INLINE_LAMBDA {
      run_microkernel<kTransposeA, rows(), vectors(), kFormat>(a, b, c, k_size, accumulate, prefetcher);
    });
  });
}

// Computes the first min(n, kTileWidth) columns of c, and advances `prefetcher`.
template <bool kTransposeA, OperandFormat kFormat>
void compute_panel(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k_size, bool accumulate,
                   Prefetcher& prefetcher) {
  for (int64_t row = 0, row_count; row < m; row += row_count, prefetcher.address += k_size * prefetcher.step) {
    // The last two tiles split their rows evenly, since one or two rows have too few accumulators to hide FMA latency.
    const int64_t remaining = m - row;
    row_count = remaining <= kTileRows ? remaining : std::min<int64_t>(kTileRows, ceil_div(remaining, 2));
    compute_tile<kTransposeA, kFormat>({kTransposeA ? a.data + row : a[row], a.stride}, b, {c[row], c.stride},
                                       row_count, n, k_size, accumulate, prefetcher);
  }
}

template <bool kTransposeA, OperandFormat kFormat>
void run_blocked_gemm(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k,
                      AccumulateMode mode, PrefetchRange prefetch) {
  // A single row of tiles reuses nothing of a wide b, so small k blocks make the reads of b sequential.
  const int64_t max_block_k = m <= kTileRows && n > kMaxReproducibleN ? kStreamedBBlockK : kBlockK;
  const int64_t block_count = std::max<int64_t>(1, ceil_div(k, max_block_k)), block_k = ceil_div(k, block_count);
  auto prefetcher = Prefetcher::from_range(prefetch, ceil_div(m, kTileRows) * ceil_div(n, kTileWidth) * k, c.data);
  for (int64_t block = 0; block < block_count; ++block) {
    const int64_t start = block * block_k, k_size = std::min(block_k, k - start);
    const InputMatrix a_block(kTransposeA ? a[start] : a.data + start, a.stride);
    for (int64_t column = 0; column < n; column += kTileWidth) {
      compute_panel<kTransposeA, kFormat>(a_block, {b[start] + column, b.stride}, {c.data + column, c.stride}, m,
                                          n - column, k_size, block > 0 || mode == AccumulateMode::kAdd, prefetcher);
    }
  }
}

// Computes a [kRows, kColumns] tile of c = a b^T as dot products that are vectorized along k.
template <int kRows, int kColumns, OperandFormat kFormat, typename T>
void run_dot_microkernel(InputMatrix a, MatrixRef<const T> b, OutputMatrix c, int64_t k_size, Prefetcher prefetcher) {
  auto sums = make_zeros<kRows * kColumns>();
  for (int64_t k = 0; k < k_size; k += kLanes, prefetcher.address += prefetcher.step) {
    auto a_vectors = make_zeros<kRows>();
    unroll<kRows>([&](int i) SUMM_INLINE_LAMBDA { a_vectors[i] = load(a[i] + k); });
    unroll<kColumns>([&](int j) SUMM_INLINE_LAMBDA {
      __builtin_prefetch(prefetcher.address + j * b.stride * sizeof(T));
      const Vec b_vector = load_as_floats(b[j] + k, kLanes);
      unroll<kRows>([&](int i) SUMM_INLINE_LAMBDA {
        sums[i * kColumns + j] = multiply_add<kFormat>(a_vectors[i], b_vector, sums[i * kColumns + j]);
      });
    });
  }
  unroll<kRows * kColumns>([&](int i) SUMM_INLINE_LAMBDA { c[i / kColumns][i % kColumns] = reduce_sum(sums[i]); });
}

template <OperandFormat kFormat, typename T>
void run_dot_gemm(InputMatrix a, MatrixRef<const T> b, OutputMatrix c, int64_t m, int64_t n, int64_t k) {
  constexpr int kRows = 4, kColumns = 3;
  for (int64_t column = 0; m > 0 && column < n; column += kColumns) {
    // The tiles of one column of c each prefetch a part of the next column's rows of b.
    Prefetcher prefetcher{reinterpret_cast<const char*>(b[column + kColumns]),
                          ceil_div(kLanes * sizeof(T), ceil_div(m, kRows))};
    for (int64_t row = 0; row < m; row += kRows, prefetcher.address += k / kLanes * prefetcher.step) {
      dispatch_count<kRows>(m - row, [&](auto rows) {
        dispatch_count<kColumns>(n - column, [&](auto columns) {
          run_dot_microkernel<rows(), columns(), kFormat, T>({a[row], a.stride}, {b[column], b.stride},
                                                             {c[row] + column, c.stride}, k, prefetcher);
        });
      });
    }
  }
}

// Copies b [k, n <= kTileWidth] to `panel` as zero-padded float rows.
void pack_panel(const View& b, OutputMatrix panel) {
  const int64_t k_size = b.size[0], n_size = b.size[1];
  if (b.stride[0] == 1) {
    for (int64_t column = 0; column < n_size; column += kLanes) {
      const View block = b.transpose().narrow(0, column, std::min(kLanes, n_size - column));
      const OutputMatrix destination(panel.data + column, panel.stride);
      if (block.size[0] == kLanes) {
        transpose_matrix(FloatRows(block), destination, kLanes, pad_to_lanes(k_size));
        continue;
      }
      const Scratch padded_block(kLanes, k_size);
      padded_block.fill_zero();
      for (int64_t j = 0; j < block.size[0]; ++j) block[j].copy_to(padded_block[j]);
      transpose_matrix(padded_block, destination, kLanes, pad_to_lanes(k_size));
    }
  } else if (b.stride[1] == 1) {
    dispatch_vector_loader(b, [&](const auto& load_at) {
      for (int64_t k = 0; k < k_size; ++k) {
        for (int64_t j = 0; j < n_size; j += kLanes) load_at(k, j).store(panel[k] + j);
      }
    });
  } else {
    for (int64_t k = 0; k < k_size; ++k) b[k].copy_to(panel[k]);
  }
}

}  // namespace

void run_gemm(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k, AccumulateMode mode,
              OperandFormat format, PrefetchRange prefetch) {
  k = count_k_steps(k, format);
  dispatch_format(format, [&](auto tag) { run_blocked_gemm<false, tag()>(a, b, c, m, n, k, mode, prefetch); });
}

void run_gemm_tn(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k, AccumulateMode mode,
                 OperandFormat format, PrefetchRange prefetch) {
  k = count_k_steps(k, format);
  dispatch_format(format, [&](auto tag) { run_blocked_gemm<true, tag()>(a, b, c, m, n, k, mode, prefetch); });
}

void run_gemm_nt(InputMatrix a, InputMatrix b, OutputMatrix c, int64_t m, int64_t n, int64_t k) {
  run_dot_gemm<OperandFormat::kFloat32>(a, b, c, m, n, k);
}

void run_gemm_nt(InputMatrix a, const View& b, OutputMatrix c, int64_t m, OperandFormat format) {
  dispatch_float_type(b, [&]<typename T>(const T* data) {
    const MatrixRef<const T> b_rows(data, b.stride[0]);
    dispatch_format(format, [&](auto tag) {  // a matrix of pairs has the dtype float32
      run_dot_gemm<std::is_same_v<T, float> ? tag() : OperandFormat::kFloat32>(a, b_rows, c, m, b.size[0], b.size[1]);
    });
  });
}

// `flatten` inlines transpose_mxn, so that the block size is a constant and each block stays in registers.
__attribute__((flatten)) void transpose_matrix(InputMatrix src, OutputMatrix dst, int64_t m, int64_t n) {
  for (int64_t i = 0; i < m; i += kLanes) {
    for (int64_t j = 0; j < n; j += kLanes)
      at::vec::transpose_mxn<float, kLanes, kLanes>(src[i] + j, src.stride, dst[j] + i, dst.stride);
  }
}

PackedMatrix::PackedMatrix(const View& b)
    : k_size_(b.size[0]),
      n_size_(pad_to_lanes(b.size[1])),
      panels_(ceil_div(n_size_, kTileWidth), pad_to_lanes(k_size_) * kTileWidth) {
  parallel_for_static(ceil_div(n_size_, kTileWidth), k_size_ * kTileWidth * 16, [&] {
    return [&](int64_t panel) {
      const int64_t column = panel * kTileWidth;
      pack_panel(b.narrow(1, column, std::min(kTileWidth, b.size[1] - column)), {panels_[panel], kTileWidth});
    };
  });
}

void PackedMatrix::multiply_streamed_rows(InputMatrix a, OutputMatrix c, int64_t m, PrefetchRange prefetch,
                                          OperandFormat format) const {
  const int64_t panel_count = ceil_div(n_size_, kTileWidth);
  const int64_t block_count = std::max<int64_t>(1, k_size_ / kStreamedABlockK);
  auto prefetcher = Prefetcher::from_range(prefetch, panel_count * k_size_, c.data);
  for (int64_t block = 0; block < block_count; ++block) {
    const int64_t start = k_size_ * block / block_count, block_k = k_size_ * (block + 1) / block_count - start;
    for (int64_t panel = 0; panel < panel_count; ++panel, prefetcher.address += block_k * prefetcher.step) {
      const int64_t column = panel * kTileWidth;
      dispatch_format(format, [&](auto tag) SUMM_INLINE_LAMBDA {
        compute_tile<false, tag()>({a.data + start, a.stride}, {panels_[panel] + start * kTileWidth, kTileWidth},
                                   {c.data + column, c.stride}, m, n_size_ - column, block_k, block > 0, prefetcher);
      });
    }
  }
}

void PackedMatrix::multiply_k_block(InputMatrix a, OutputMatrix c, int64_t m, AccumulateMode mode) const {
  for (int64_t panel = 0, column = 0; column < n_size_; ++panel, column += kTileWidth) {
    const Prefetcher prefetcher{reinterpret_cast<const char*>(a[m + panel % kTileRows]), sizeof(float)};
    compute_tile<false, OperandFormat::kFloat32>(a, {panels_[panel], kTileWidth}, {c.data + column, c.stride}, m,
                                                 n_size_ - column, k_size_, mode == AccumulateMode::kAdd, prefetcher);
  }
}

void PackedMatrix::multiply(const View& a_view, OutputMatrix c, OperandFormat format,
                            std::span<const PrefetchRange> prefetches) const {
  const auto a = GemmOperand::make_k_major(a_view, format);
  const int64_t m = a_view.size[0];
  const int64_t panel_count = ceil_div(n_size_, kTileWidth), block_count = std::max<int64_t>(1, k_size_ / kBlockK);
  parallel_for(panel_count, std::max<int64_t>(m, kTileRows) * k_size_ * kTileWidth, [&](int64_t panel) {
    const int64_t column = panel * kTileWidth;
    for (int64_t block = 0; block < block_count; ++block) {
      const int64_t start = k_size_ * block / block_count, end = k_size_ * (block + 1) / block_count;
      for (size_t i = panel * block_count + block; i < prefetches.size(); i += panel_count * block_count) {
        for (int64_t offset = 0; offset < prefetches[i].byte_count; offset += kCacheLineBytes)
          __builtin_prefetch(prefetches[i].data + offset, 0, 2);
      }
      // The next block of b follows this one in memory.
      Prefetcher prefetcher{reinterpret_cast<const char*>(panels_[panel] + end * kTileWidth),
                            ceil_div(kTileWidth * sizeof(float), std::max<int64_t>(1, ceil_div(m, kTileRows)))};
      const InputMatrix a_block(a[0] + start, a.stride()), b_block(panels_[panel] + start * kTileWidth, kTileWidth);
      dispatch_format(format, [&](auto tag) {
        compute_panel<false, tag()>(a_block, b_block, {c.data + column, c.stride}, m, n_size_ - column, end - start,
                                    block > 0, prefetcher);
      });
    }
  });
}

}  // namespace summ
