// Counter-based dropout. No mask is stored: the backward pass recomputes it from the same seed.
#pragma once

#include <cmath>

#include "cpu/simd.h"
#include "cpu/view.h"

namespace summ {

// The hash that kernels/reference/dropout.py defines, for one head. An undefined `seed` disables dropout.
class Dropout {
 public:
  Dropout(const View& seed, double dropout_p, int64_t head)
      : enabled_(seed),
        head_hash_(seed ? mix_bits<uint32_t>(seed.at<int64_t>(0) + head) : 0),
        row_seed_(seed ? seed.at<int64_t>(1) : 0),
        threshold_(std::nearbyint(dropout_p * (1 << 24))),
        dropout_scale_(dropout_p < 1 ? 1 / (1 - dropout_p) : 0) {}

  explicit operator bool() const { return enabled_; }
  // The counter of element (i, j) is hash_row(i) + hash_column(j).
  int32_t hash_row(int64_t i) const { return mix_bits<uint32_t>(head_hash_ ^ (row_seed_ + i * kGoldenRatio)); }
  static int32_t hash_column(int64_t j) { return static_cast<uint32_t>(j * kGoldenRatio); }
  // Each lane is 0 if its element is dropped, and 1 / (1 - dropout_p) otherwise.
  SUMM_INLINE Vec compute_factors(IntVec counters) const {
    return at::vec::cast<float>(shift_right(mix_bits(counters), 8) >= IntVec(threshold_)) & Vec(dropout_scale_);
  }
  SUMM_INLINE Vec compute_factors(const int32_t* row_hashes, int64_t j) const {
    return compute_factors(IntVec::loadu(row_hashes) + IntVec(hash_column(j)));
  }

 private:
  static constexpr uint32_t kGoldenRatio = 0x9E3779B9;

  // Logical shifts. IntVec's operator>> is arithmetic.
  static SUMM_INLINE uint32_t shift_right(uint32_t x, int bits) { return x >> bits; }
  static SUMM_INLINE IntVec shift_right(IntVec x, int bits) { return (x >> IntVec(bits)) & IntVec(~0u >> bits); }
  template <typename T>
  static SUMM_INLINE T mix_bits(T x) {
    x = (x ^ shift_right(x, 16)) * T(0x7FEB352D);
    x = (x ^ shift_right(x, 15)) * T(0x846CA68B);
    return x ^ shift_right(x, 16);
  }

  bool enabled_;
  uint32_t head_hash_, row_seed_;
  int32_t threshold_;
  float dropout_scale_;
};

}  // namespace summ
