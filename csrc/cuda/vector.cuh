// Vectorized loads and stores.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/platform.cuh"

namespace summ {

template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T data[kCount];
};

// The same bits as 32-bit words. nvcc would copy a vector of 16-bit elements one element at a time.
template <typename T, int kCount>
using Words = Vector<uint32_t, kCount * sizeof(T) / 4>;

template <typename T, int kCount>
__device__ Words<T, kCount> convert_to_words(const Vector<T, kCount>& vector) {
  Words<T, kCount> words;
  memcpy(&words, &vector, sizeof words);
  return words;
}

// For loads and stores, `address` must be aligned to the vector's size.
template <int kCount, typename T>
__device__ Vector<T, kCount> load_vector(const T* address) {
  return *reinterpret_cast<const Vector<T, kCount>*>(address);
}

template <typename T, int kCount>
__device__ void store_vector(void* address, const Vector<T, kCount>& vector) {
  *static_cast<Words<T, kCount>*>(address) = convert_to_words(vector);
}

template <typename To, typename From, int kCount>
__device__ Vector<To, kCount> convert_vector(const Vector<From, kCount>& vector) {
  Vector<To, kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.data[i] = To(vector.data[i]);
  return result;
}

}  // namespace summ
