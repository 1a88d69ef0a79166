#include "backends/select.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace onefold {

std::unique_ptr<Backend> select_backend(const BackendRequest& request) {
  const bool has_cuda = cuda::is_available();
  if (request.device == "cpu" || (request.device == "auto" && !has_cuda)) {
    return cpu::make_backend(request.dtype.value_or(at::kFloat));
  }
  if (request.device == "npu") {
    refuse("--device npu: this release has no Ascend backend; use --device {}", has_cuda ? "cuda" : "cpu");
  }
  if (!has_cuda) {
    refuse(
        "--device cuda: torch sees no CUDA device, only the CPU; check the driver and CUDA_VISIBLE_DEVICES, "
        "or use --device cpu");
  }
  return cuda::make_backend(request.dtype.value_or(at::kBFloat16), request.head_size);
}

}  // namespace onefold
