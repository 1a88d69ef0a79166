#include "ops/dropout.h"

#include <ATen/Parallel.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {
namespace {

ONEFOLD_SIMD void drop_row(const float* input, float* output, int32_t features, uint32_t key,
                           double probability, int32_t first_feature) {
  const auto threshold = static_cast<uint32_t>(ops::dropout_threshold(probability));
  const auto scale = static_cast<float>(1 / (1 - probability));
#pragma omp simd
  for (int32_t i = 0; i < features; ++i)
    output[i] = input[i] * (ops::keyed_noise(key, first_feature + i) < threshold ? 0 : scale);
}

}  // namespace

Tensor dropout(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature) {
  const Tensor dense = input.contiguous();
  const Tensor output = input.new_empty(input.sizes());
  const auto features = static_cast<int32_t>(input.size(1));
  const auto keys = row_keys.accessor<const int32_t, 1>();
  at::parallel_for(0, input.size(0), /*grain_size=*/16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      drop_row(dense.const_data_ptr<float>() + (row * features), output.data_ptr<float>() + (row * features),
               features, keys[row], probability, static_cast<int32_t>(first_feature));
    }
  });
  return output;
}

}  // namespace onefold::cpu
