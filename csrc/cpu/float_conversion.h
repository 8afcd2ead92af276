// Loads float32, bfloat16 and float16 elements as float32 vectors.
#pragma once

#include "cpu/simd.h"
#include "cpu/view.h"

namespace summ {

// Calls body(elements) with the view's data pointer, cast to its floating-point element type.
template <typename Body>
void dispatch_float_type(const View& view, const Body& body) {
  if (view.dtype == DType::kBFloat16) return body(view.data_as<c10::BFloat16>());
  if (view.dtype == DType::kHalf) return body(view.data_as<c10::Half>());
  body(view.data_as<float>());
}

// Loads the first `lanes` elements, and zeroes the remaining lanes.
template <typename T>
SUMM_INLINE Vec load_as_floats(const T* source, int64_t lanes) {
  if constexpr (std::is_same_v<T, float>) {
    return Vec::loadu(source, lanes);
  } else {
    if (lanes < kLanes) return std::get<0>(at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(source, lanes)));
    Vec result;
    at::vec::load_to_float<T>(source, result);
    return result;
  }
}

// Calls body(load_at), where load_at(i, j) loads matrix[i, j : j + kLanes] with zeros in the out-of-bounds lanes.
// The rows of `matrix` must be contiguous.
template <typename Body>
void dispatch_vector_loader(const View& matrix, const Body& body) {
  dispatch_float_type(matrix, [&](const auto* data) {
    body([data, size = matrix.size, stride = matrix.stride[0]](int64_t i, int64_t j) SUMM_INLINE_LAMBDA {
      if (i < size[0] && j + kLanes <= size[1]) return load_as_floats(data + i * stride + j, kLanes);
      return i < size[0] && j < size[1] ? load_as_floats(data + i * stride + j, size[1] - j) : Vec(0.f);
    });
  });
}

}  // namespace summ
