#include "backends/select.h"

#include <cstdlib>

#include <c10/core/CPUAllocator.h>

#include "backends/ascend/ascend_backend.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/error.h"

namespace onefold {
namespace {

std::string kind_of(const std::string& device) {
  if (device != "auto") return device;
  if (ascend::device_count() > 0) return "npu";
  return cuda::device_count() > 0 ? "cuda" : "cpu";
}

// With its value, where it is set.
std::string visibility_variable(const std::string& kind) {
  const char* const name = kind == "npu" ? "ASCEND_RT_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
  const char* const value = std::getenv(name);
  return value == nullptr ? name : formatted("{}={}", name, value);
}

[[noreturn]] void refuse_absent(const std::string& kind) {
  const std::string present = kind_of("auto");
  const std::string instead =
      present == "cpu" ? "the CPU" : counted(accelerator_count(present), present == "npu" ? "NPU" : "GPU");
  if (kind == "npu" && !ascend::obstacle().empty())
    refuse("--device npu: {}, or use --device {}", ascend::obstacle(), present);
  refuse("--device {}: torch sees no {}, only {}; check {} and {}, or use --device {}", kind,
         kind == "npu" ? "NPU" : "CUDA device", instead, kind == "npu" ? "torch_npu" : "the driver",
         visibility_variable(kind), present);
}

// LibTorch's own allocator throws a plain c10::Error, which only its wording tells from any other.
class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override try {
    return inner_->allocate(bytes);
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what_without_backtrace());
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* inner_ = c10::GetCPUAllocator();
};

}  // namespace

int64_t accelerator_count(const std::string& device) {
  const std::string kind = kind_of(device);
  if (kind == "cpu") return 0;
  return kind == "npu" ? ascend::device_count() : cuda::device_count();
}

std::string passed_over_accelerator(const std::string& device) {
  return device == "auto" && kind_of(device) == "cpu" ? ascend::obstacle() : "";
}

int64_t host_memory() { return cpu::host_memory(); }

DeviceProfile describe_device(const BackendRequest& request) {
  const std::string kind = kind_of(request.device);
  if (kind == "cpu")
    return cpu::profile(request.dtype.value_or(at::kFloat), request.ranks_on_host, request.threads);
  const DType dtype = request.dtype.value_or(at::kBFloat16);
  if (kind == "cuda") return cuda::profile(dtype, request.index);
  return ascend::profile(dtype, request.leaves_closed ? std::nullopt : std::optional(request.index));
}

void check_devices(const BackendRequest& request) {
  const std::string kind = kind_of(request.device);
  if (kind == "cpu") return;
  const int64_t found = accelerator_count(kind);
  if (found == 0) refuse_absent(kind);
  if (found < std::max(request.ranks_on_host, request.index + 1)) {
    refuse("{} ranks on this host need {} each, and torch sees {}; lower --nproc-per-node, or check {}",
           request.ranks_on_host, kind == "npu" ? "an NPU" : "a GPU", found, visibility_variable(kind));
  }
}

std::unique_ptr<Backend> select_backend(const BackendRequest& request) {
  // Tensors point to it until the process ends.
  static auto* const kAllocator = new HostAllocator;
  c10::SetCPUAllocator(kAllocator);
  check_devices(request);
  const DeviceProfile profile = describe_device(request);
  if (profile.is_host()) return cpu::make_backend(profile);
  return profile.kind == "npu" ? ascend::make_backend(profile, request.index)
                               : cuda::make_backend(profile, request.index, request.sizes);
}

}  // namespace onefold
