// Integer dot products of unsigned 8-bit weights with signed 8-bit activation codes, for each instruction set.
#pragma once

#include <cstring>

#include "cpu/simd.h"

namespace summ {

constexpr int kCodesPerLane = 4, kCodesPerVector = kCodesPerLane * kLanes;

// Compiler vectors, because at::vec has no widening multiplication. Unsigned lanes wrap without undefined behavior.
using IntLanes = uint32_t __attribute__((vector_size(kCodesPerVector)));
using SignedLanes = int32_t __attribute__((vector_size(kCodesPerVector)));
using FloatLanes = float __attribute__((vector_size(kCodesPerVector)));

SUMM_INLINE IntLanes load_lanes(const void* source) {
  IntLanes lanes;
  std::memcpy(&lanes, source, sizeof(lanes));
  return lanes;
}

// Without this, GCC reloads an operand for each use, and copies each accumulator in every iteration.
SUMM_INLINE void keep_in_register([[maybe_unused]] IntLanes& lanes) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  asm("" : "+v"(lanes));
#endif
}

// Adds to each lane of `sums` the products of that lane's weights and codes.
//
// Without VNNI, the products of codes 2i and 2i + 1 are added in 16 bits, with saturation. So the magnitude of those
// codes' sum must be at most 128: 255 * 128 fits, and then every instruction set gives the exact result.
template <bool kHasVnni>
SUMM_INLINE void accumulate_products(IntLanes& sums, IntLanes weights, IntLanes codes) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kHasVnni) {  // assembly, because the library is compiled for any AVX-512 CPU
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(codes));
  } else {
    sums += IntLanes(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(weights), __m512i(codes)), _mm512_set1_epi16(1)));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  sums += IntLanes(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(weights), __m256i(codes)), _mm256_set1_epi16(1)));
#else
  using Shorts = int16_t __attribute__((vector_size(kCodesPerVector)));
  const IntLanes pairs = IntLanes(Shorts(weights & 0xff00ff) * (Shorts(codes << 8 & 0xff00ff00) >> 8) +
                                  Shorts(weights >> 8 & 0xff00ff) * (Shorts(codes) >> 8));
  sums += IntLanes((SignedLanes(pairs << 16) >> 16) + (SignedLanes(pairs) >> 16));
#endif
  keep_in_register(sums);
}

SUMM_INLINE Vec convert_to_floats(IntLanes sums) {
  const FloatLanes floats = __builtin_convertvector(SignedLanes(sums), FloatLanes);
  return Vec::loadu(&floats);
}

// Lane i of the result is the sum of the lanes of x[i]. Every sum is added in the same order.
SUMM_INLINE Vec reduce_each(std::array<Vec, kLanes> x) {
#ifdef CPU_CAPABILITY_AVX2
  const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
  return _mm256_add_ps(_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31));
#else
  // A binary tree in which node kLanes + i has the children 2i and 2i + 1, and is stored at its index modulo kLanes.
  unroll<kLanes - 1>([&](int i) SUMM_INLINE_LAMBDA {
    const auto [even, odd] = at::vec::deinterleave2(x[2 * i % kLanes], x[(2 * i + 1) % kLanes]);
    x[i] = even + odd;
  });
  return x[kLanes - 2];
#endif
}

}  // namespace summ
