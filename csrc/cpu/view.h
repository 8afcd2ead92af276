// A non-owning strided tensor view. It confines torch's tensor headers, which are slow to compile, to bindings.cpp.
#pragma once

#include <array>
#include <cstdint>

namespace summ {

enum class DType { kFloat, kBFloat16, kHalf, kInt32, kInt64, kBool, kUInt8 };

inline constexpr int64_t kElementSizes[] = {4, 2, 2, 4, 8, 1, 1};  // in the order of DType

constexpr int64_t get_element_size(DType dtype) { return kElementSizes[static_cast<int>(dtype)]; }

// Strides are in elements. Python's None is an undefined view: it converts to false, as does every slice of it.
struct View {
  char* data = nullptr;
  bool defined = false;
  DType dtype = DType::kFloat;
  std::array<int64_t, 4> size{}, stride{};

  explicit operator bool() const { return defined; }

  // These four behave as the torch.Tensor methods do. `transpose` needs a two-dimensional view.
  View operator[](int64_t i) const {
    return {get_address(0, i), defined, dtype, {size[1], size[2], size[3], 0}, {stride[1], stride[2], stride[3], 0}};
  }
  View narrow(int dim, int64_t start, int64_t length) const {
    View result = *this;
    result.data = get_address(dim, start);
    result.size[dim] = length;
    return result;
  }
  View unsqueeze(int dim) const {
    View result = *this;
    for (int i = 3; i > dim; --i) result.size[i] = size[i - 1], result.stride[i] = stride[i - 1];
    result.size[dim] = result.stride[dim] = 1;
    return defined ? result : *this;
  }
  View transpose() const { return {data, defined, dtype, {size[1], size[0]}, {stride[1], stride[0]}}; }

  template <typename T>
  T* data_as() const {
    return reinterpret_cast<T*>(data);
  }

  // The remaining methods need a one-dimensional view. Those that return void do nothing if it is undefined.
  template <typename T>
  T& at(int64_t index) const {
    return data_as<T>()[index * stride[0]];
  }
  // Converts the elements to float, and appends `padding` up to a multiple of kLanes.
  void copy_to(float* destination, float padding = 0) const;
  void add_to(float* accumulator) const;
  // Returns the elements in place if they are contiguous floats, and otherwise a copy in `buffer`.
  const float* as_floats(float* buffer) const {
    if (dtype == DType::kFloat && stride[0] == 1) return data_as<float>();
    copy_to(buffer);
    return buffer;
  }
  // These two need a contiguous view, which every output is.
  void copy_from(const float* source) const;
  void fill(float value) const;

 private:
  char* get_address(int dim, int64_t i) const { return data ? data + i * stride[dim] * get_element_size(dtype) : data; }
};

}  // namespace summ
