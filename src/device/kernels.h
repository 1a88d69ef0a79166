#pragma once

#include <string>

#include "device/attention_layout.h"

namespace onefold {

// A backend's fast version of an op. Where it is empty, the op's reference runs.
template <typename Signature>
struct Kernel {
  explicit operator bool() const { return run != nullptr; }

  std::string name;
  Signature* run = nullptr;
};

// All fp32, one entry a parameter.
struct AdamWTensors {
  Tensors weights;
  Tensors gradients;
  Tensors first_moments;
  Tensors second_moments;
};

struct AdamWStep {
  int64_t number;  // from 1
  double lr;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double gradient_scale;
};

// The sizes of a model that decide whether a kernel can serve it.
struct KernelSizes {
  int64_t head = 0;
  int64_t experts = 0;
  int64_t expert_rows = 0;  // divides the length of every row of the experts' matrices
};

// The most rows that count as a thin product.
constexpr int64_t kThinRows = 128;

// The headers in ops/ give each op's shapes and meaning.
struct Kernels {
  // Differentiable.
  Kernel<Tensor(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionLayout&)>
      attention;
  Kernel<Tensor(const Tensor& input, const Tensor& weight, double epsilon)> rms_norm;
  Kernel<Tensor(const Tensor& input, const Tensor& weight)> router_logits;

  // Forward only.
  Kernel<Tensor(const Tensor& query, const Tensor& keys, const Tensor& values, const PagedLayout&)>
      paged_decode;
  Kernel<Tensor(const Tensor& input, const Tensor& weight)> thin_product;
  Kernel<Tensor(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature)>
      dropout;
  Kernel<Tensor(const Tensor& input, const Tensor& matrices, const Tensor& ends)> grouped_product;
  // result [rows, columns], whose rows are dense, = or += left [rows, depth] x right [depth, columns].
  Kernel<void(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate)> large_product;
  Kernel<void(const AdamWTensors&, const AdamWStep&)> adamw;
};

}  // namespace onefold
