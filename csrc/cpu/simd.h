// SIMD primitives, written once for every instruction set that at::vec supports.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#define SUMM_INLINE inline __attribute__((always_inline))
#define SUMM_INLINE_LAMBDA __attribute__((always_inline))

namespace summ {

using Vec = at::vec::Vectorized<float>;
using IntVec = at::vec::Vectorized<int32_t>;
using at::vec::fmadd, at::vec::fnmadd;

constexpr int64_t kLanes = Vec::size();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The initial value of a running maximum. It is finite, so that -inf minus the maximum is -inf instead of NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
// A "padded" row has this length, so a vector loop over it needs no remainder iteration.
constexpr int64_t pad_to_lanes(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

SUMM_INLINE Vec load(const float* source) { return Vec::loadu(source); }

// Expands to body(0), ..., body(kCount - 1), so that arrays indexed by the argument can stay in registers.
template <int kCount, typename Body>
SUMM_INLINE void unroll(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>)
      SUMM_INLINE_LAMBDA { (body(kIndex), ...); }(std::make_integer_sequence<int, kCount>{});
}

// Calls body with min(count, kMax) as a compile-time constant. `count` must be at least 1.
template <int kMax, typename Body>
SUMM_INLINE void dispatch_count(int64_t count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return dispatch_count<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Zero vectors that can stay in registers. GCC initializes a default-constructed array in a loop, and then spills it.
template <int kCount>
SUMM_INLINE std::array<Vec, kCount> make_zeros() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) SUMM_INLINE_LAMBDA {
    return std::array<Vec, kCount>{(void(kIndex), Vec(0.f))...};
  }(std::make_integer_sequence<int, kCount>{});
}

SUMM_INLINE float reduce_sum(Vec x) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, x);
}
SUMM_INLINE float reduce_max(Vec x) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return at::vec::clamp_min(a, b); }, x);
}

namespace detail {

constexpr float kLn2 = 0.693147180559945f;
// Adding 1.5 * 2^23 rounds a small float to an integer, and leaves that integer in the low mantissa bits of the sum.
constexpr float kRoundingBias = 12582912.f;

// Returns 2^(n - 127) for x = kRoundingBias + n.
SUMM_INLINE Vec shift_to_exponent(Vec x) { return at::vec::cast<float>(at::vec::cast<int32_t>(x) << IntVec(23)); }

}  // namespace detail

// e^x for x <= 88, within 2 ulp. The result is exactly 0 below -87.7, including at -inf. NaN propagates.
SUMM_INLINE Vec exp(Vec x) {
  const Vec bias(detail::kRoundingBias + 127);
  x = at::vec::clamp_min(x, Vec(-88.f));
  const Vec rounded = fmadd(x, Vec(1 / detail::kLn2), bias);
  const Vec r = fnmadd(rounded - bias, Vec(detail::kLn2), x);
  Vec p = fmadd(Vec(0.008290314825f), r, Vec(0.04189793071f));  // minimax polynomial on |r| <= ln(2) / 2
  p = fmadd(p, r, Vec(0.1666763620f));
  p = fmadd(p, r, Vec(0.4999914952f));
  p = fmadd(p, r, Vec(0.9999997072f));
  return fmadd(p, r, Vec(1.f)) * detail::shift_to_exponent(rounded);
}

// In-place tanh with a relative error of 3e-7. The result is exactly +-1 when saturated. NaN propagates.
//
// Range reduction gives x = n ln(2) / 2 + r, and a continued fraction tanh(r) = odd / even. By the addition formula,
//   tanh(x) = (h (even + odd) + odd) / (h (even + odd) + even),   h = (2^n - 1) / 2,
// which takes one division. The stages are interleaved across the kCount vectors to hide instruction latency.
template <size_t kCount>
SUMM_INLINE void tanh(std::array<Vec, kCount>& x) {
  constexpr float kSaturationLimit = 16 * detail::kLn2;  // r is exactly 0 at this value
  const Vec bias(detail::kRoundingBias + 126);
  auto h = make_zeros<kCount>();
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
    x[i] = at::vec::clamp(x[i], Vec(-kSaturationLimit), Vec(kSaturationLimit));
    h[i] = fmadd(x[i], Vec(2 / detail::kLn2), bias);
  });
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
    x[i] = fnmadd(h[i] - bias, Vec(detail::kLn2 / 2), x[i]);
    h[i] = detail::shift_to_exponent(h[i]) - Vec(0.5f);
  });
  unroll<kCount>([&](int i) SUMM_INLINE_LAMBDA {
    const Vec square = x[i] * x[i];
    const Vec even = square + Vec(2.5f), odd = x[i] * fmadd(square, Vec(1.f / 6), Vec(2.5f)), sum = even + odd;
    x[i] = fmadd(h[i], sum, odd) / fmadd(h[i], sum, even);
  });
}

SUMM_INLINE Vec tanh(Vec x) {
  std::array<Vec, 1> vectors{x};
  tanh(vectors);
  return vectors[0];
}

// These two take padded rows.
SUMM_INLINE void add_row(float* accumulator, const float* addend, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) (load(accumulator + i) + load(addend + i)).store(accumulator + i);
}
SUMM_INLINE void scale_row(float* row, float scale, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) (load(row + i) * Vec(scale)).store(row + i);
}

// Calls body(offset, lanes) for each vector of an unpadded row. Only the last call can have lanes < kLanes.
template <typename Body>
SUMM_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Sums all lanes of term(i) for i = 0, kLanes, ... below `count`. Blocked summation limits the rounding error.
template <typename Term>
SUMM_INLINE float sum_vectors(int64_t count, const Term& term) {
  constexpr int64_t kBlockSize = 64 * kLanes;
  Vec total(0.f);
  for (int64_t start = 0; start < count; start += kBlockSize) {
    Vec partial(0.f);
    for (int64_t i = start, end = std::min(count, i + kBlockSize); i < end; i += kLanes) partial = partial + term(i);
    total = total + partial;
  }
  return reduce_sum(total);
}

// Sums a zero-padded row.
SUMM_INLINE float sum_row(const float* row, int64_t count) {
  return sum_vectors(count, [&](int64_t i) { return load(row + i); });
}

}  // namespace summ
