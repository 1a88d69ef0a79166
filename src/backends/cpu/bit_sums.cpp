#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

Tensor bit_sums(const Tensor& bits, const Tensor& weights) {
  const Tensor values = bits.to(at::kInt).contiguous();
  const int64_t width = bits.size(-1);
  Tensor sums = weights.new_empty(bits.sizes().slice(0, bits.dim() - 1));
  for_each_row(sums.numel(), width,
               [=, first = indices_of(values), factors = weights.const_data_ptr<int64_t>(),
                results = sums.data_ptr<int64_t>()](int64_t row) {
                 uint64_t sum = 0;
#pragma GCC unroll 4
                 for (int64_t i = 0; i < width; ++i)
                   sum += static_cast<uint64_t>(first[(row * width) + i]) * static_cast<uint64_t>(factors[i]);
                 results[row] = static_cast<int64_t>(sum);
               });
  return sums;
}

}  // namespace onefold::cpu
