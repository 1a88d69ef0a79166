#include "backends/select.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace onefold {
namespace {

std::string kind_of(const std::string& device) {
  if (device != "auto") return device;
  return cuda::device_count() > 0 ? "cuda" : "cpu";
}

// For plans only. About 3 GB of an Ascend 910B or 910C is never free.
DeviceProfile ascend_profile(DType dtype) {
  return {.kind = "npu",
          .ray_resource = "NPU",
          .dtype = dtype,
          .runtime_bytes = int64_t{3} << 30U,
          .kv_block_tokens = 128,
          .batch_tokens = 16384};
}

}  // namespace

int64_t accelerator_count(const std::string& device) {
  return kind_of(device) == "cuda" ? cuda::device_count() : 0;
}

int64_t host_memory() { return cpu::host_memory(); }

DeviceProfile describe_device(const BackendRequest& request) {
  const std::string kind = kind_of(request.device);
  if (kind == "cpu") return cpu::profile(request.dtype.value_or(at::kFloat), request.ranks_on_host);
  const DType dtype = request.dtype.value_or(at::kBFloat16);
  return kind == "cuda" ? cuda::profile(dtype, request.rank_on_host) : ascend_profile(dtype);
}

void check_devices(const BackendRequest& request) {
  const std::string kind = kind_of(request.device);
  if (kind == "cpu") return;
  if (kind == "npu")
    refuse("--device npu: this release has no Ascend backend; use --device {}", kind_of("auto"));
  const int64_t found = cuda::device_count();
  if (found == 0) {
    refuse(
        "--device cuda: torch sees no CUDA device, only the CPU; check the driver and CUDA_VISIBLE_DEVICES, "
        "or use --device cpu");
  }
  if (found < request.ranks_on_host) {
    refuse(
        "{} ranks on this host need a GPU each, and torch sees {}; lower --nproc-per-node, or check "
        "CUDA_VISIBLE_DEVICES",
        request.ranks_on_host, found);
  }
}

std::unique_ptr<Backend> select_backend(const BackendRequest& request) {
  check_devices(request);
  const DeviceProfile profile = describe_device(request);
  return profile.is_host() ? cpu::make_backend(profile)
                           : cuda::make_backend(profile, request.rank_on_host, request.sizes);
}

}  // namespace onefold
