#include "backends/cuda/launch.h"

#ifdef ONEFOLD_CUDA_KERNELS

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "backends/cuda/device/kernel_list.h"
#include "backends/cuda/driver.h"
#include "base/error.h"
#include "device/backend.h"

// NOLINTNEXTLINE(modernize-avoid-c-arrays): bin2c defines it
extern "C" unsigned long long onefold_cuda_fatbin[];

namespace onefold::cuda {
namespace {

// Lets this thread make calls that a capture in progress would otherwise forbid.
class RelaxedCapture : NonCopyable {
 public:
  RelaxedCapture() { call_driver(kExchange, &mode_); }
  ~RelaxedCapture() { exchange_(&mode_); }

 private:
  static constexpr const char* kExchange = "cuThreadExchangeStreamCaptureMode";
  int (*exchange_)(int*) = reinterpret_cast<int (*)(int*)>(driver_function(kExchange));
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

// The fatbin, in a card's primary context, which is the one that torch uses. It is never unloaded.
class LoadedKernels {
 public:
  explicit LoadedKernels(int index) {
    const RelaxedCapture relaxed;
    int device = 0;
    call_driver("cuDeviceGet", &device, index);
    call_driver("cuDevicePrimaryCtxRetain", &context_, device);
    enter_context();
    void* module = nullptr;
    call_driver("cuModuleLoadData", &module, static_cast<const void*>(onefold_cuda_fatbin));
    // All at once, since loading a function later could wait for the device in the middle of a step.
#define ONEFOLD_LOAD(symbol, ...) load(module, #symbol, shared_bytes_of<__VA_ARGS__>());
    ONEFOLD_CUDA_KERNEL_LIST(ONEFOLD_LOAD)
#undef ONEFOLD_LOAD
  }

  // One of autograd's threads may have no context yet.
  void enter_context() const {
    void* current = nullptr;
    call_driver("cuCtxGetCurrent", &current);
    if (current != context_) call_driver("cuCtxSetCurrent", context_);
  }

  void* function(const char* symbol) const { return functions_.at(symbol); }

 private:
  void load(void* module, const char* symbol, int64_t shared_bytes) {
    constexpr int kMaxDynamicSharedSize = 8;
    call_driver("cuModuleGetFunction", &functions_[symbol], module, symbol);
    call_driver("cuFuncSetAttribute", functions_[symbol], kMaxDynamicSharedSize,
                static_cast<int>(shared_bytes));
  }

  void* context_ = nullptr;
  std::map<std::string_view, void*> functions_;
};

const LoadedKernels& kernels_on_card(int index) {
  static std::mutex mutex;
  static std::map<int, LoadedKernels> loaded;
  const std::scoped_lock lock(mutex);
  return loaded.try_emplace(index, index).first->second;
}

// Through torch's C interface, as its C++ one needs the toolkit's headers.
void* torch_stream_on_card(int index) {
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* function = library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
    if (function == nullptr) fail("this torch does not give its CUDA stream; install a CUDA build of torch");
    return reinterpret_cast<int32_t (*)(int32_t, void**)>(function);
  }();
  void* stream = nullptr;
  if (get(index, &stream) != 0) fail("torch has no stream on card {}; check nvidia-smi", index);
  return stream;
}

void launch_on_card(const Launch& launch) {
  const int index = static_cast<unsigned char>(backend().device().index());
  const LoadedKernels& kernels = kernels_on_card(index);
  kernels.enter_context();
  const void* parameter = launch.parameter;
  call_driver("cuLaunchKernel", kernels.function(launch.symbol), static_cast<unsigned>(launch.blocks), 1U, 1U,
              static_cast<unsigned>(launch.threads), 1U, 1U, static_cast<unsigned>(launch.shared_bytes),
              torch_stream_on_card(index), &parameter, static_cast<void**>(nullptr));
}

}  // namespace

Launcher card_launcher() { return launch_on_card; }

}  // namespace onefold::cuda

#else

onefold::cuda::Launcher onefold::cuda::card_launcher() { return nullptr; }

#endif
