#include "cpu/view.h"

#include <algorithm>

#include "cpu/float_conversion.h"

namespace summ {
namespace {

template <typename Source, typename Destination>
void convert_elements(const Source* src, Destination* dst, int64_t count) {
  if constexpr (std::is_same_v<Source, Destination>) {
    std::copy_n(src, count, dst);
  } else {
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      if constexpr (std::is_same_v<Destination, float>) {
        const auto [low, high] = at::vec::convert_to_float<Source>(at::vec::Vectorized<Source>::loadu(src + i));
        low.store(dst + i);
        high.store(dst + i + kLanes);
      } else {
        at::vec::convert_from_float<Destination>(load(src + i), load(src + i + kLanes)).store(dst + i);
      }
    }
    for (; i < count; ++i) dst[i] = static_cast<Destination>(src[i]);
  }
}

}  // namespace

void View::copy_to(float* destination, float padding) const {
  dispatch_float_type(*this, [&](const auto* elements) {
    if (stride[0] == 1) return convert_elements(elements, destination, size[0]);
    for (int64_t i = 0; i < size[0]; ++i) destination[i] = elements[i * stride[0]];
  });
  std::fill(destination + size[0], destination + pad_to_lanes(size[0]), padding);
}

void View::add_to(float* accumulator) const {
  if (!defined) return;
  dispatch_float_type(*this, [&](const auto* elements) {
    if (stride[0] != 1) {
      for (int64_t i = 0; i < size[0]; ++i) accumulator[i] += static_cast<float>(elements[i * stride[0]]);
      return;
    }
    for_each_vector(size[0], [&](int64_t i, int64_t lanes) SUMM_INLINE_LAMBDA {
      (Vec::loadu(accumulator + i, lanes) + load_as_floats(elements + i, lanes)).store(accumulator + i, lanes);
    });
  });
}

void View::copy_from(const float* source) const {
  dispatch_float_type(*this, [&](auto* elements) { convert_elements(source, elements, size[0]); });
}

void View::fill(float value) const {
  dispatch_float_type(*this, [&]<typename T>(T* elements) { std::fill_n(elements, size[0], T(value)); });
}

}  // namespace summ
