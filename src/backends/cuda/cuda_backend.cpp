// LibTorch's CUDA kernels are reached through its dispatcher, so only our own need a CUDA toolkit to build.

#include "backends/cuda/cuda_backend.h"

#include <array>
#include <cstdlib>

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros.h>

#include "backends/cuda/driver.h"
#include "backends/cuda/own_kernels.h"
#include "backends/fused_adamw.h"
#include "base/text.h"
#include "ops/attention.h"

namespace onefold::cuda {
namespace {

struct Card {
  std::string name;
  int64_t memory = 0;
  int compute_major = 0;
};

// LibTorch exposes these facts only through headers that need the toolkit, so ask the driver.
Card query_card(int64_t index) {
  constexpr int kComputeCapabilityMajor = 75;
  std::array<char, 256> name{};
  size_t memory = 0;
  int handle = 0;
  int major = 0;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGet", &handle, static_cast<int>(index));
  call_driver("cuDeviceGetName", name.data(), static_cast<int>(name.size()), handle);
  call_driver("cuDeviceTotalMem_v2", &memory, handle);
  call_driver("cuDeviceGetAttribute", &major, kComputeCapabilityMajor, handle);
  return {name.data(), static_cast<int64_t>(memory), major};
}

// Its causal mask is aligned to the last key, as AttentionLayout's is.
Tensor flash_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const AttentionLayout& layout) {
  // Told that the longest query is 1, it regroups the heads and may split the keys, so that bits depend on
  // the batch.
  const int64_t longest_query = std::max<int64_t>(2, layout.queries.longest);
  const auto bound = [&](int64_t keys) { return layout.window > 0 ? std::optional(keys) : std::nullopt; };
  return std::get<0>(at::_flash_attention_forward(
      query, key, value, layout.queries.on_device, layout.keys.on_device, longest_query, layout.keys.longest,
      /*dropout_p=*/0.0, layout.is_causal, /*return_debug_mask=*/false,
      std::optional<double>(ops::attention_scale(query)), /*window_size_left=*/bound(layout.window - 1),
      /*window_size_right=*/bound(0)));
}

Tensor fused_rms_norm(const Tensor& input, const Tensor& weight, double epsilon) {
  return std::get<0>(at::_fused_rms_norm(input.contiguous(), {input.size(-1)}, weight, epsilon));
}

// Every row of its operands must be a multiple of 16 bytes.
Tensor grouped_mm(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  return at::_grouped_mm(input, matrices, ends);
}

void add_in_product(const Tensor& sum, const Tensor& output_gradient, const Tensor& input) {
  Tensor result = sum;
  at::addmm_out(result, sum, output_gradient.t(), input, at::kFloat);
}

// Its trial takes away flash attention where the dtype, the card or the head size rules it out.
Kernels choose_kernels(const Card& card, DType dtype, const KernelSizes& sizes) {
  Kernels kernels;
  kernels.attention = kernels.image_attention = {"flash", flash_attention};
  kernels.rms_norm = {"fused", fused_rms_norm};
  kernels.adamw = {"fused", fused_adamw};
  // torch 2.9 takes no fp32 sum.
  if (dtype != at::kFloat) kernels.weight_gradient = {"cuBLAS", add_in_product, /*optional=*/true};
  // Elsewhere it waits, and loops over the groups.
  if (dtype == at::kBFloat16 && card.compute_major == 9 && sizes.experts < 1024 && sizes.hidden % 8 == 0 &&
      sizes.expert_width % 8 == 0) {
    kernels.grouped_product = {"grouped", grouped_mm};
  }
  if (host_has_graphs()) kernels.graphs = {"CUDA graph", host_graph_pool};
  return with_own_kernels(kernels, dtype, sizes);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(c10::DeviceIndex index, Card card, const DeviceProfile& profile, Kernels kernels)
      : Backend({at::kCUDA, index}, profile, std::move(kernels)), card_(std::move(card)) {
    // Packed batches differ in size from step to step. torch reads this when it first allocates.
    if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr)
      setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", /*replace=*/0);
    at::globalContext().lazyInitDevice(at::kCUDA);
    at::accelerator::setDeviceIndex(index);
  }

  std::string description() const override { return formatted("cuda ({})", card_.name); }

  int64_t peak_memory() const override {
    return at::accelerator::getDeviceStats(device().index()).allocated_bytes[0].peak;
  }
  int64_t free_memory() const override {
    // The first tensor gives this thread the context that the driver needs.
    at::zeros({1}, options());
    size_t free = 0;
    size_t total = 0;
    call_driver("cuMemGetInfo_v2", &free, &total);
    return static_cast<int64_t>(free);
  }
  void release_cached_memory() override { at::accelerator::emptyCache(); }
  void synchronize() override { at::accelerator::synchronizeDevice(device().index()); }

 private:
  Card card_;
};

}  // namespace

int64_t device_count() { return at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

DeviceProfile profile(DType dtype, int64_t index) {
  const bool has_own_kernels = card_launcher() != nullptr;
  return {.kind = "cuda",
          .ray_resource = "GPU",
          .dtype = dtype,
          .memory = index < device_count() ? query_card(index).memory : 0,
          .runtime_bytes = int64_t{2} << 30U,
          .kv_block_tokens = 128,
          .batch_tokens = 16384,
          .decodes_in_place = has_own_kernels,
          .replays_graphs = has_own_kernels,
          .fuses_delta_rule = has_own_kernels && dtype == at::kBFloat16,
          .fuses_logprobs = has_own_kernels,
          // An H100, with NVLink and 400 Gb/s to other hosts.
          .rates = {dtype == at::kFloat ? 60e12 : 798e12, 3e12, 360e9, 45e9, 50e9, 300e9, 6e-6, 20e-6}};
}

std::unique_ptr<Backend> make_backend(const DeviceProfile& profile, int64_t index, const KernelSizes& sizes) {
  const Card card = query_card(index);
  return std::make_unique<CudaBackend>(static_cast<c10::DeviceIndex>(index), card, profile,
                                       choose_kernels(card, profile.dtype, sizes));
}

}  // namespace onefold::cuda
