// The C interface that Python calls, and its tensor type. Nothing here depends on torch.
#pragma once

#include <cstring>

#include "cuda/platform.cuh"

namespace summ {

enum DType : int64_t { kNone, kFloat, kBFloat16, kHalf, kInt64, kBool };

// A strided tensor of up to 3 dimensions, with strides in elements. kernels/cuda/library.py packs this struct.
struct TensorView {
  char* data;
  DType dtype;
  int64_t size[3], stride[3];

  __host__ __device__ explicit operator bool() const { return dtype != kNone; }

  template <typename T>
  __device__ T& at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return reinterpret_cast<T*>(data)[i * stride[0] + j * stride[1] + k * stride[2]];
  }
  // Returns 0 if the tensor is None.
  template <typename T>
  __device__ T load_or_zero(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return *this ? at<T>(i, j, k) : T(0.f);
  }
  // For a floating-point dtype that is known only at run time.
  __device__ float load_as_float(int64_t i, int64_t j, int64_t k) const {
    return dtype == kFloat  ? at<float>(i, j, k)
           : dtype == kHalf ? float(at<Half>(i, j, k))
                            : float(at<BFloat16>(i, j, k));
  }
  // Reads a boolean mask. If the mask is None, every position is valid.
  __device__ bool is_valid(int64_t i, int64_t j) const { return !*this || at<bool>(i, j); }
};

// Calls `function` with a value of the C++ type that corresponds to the floating-point `dtype`.
template <typename Function>
bool dispatch_dtype(DType dtype, const Function& function) {
  return dtype == kBFloat16 ? function(BFloat16()) : dtype == kHalf ? function(Half()) : function(float());
}

// Returns null if the kernels were launched, "" if the shape does not fit the device, and otherwise an error message.
template <typename Arguments>
const char* invoke_launcher(bool (*launcher)(const Arguments&, const LaunchContext&), const void* packed,
                            int64_t packed_bytes, int device_index, void* stream) {
  if (packed_bytes != sizeof(Arguments)) return "the size of the packed arguments does not match the kernel's struct";
  Arguments arguments;
  std::memcpy(&arguments, packed, packed_bytes);
  try {
    return launcher(arguments, {select_device(device_index), stream}) ? nullptr : "";
  } catch (const char* error) {
    return error;
  }
}

#define SUMM_EXPORT(name, launcher)                                                                       \
  extern "C" const char* name(const void* packed, int64_t packed_bytes, int device_index, void* stream) { \
    return summ::invoke_launcher(launcher, packed, packed_bytes, device_index, stream);                   \
  }

}  // namespace summ
