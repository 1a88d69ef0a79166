// torch_npu's device, reached through the dispatcher and the host, so this builds without CANN.

#include "backends/ascend/ascend_backend.h"

#include <map>

#include <ATen/ops/full.h>

#include "backends/ascend/kernels.h"
#include "backends/ascend/runtime.h"
#include "base/text.h"

namespace onefold::ascend {
namespace {

// LibTorch's own calls for memory throw on torch_npu before 2.13, so these go through the host.
class AscendBackend final : public Backend {
 public:
  AscendBackend(Runtime& opened, c10::DeviceIndex index, const DeviceProfile& profile)
      : Backend({at::kPrivateUse1, index}, profile, fused_kernels(profile.dtype)),
        runtime_(opened),
        causal_mask_(make_causal_mask(device())) {}

  std::string description() const override { return formatted("npu ({})", runtime_.device_name()); }
  int64_t peak_memory() const override { return runtime_.peak_memory(); }
  int64_t free_memory() const override { return runtime_.free_memory(); }
  void release_cached_memory() override { runtime_.empty_cache(); }
  void synchronize() override { runtime_.synchronize(); }

  const Tensor& causal_mask() const { return causal_mask_; }
  const Tensor& constant(int64_t count, double value, DType dtype) {
    Tensor& kept = constants_[{count, value, dtype}];
    if (!kept.defined()) kept = at::full({count}, value, options().dtype(dtype));
    return kept;
  }

 private:
  Runtime& runtime_;
  Tensor causal_mask_;
  std::map<std::tuple<int64_t, double, DType>, Tensor> constants_;
};

// HCCL takes a buffer to send from and one to receive into.
int64_t communicator_bytes() {
  constexpr int64_t kUsualMebibytes = 200;
  const char* const setting = std::getenv("HCCL_BUFFSIZE");
  const int64_t mebibytes = setting == nullptr ? 0 : std::strtol(setting, nullptr, 10);
  return 2 * (mebibytes > 0 ? mebibytes : kUsualMebibytes) << 20U;
}

}  // namespace

int64_t device_count() { return runtime() == nullptr ? 0 : runtime()->device_count(); }

std::string obstacle() { return runtime() == nullptr ? "" : runtime()->obstacle(); }

DeviceProfile profile(DType dtype, std::optional<int64_t> index) {
  int64_t memory = 0;
  if (index && *index < device_count()) {
    runtime()->open(*index);
    memory = runtime()->total_memory();
  }
  return {.kind = "npu",
          .ray_resource = "NPU",
          .dtype = dtype,
          .memory = memory,
          // About this much of a 910B or 910C is never free.
          .runtime_bytes = int64_t{3} << 30U,
          .kv_block_tokens = 128,
          .batch_tokens = 16384,
          .decodes_in_place = dtype == at::kBFloat16,
          .replays_graphs = dtype == at::kBFloat16,
          .counts_shared_blocks = true,
          .communicator_bytes = communicator_bytes(),
          // A 910B, with HCCS and 200 Gb/s to other hosts.
          .rates = {dtype == at::kFloat ? 75e12 : 300e12, 1.3e12, 150e9, 22e9, 25e9, 200e9, 20e-6, 40e-6}};
}

std::unique_ptr<Backend> make_backend(const DeviceProfile& profile, int64_t index) {
  runtime()->open(index);
  return std::make_unique<AscendBackend>(*runtime(), static_cast<c10::DeviceIndex>(index), profile);
}

const Tensor& causal_mask() { return dynamic_cast<const AscendBackend&>(backend()).causal_mask(); }

const Tensor& constant(int64_t count, double value, DType dtype) {
  return dynamic_cast<AscendBackend&>(backend()).constant(count, value, dtype);
}

}  // namespace onefold::ascend
