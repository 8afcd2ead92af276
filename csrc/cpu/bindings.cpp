#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "cpu/kernels.h"

namespace {

summ::DType get_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return summ::DType::kFloat;
    case at::kBFloat16:
      return summ::DType::kBFloat16;
    case at::kHalf:
      return summ::DType::kHalf;
    case at::kInt:
      return summ::DType::kInt32;
    case at::kLong:
      return summ::DType::kInt64;
    case at::kBool:
      return summ::DType::kBool;
    case at::kByte:
      return summ::DType::kUInt8;
    default:
      TORCH_CHECK(false, "the CPU kernels do not support dtype ", tensor.scalar_type());
  }
}

}  // namespace

// Converts a tensor or None to a View. The Python call's arguments keep the storage alive.
template <>
struct pybind11::detail::type_caster<summ::View> {
  PYBIND11_TYPE_CASTER(summ::View, const_name("torch.Tensor | None"));

  bool load(handle object, bool) {
    if (object.is_none()) return true;
    if (!THPVariable_Check(object.ptr())) return false;
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    TORCH_CHECK(tensor.is_cpu() && tensor.dim() <= 4, "the CPU kernels need CPU tensors with at most 4 dimensions");
    value = {static_cast<char*>(tensor.data_ptr()), true, get_dtype(tensor)};
    std::copy_n(tensor.sizes().begin(), tensor.dim(), value.size.begin());
    std::copy_n(tensor.strides().begin(), tensor.dim(), value.stride.begin());
    return true;
  }
};

// Converts the named tuple by position, which is faster than by attribute name. A different field count is an error.
template <>
struct pybind11::detail::type_caster<summ::AttentionOptions> {
  PYBIND11_TYPE_CASTER(summ::AttentionOptions, const_name("AttentionOptions"));
  using Fields = std::tuple<summ::View, summ::View, summ::View, summ::View, summ::View, summ::View, summ::View, int64_t,
                            int64_t, bool, double, double, double>;

  bool load(handle object, bool) {
    value = std::apply([](const auto&... fields) { return summ::AttentionOptions{fields...}; }, object.cast<Fields>());
    return true;
  }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  const auto bind_kernel = [&](const char* name, auto* kernel) {
    module.def(name, torch::wrap_pybind_function_no_gil(*kernel));
  };
  bind_kernel("pointer_forward", summ::pointer_forward);
  bind_kernel("pointer_steps_backward", summ::pointer_steps_backward);
  bind_kernel("pointer_scores_backward", summ::pointer_scores_backward);
  bind_kernel("decoder_forward", summ::decoder_forward);
  bind_kernel("decoder_backward", summ::decoder_backward);
  bind_kernel("copy_loss", summ::copy_loss);
  bind_kernel("copy_log_probs_forward", summ::copy_log_probs_forward);
  bind_kernel("copy_log_probs_backward", summ::copy_log_probs_backward);
  bind_kernel("attention_forward", summ::attention_forward);
  bind_kernel("attention_backward", summ::attention_backward);
  bind_kernel("segment_pool_forward", summ::segment_pool_forward);
  bind_kernel("segment_pool_backward", summ::segment_pool_backward);
  bind_kernel("indexed_attention", summ::indexed_attention);
  bind_kernel("decode_step", summ::decode_step);
  bind_kernel("advance_beams", summ::advance_beams);
  bind_kernel("linear", summ::linear);
  bind_kernel("int8_linear", summ::int8_linear);
  bind_kernel("is_matmul_faster_than_torch", summ::is_matmul_faster_than_torch);
  bind_kernel("matmul", summ::matmul);
  bind_kernel("dropout", summ::dropout);
  bind_kernel("cell_forward", summ::cell_forward);
  bind_kernel("cell_backward", summ::cell_backward);
  bind_kernel("lstm_forward", summ::lstm_forward);
  bind_kernel("lstm_backward", summ::lstm_backward);
}
