#pragma once

#include "device/kernels.h"

namespace onefold::cpu {

Tensor tiled_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const AttentionLayout& layout);

// These take fp32 and need simd_supported().
Tensor paged_decode(const Tensor& query, const Tensor& keys, const Tensor& values, const PagedLayout& layout);
void blocked_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate);
Tensor thin_product(const Tensor& input, const Tensor& weight);
Tensor dropout(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature);

}  // namespace onefold::cpu
