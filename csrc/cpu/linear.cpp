// out = input weight^T + bias, for inference. The weight is streamed from memory once, sequentially and in place.
//
// Only the input is packed. A packed weight would stream no faster, would double the model's memory, and would become
// stale after an optimizer step.
#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace summ {
namespace {

// Output features (weight rows) per task: a multiple of both kTileRows and kLanes.
constexpr int64_t kFeaturesPerTask = 48;
// An input block of this many floats stays in the L2 cache while the weight is streamed.
constexpr int64_t kInputBlockFloats = 64 * 1024;

// out[:, first : first + count] = sums + bias[first : first + count]
void store_features(OutputMatrix sums, float* buffer, const View& bias, int64_t first, int64_t count, const View& out) {
  if (bias) bias.narrow(0, first, count).copy_to(buffer);
  for (int64_t row = 0; row < out.size[0]; ++row) {
    if (bias) add_row(sums[row], buffer, count);
    out[row].narrow(0, first, count).copy_from(sums[row]);
  }
}

// Per-thread scratch that computes out^T = weight input^T for kFeaturesPerTask features, and transposes the result.
class LinearWorker {
 public:
  LinearWorker(const View& weight, const View& bias, int64_t row_count, OperandFormat format)
      : weight_(weight),
        bias_(bias),
        format_(format),
        reads_in_place_(weight.dtype == DType::kFloat && weight.stride[1] == 1),
        converted_tile_(reads_in_place_ ? 0 : kTileRows, weight.size[1]),
        transposed_sums_(kFeaturesPerTask, row_count),
        sums_(pad_to_lanes(row_count) + 1, kFeaturesPerTask) {
    transposed_sums_.fill_zero();
  }

  void compute_features(const PackedMatrix& input, int64_t first, const View& out) {
    const int64_t count = std::min(kFeaturesPerTask, weight_.size[0] - first), padded_rows = pad_to_lanes(out.size[0]);
    for (int64_t i = 0; i < count; i += kTileRows) {
      const View tile = weight_.narrow(0, first + i, std::min<int64_t>(kTileRows, count - i));
      const PrefetchRange next_tile{tile[kTileRows].data, kTileRows * tile.size[1] * get_element_size(tile.dtype)};
      input.multiply_streamed_rows(as_floats(tile), {transposed_sums_[i], transposed_sums_.stride()}, tile.size[0],
                                   next_tile, format_);
    }
    transpose_matrix(transposed_sums_, sums_, pad_to_lanes(count), padded_rows);
    store_features(sums_, sums_[padded_rows], bias_, first, count, out);
  }

 private:
  InputMatrix as_floats(const View& tile) const {
    if (reads_in_place_) return {tile.data_as<float>(), tile.stride[0]};
    for (int64_t i = 0; i < tile.size[0]; ++i) tile[i].copy_to(converted_tile_[i]);
    return converted_tile_;
  }

  const View &weight_, &bias_;
  OperandFormat format_;
  bool reads_in_place_;
  Scratch converted_tile_, transposed_sums_, sums_;  // the last row of sums_ is the bias buffer
};

// Measured crossovers. With 8 lanes, dot products beat a half-empty tile. With 16 lanes, they lose from 13 rows.
constexpr bool should_pack_input(int64_t m) { return kLanes < 16 ? m == 2 * kLanes || m >= 3 * kLanes : m > 12; }

// For an input with too few rows to fill the vectors of a packed panel.
void run_dot_linear(const View& input, const View& weight, const View& bias, const View& out, OperandFormat format) {
  const FloatRows input_rows(input);
  const int64_t row_count = input.size[0];
  parallel_for_static(ceil_div(weight.size[0], kFeaturesPerTask), kFeaturesPerTask * weight.size[1] * kLanes, [&] {
    return [&, sums = Scratch(row_count + 1, kFeaturesPerTask)](int64_t task) {
      const int64_t first = task * kFeaturesPerTask, count = std::min(kFeaturesPerTask, weight.size[0] - first);
      if (count < kFeaturesPerTask) sums.fill_zero();
      run_gemm_nt(input_rows, weight.narrow(0, first, count), sums, row_count, format);
      store_features(sums, sums[row_count], bias, first, count, out);
    };
  });
}

void run_linear(const View& input, const View& weight, const View& bias, const View& out, OperandFormat format) {
  if (!should_pack_input(input.size[0]) && weight.stride[1] == 1 && weight.size[1] % kLanes == 0)
    return run_dot_linear(input, weight, bias, out, format);
  const int64_t row_count = input.size[0], k_size = input.size[1];
  const int64_t block_rows = std::clamp<int64_t>(kInputBlockFloats / std::max<int64_t>(k_size, 1) / 64 * 64, 64, 256);
  const int64_t block_count = ceil_div(row_count, block_rows), block_cost = block_rows * k_size * weight.size[0];
  advise_huge_pages(out);
  // With too few blocks to balance the threads, a cost of 0 makes this loop serial and the inner loop parallel.
  parallel_for(block_count, block_count < 16 * at::get_num_threads() ? 0 : block_cost, [&](int64_t block) {
    const int64_t first = block * block_rows, count = std::min(block_rows, row_count - first);
    const PackedMatrix packed_input(input.narrow(0, first, count).transpose());
    const int64_t task_cost = kFeaturesPerTask * k_size * pad_to_lanes(count);
    parallel_for_static(ceil_div(weight.size[0], kFeaturesPerTask), task_cost, [&] {
      return [&, worker = LinearWorker(weight, bias, count, format)](int64_t task) mutable {
        worker.compute_features(packed_input, task * kFeaturesPerTask, out.narrow(0, first, count));
      };
    });
  });
}

}  // namespace

void linear(View input, View weight, View bias, View out) {
  const auto format = is_readable_as_pairs(weight) ? choose_operand_format(weight.dtype) : OperandFormat::kFloat32;
  if (format == OperandFormat::kFloat32) return run_linear(input, weight, bias, out, format);
  run_linear(GemmOperand::make_k_major(input, format).as_view(), GemmOperand::make_k_major(weight, format).as_view(),
             bias, out, format);
}

}  // namespace summ
