#include "cpu/dropout.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace summ {

void dropout(View input, View seed, double dropout_p, View out) {
  const Dropout dropout(seed, dropout_p, 0);
  const int64_t width = input.size[1];
  int32_t column_hashes[kLanes];
  for (int64_t j = 0; j < kLanes; ++j) column_hashes[j] = Dropout::hash_column(j);
  advise_huge_pages(out);
  parallel_for_dynamic(input.size[0], 16 * width, [&] {
    return [&, buffer = Scratch(1, width)](int64_t i) {
      float* row = buffer[0];
      input[i].copy_to(row);
      IntVec counters = IntVec::loadu(column_hashes) + IntVec(dropout.hash_row(i));
      for (int64_t j = 0; j < width; j += kLanes, counters = counters + IntVec(Dropout::hash_column(kLanes)))
        (load(row + j) * dropout.compute_factors(counters)).store(row + j);
      out[i].copy_from(row);
    };
  });
}

}  // namespace summ
