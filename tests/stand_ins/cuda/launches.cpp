// A kernel is checked against the card's limits, and logged. Only our own are run.

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/card.h"
#include "cuda/own_kernels.h"

namespace stand_in::cuda {
namespace {

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  Handle stream = nullptr;
};

// Of the driver's API.
struct Function {
  std::string name;
  int most_shared_bytes = kSharedBytesWithoutAsking;
};

thread_local Launch pushed;  // NOLINT(bugprone-throwing-static-initialization)

// Libraries register theirs as they are loaded, before main.
std::map<const void*, const char*>& kernel_names() {
  static auto* const names = new std::map<const void*, const char*>;
  return *names;
}

bool is_possible(const Launch& launch, size_t most_shared_bytes) {
  const auto& [grid, block, shared_bytes, stream] = launch;
  const size_t threads = size_t{block.x} * block.y * block.z;
  return std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= 0x7fffffff &&
         std::max(grid.y, grid.z) <= 65535 && threads > 0 && threads <= 1024 &&
         shared_bytes <= most_shared_bytes;
}

int log_launch(const std::string& name, Handle stream) {
  constexpr size_t kLongestName = 160;
  submit(stream, {{"kernel", name.substr(0, kLongestName)}});
  return 0;
}

int launch_registered(const void* kernel, const Launch& launch) {
  if (!is_possible(launch, kSharedBytes)) return failing(cudaErrorInvalidConfiguration);
  const auto name = kernel_names().find(kernel);
  return log_launch(name == kernel_names().end() ? "unregistered" : name->second, launch.stream);
}

// A handle of cuBLAS holds its stream.
int log_product(const char* name, const Handle* handle) { return log_launch(name, *handle); }

}  // namespace

extern "C" {

// The calls that nvcc generates

STAND_IN_IDLE(__cudaRegisterFatBinaryEnd)
STAND_IN_IDLE(__cudaUnregisterFatBinary)
STAND_IN_IDLE(__cudaRegisterVar)
STAND_IN_IDLE(cudaFuncSetAttribute)
void* __cudaRegisterFatBinary() { return &pushed; }
int __cudaGetKernel(const void** handle, const void* kernel) { return give(handle, kernel); }

void __cudaRegisterFunction(void* /*binary*/, const void* kernel, char* /*stub*/, const char* name) {
  kernel_names()[kernel] = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Handle stream) {
  return give(&pushed, Launch{grid, block, shared_bytes, stream});
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, Handle* stream) {
  give(grid, pushed.grid);
  give(block, pushed.block);
  give(shared_bytes, pushed.shared_bytes);
  return give(stream, pushed.stream);
}

int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*parameters*/, size_t shared_bytes,
                       Handle stream) {
  return launch_registered(kernel, {grid, block, shared_bytes, stream});
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel) {
  return launch_registered(kernel,
                           {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream});
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return give(blocks, 2); }

// The driver's API, for our own kernels and those that torch compiles as it runs

STAND_IN_IDLE(cuTensorMapEncodeTiled)
STAND_IN_IDLE(cuModuleUnload)
int cuModuleLoadData(void** module) { return give_handle(module); }

int cuModuleGetFunction(Function** function, void* /*module*/, const char* name) {
  return give(function, new Function{name});
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return 0;
  return value > kSharedBytes ? cudaErrorInvalidValue : give(&function->most_shared_bytes, value);
}

int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream,
                   void** parameters) {
  const Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  if (!is_possible(launch, function->most_shared_bytes)) return cudaErrorInvalidValue;
  if (!function->name.starts_with("onefold_")) return log_launch(function->name, stream);
  return status_of(cudaErrorIllegalAddress, [&] {
    submit(stream, own_kernel_task(function->name, parameters[0], grid_x, shared_bytes));
  });
}

// cuBLAS: one launch a product. The real one adds a second where it splits the depth.

int cublasCreate_v2(Handle** handle) { return give(handle, new Handle{}); }
int cublasSetStream_v2(Handle* handle, Handle stream) { return give(handle, stream); }

#define STAND_IN_PRODUCT(name) \
  int name(const Handle* handle) { return log_product(#name, handle); }
STAND_IN_PRODUCT(cublasDotEx)
STAND_IN_PRODUCT(cublasGemmEx)
STAND_IN_PRODUCT(cublasGemmStridedBatchedEx)
STAND_IN_PRODUCT(cublasSdot_v2)
STAND_IN_PRODUCT(cublasSgemmEx)
STAND_IN_PRODUCT(cublasSgemmStridedBatched)
STAND_IN_PRODUCT(cublasSgemm_v2)
STAND_IN_PRODUCT(cublasSgemv_v2)
STAND_IN_PRODUCT(cublasStrsmBatched)
STAND_IN_PRODUCT(cublasStrsm_v2)

using Any = const void*;

int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t,
                   Handle stream) {
  return log_launch("cublasLtMatmul", stream);
}

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  return give(found, 1);
}

STAND_IN_IDLE(cublasDestroy_v2)
STAND_IN_IDLE(cublasGetMathMode)
STAND_IN_IDLE(cublasGetPointerMode_v2)
STAND_IN_IDLE(cublasLtMatmulDescCreate)
STAND_IN_IDLE(cublasLtMatmulDescDestroy)
STAND_IN_IDLE(cublasLtMatmulDescSetAttribute)
STAND_IN_IDLE(cublasLtMatmulPreferenceCreate)
STAND_IN_IDLE(cublasLtMatmulPreferenceDestroy)
STAND_IN_IDLE(cublasLtMatmulPreferenceSetAttribute)
STAND_IN_IDLE(cublasLtMatrixLayoutCreate)
STAND_IN_IDLE(cublasLtMatrixLayoutDestroy)
STAND_IN_IDLE(cublasLtMatrixLayoutSetAttribute)
STAND_IN_IDLE(cublasSetMathMode)
STAND_IN_IDLE(cublasSetPointerMode_v2)
STAND_IN_IDLE(cublasSetWorkspace_v2)

}  // extern "C"
}  // namespace stand_in::cuda
