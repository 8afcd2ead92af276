// out = input weight^T + bias for 8-bit weights, which are streamed from memory in place. The input is quantized.
//
// Each output is a dot product whose vector lanes hold different channels. The lanes are summed last, so each lane of
// each chunk of a row has its own activation scale at no cost: an outlier coarsens only the channels of its lane, and
// no row depends on another. oneDNN and FBGEMM take one scale for a whole matrix.
#include <bit>

#include "cpu/int8_dot.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace summ {
namespace {

constexpr int kZeroPoint = 128, kMaxCode = 127;
// A tile has kLanes accumulators, which reduce to one vector.
constexpr int kRowsPerTile = 4, kFeaturesPerTile = kLanes / kRowsPerTile;
constexpr int64_t kFeaturesPerTask = 16;
// A tile's chunk of activations stays in the L1 cache.
constexpr int64_t kChunkChannels = 1024;
// A block of quantized rows stays in the L2 cache while the weight is streamed.
constexpr int64_t kBlockBytes = 128 * 1024;
constexpr int kCacheLineBytes = 64;

// Up to kChunkChannels channels of kRowsPerTile rows.
struct alignas(kCacheLineBytes) QuantizedChunk {
  int8_t codes[kChunkChannels / kCodesPerVector][kRowsPerTile][kCodesPerVector];
  float scales[kRowsPerTile][kLanes];
  IntLanes offsets[kRowsPerTile];  // cancel the weights' zero point

  // `count` is a multiple of kCodesPerVector. NaN or infinity makes a scale, and so the row's result, non-finite.
  void quantize_row(int row, const float* __restrict values, int64_t count) {
    compute_scales(row, values, count);
    float inverse_scales[kCodesPerVector];
    for (int lane = 0; lane < kLanes; ++lane)
      std::fill_n(inverse_scales + lane * kCodesPerLane, kCodesPerLane, 1 / scales[row][lane]);
    const IntLanes zero_points = IntLanes{} + kZeroPoint * 0x01010101u;
    IntLanes sums{};
    for (int64_t k = 0; k < count; k += kCodesPerVector) {
      int8_t* vector = codes[k / kCodesPerVector][row];
#pragma omp simd simdlen(kCodesPerVector)
      for (int i = 0; i < kCodesPerVector; ++i)
        vector[i] = std::bit_cast<int32_t>(values[k + i] * inverse_scales[i] + detail::kRoundingBias);
      accumulate_products<false>(sums, zero_points, load_lanes(vector));
    }
    offsets[row] = -sums;
  }

 private:
  // A lane's scale maps each value, and each pair's sum, to at most kMaxCode. Rounding adds at most 1 to a pair's sum,
  // as accumulate_products requires. Halving every code would too, but would lose a whole bit.
  void compute_scales(int row, const float* values, int64_t count) {
    constexpr int kPairCount = kCodesPerVector / 2;
    constexpr float kMinMagnitude = kMaxCode * std::numeric_limits<float>::min();  // keeps the inverse scale finite
    // The bits of magnitudes, which order NaN above infinity.
    const auto get_bits = [](float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; };
    int32_t maxima[kPairCount];
    std::fill_n(maxima, kPairCount, get_bits(kMinMagnitude));
    for (int64_t k = 0; k < count; k += kCodesPerVector) {
#pragma omp simd
      for (int i = 0; i < kPairCount; ++i) {
        const float even = values[k + 2 * i], odd = values[k + 2 * i + 1];
        maxima[i] = std::max(std::max(maxima[i], get_bits(even + odd)), std::max(get_bits(even), get_bits(odd)));
      }
    }
    for (int lane = 0; lane < kLanes; ++lane)
      scales[row][lane] = std::bit_cast<float>(std::max(maxima[2 * lane], maxima[2 * lane + 1])) / kMaxCode;
  }
};

// Prefetches the next task's weights at an even rate, while this task computes.
struct Prefetcher {
  uintptr_t address;
  int64_t step;

  SUMM_INLINE void advance() { __builtin_prefetch(reinterpret_cast<const void*>(address += step), 0, 2); }
};

// Returns a tile's dot products over `count` channels, as [kRowsPerTile, kFeaturesPerTile].
template <bool kHasVnni>
SUMM_INLINE Vec multiply_tile(const QuantizedChunk& chunk, std::array<const uint8_t*, kFeaturesPerTile> weights,
                              int64_t count, Prefetcher& prefetcher) {
  asm("" ::: "memory");  // otherwise GCC hoists the offsets and scales into registers, and spills the weights
  IntLanes sums[kLanes];
  unroll<kLanes>([&](int i) SUMM_INLINE_LAMBDA { sums[i] = chunk.offsets[i / kFeaturesPerTile]; });
  const auto* codes = chunk.codes;
  for (int64_t k = 0; k < count; k += kCodesPerVector, ++codes) {
    IntLanes weight_vectors[kFeaturesPerTile];
    unroll<kFeaturesPerTile>([&](int i) SUMM_INLINE_LAMBDA {
      weight_vectors[i] = load_lanes(weights[i] + k);
      keep_in_register(weight_vectors[i]);
    });
    unroll<ceil_div(kFeaturesPerTile * kCodesPerVector, kCacheLineBytes)>(
        [&](int) SUMM_INLINE_LAMBDA { prefetcher.advance(); });
    unroll<kRowsPerTile>([&](int row) SUMM_INLINE_LAMBDA {
      IntLanes row_codes = load_lanes((*codes)[row]);
      keep_in_register(row_codes);
      unroll<kFeaturesPerTile>([&](int i) SUMM_INLINE_LAMBDA {
        accumulate_products<kHasVnni>(sums[row * kFeaturesPerTile + i], weight_vectors[i], row_codes);
      });
    });
  }
  auto products = make_zeros<kLanes>();
  unroll<kLanes>([&](int i) SUMM_INLINE_LAMBDA {
    products[i] = convert_to_floats(sums[i]) * load(chunk.scales[i / kFeaturesPerTile]);
  });
  return reduce_each(products);
}

// A block of input rows, quantized once and multiplied by every weight row.
template <bool kHasVnni>
class QuantizedBlock {
 public:
  // `width` is the weight's, to which the rows are padded with zeros.
  QuantizedBlock(const View& input, int64_t width)
      : width_(width),
        tile_count_(ceil_div(input.size[0], kRowsPerTile)),
        chunk_count_(ceil_div(width, kChunkChannels)),
        memory_(c10::GetCPUAllocator()->allocate(tile_count_ * chunk_count_ * sizeof(QuantizedChunk))) {
    parallel_for_static(tile_count_, 16 * kRowsPerTile * width,
                        [&] { return [&](int64_t tile) { quantize_tile(input, tile); }; });
  }

  // Computes the columns of `out` for at most kFeaturesPerTask weight rows.
  void compute_features(const View& weight, const float* scales, const float* bias, const View& out) const {
    constexpr int64_t kBytesPerPrefetch = std::min(kFeaturesPerTile * kCodesPerVector, kCacheLineBytes);
    const int64_t count = weight.size[0];
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weight.data) + count * weight.stride[0],
                          ceil_div(kBytesPerPrefetch, tile_count_)};
    for (int64_t tile = 0; tile < tile_count_; ++tile) {
      auto tile_sums = make_zeros<kFeaturesPerTask / kFeaturesPerTile>();
      for (int64_t k = 0; k < width_; k += kChunkChannels) {
        for (int64_t feature = 0; feature < count; feature += kFeaturesPerTile) {
          std::array<const uint8_t*, kFeaturesPerTile> weights;  // a partial tile repeats the last row
          for (int i = 0; i < kFeaturesPerTile; ++i)
            weights[i] = weight.data_as<uint8_t>() + std::min(feature + i, count - 1) * weight.stride[0] + k;
          Vec& sum = tile_sums[feature / kFeaturesPerTile];
          sum = sum +
                multiply_tile<kHasVnni>(get_chunk(tile, k), weights, std::min(kChunkChannels, width_ - k), prefetcher);
        }
      }
      float sums[kRowsPerTile][kFeaturesPerTask];
      unroll<kFeaturesPerTask / kFeaturesPerTile>([&](int i) SUMM_INLINE_LAMBDA {
        float values[kRowsPerTile][kFeaturesPerTile];
        tile_sums[i].store(values);
        for (int row = 0; row < kRowsPerTile; ++row)
          std::memcpy(sums[row] + i * kFeaturesPerTile, values[row], sizeof(values[row]));
      });
      for (int64_t row = tile * kRowsPerTile; row < std::min((tile + 1) * kRowsPerTile, out.size[0]); ++row) {
        for_each_vector(count, [&](int64_t i, int64_t lanes) SUMM_INLINE_LAMBDA {
          const Vec addend = bias ? Vec::loadu(bias + i, lanes) : Vec(0.f);
          fmadd(load(sums[row % kRowsPerTile] + i), Vec::loadu(scales + i, lanes), addend)
              .store(out[row].data_as<float>() + i, lanes);
        });
      }
    }
  }

 private:
  QuantizedChunk& get_chunk(int64_t tile, int64_t channel) const {
    return static_cast<QuantizedChunk*>(memory_.get())[tile * chunk_count_ + channel / kChunkChannels];
  }

  void quantize_tile(const View& input, int64_t tile) const {
    float buffer[kChunkChannels];
    for (int row = 0; row < kRowsPerTile; ++row) {  // a partial tile repeats the last row
      const View source = input[std::min(tile * kRowsPerTile + row, input.size[0] - 1)];
      for (int64_t k = 0; k < width_; k += kChunkChannels) {
        const int64_t padded_count = std::min(kChunkChannels, width_ - k);
        const View values = source.narrow(0, k, std::min(padded_count, source.size[0] - k));
        const bool is_padded = values.size[0] < padded_count;
        if (is_padded) {
          values.copy_to(buffer);
          std::fill(buffer + values.size[0], buffer + padded_count, 0.f);
        }
        get_chunk(tile, k).quantize_row(row, is_padded ? buffer : values.as_floats(buffer), padded_count);
      }
    }
  }

  int64_t width_, tile_count_, chunk_count_;
  c10::DataPtr memory_;
};

template <bool kHasVnni>
void run_int8_linear(const View& input, const View& weight, const View& scales, const View& bias, const View& out) {
  const int64_t row_count = input.size[0], feature_count = weight.size[0], width = weight.size[1];
  const int64_t row_bytes = std::max(width, kChunkChannels);
  const int64_t block_rows = std::max<int64_t>(kBlockBytes / row_bytes / 32, 1) * 32;
  const int64_t block_count = ceil_div(row_count, block_rows), block_cost = block_rows * width * feature_count;
  advise_huge_pages(out);
  // With too few blocks to balance the threads, a cost of 0 makes this loop serial and the inner loops parallel.
  parallel_for(block_count, block_count < 16 * at::get_num_threads() ? 0 : block_cost, [&](int64_t index) {
    const int64_t first_row = index * block_rows, rows = std::min(block_rows, row_count - first_row);
    const QuantizedBlock<kHasVnni> block(input.narrow(0, first_row, rows), width);
    const int64_t task_cost = kFeaturesPerTask * width * std::max<int64_t>(rows, kRowsPerTile);
    parallel_for_static(ceil_div(feature_count, kFeaturesPerTask), task_cost, [&] {
      return [&](int64_t task) {
        const int64_t first = task * kFeaturesPerTask, count = std::min(kFeaturesPerTask, feature_count - first);
        block.compute_features(weight.narrow(0, first, count), scales[first].data_as<float>(),
                               bias[first].data_as<float>(), out.narrow(0, first_row, rows).narrow(1, first, count));
      };
    });
  });
}

}  // namespace

void int8_linear(View input, View weight, View scales, View bias, View out) {
#ifdef CPU_CAPABILITY_AVX512
  if (__builtin_cpu_supports("avx512vnni")) return run_int8_linear<true>(input, weight, scales, bias, out);
#endif
  run_int8_linear<false>(input, weight, scales, bias, out);
}

}  // namespace summ
