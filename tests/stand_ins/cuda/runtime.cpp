// The CUDA runtime of a machine with H100s, as far as torch uses it: cards, memory, streams and graphs.

#include <dlfcn.h>

#include <cstdio>
#include <map>

#include "cuda/card.h"
#include "driver/memory.h"

namespace stand_in::cuda {
namespace {

constexpr int kVersion = 13000;
constexpr const char* kCardName = "NVIDIA H100 (stand-in)";

thread_local int current_device = 0;

int card_count() {
  return setting("CUDA_VISIBLE_DEVICES", "all").empty() ? 0 : static_cast<int>(setting("STAND_IN_CARDS", 1));
}

int unsupported() { return cudaErrorNotSupported; }

cudaDeviceProp properties() {
  cudaDeviceProp card{};
  std::snprintf(card.name, sizeof card.name, "%s", kCardName);
  card.major = static_cast<int>(setting("STAND_IN_MAJOR", 9));
  card.totalGlobalMem = total_memory();
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxBlocksPerMultiProcessor = 32;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxGridSize[0] = 0x7fffffff;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.l2CacheSize = 50 << 20;
  card.unifiedAddressing = 1;
  card.sharedMemPerBlock = kSharedBytesWithoutAsking;
  card.sharedMemPerBlockOptin = kSharedBytes;
  card.sharedMemPerMultiprocessor = 228 << 10;
  return card;
}

int waiting(const auto& wait) {
  return checked(is_any_capturing() ? cudaErrorStreamCaptureUnsupported : cudaErrorIllegalAddress, wait);
}

// In torch's mode of capture, these calls spoil it.
void refuse_within_capture() {
  if (is_any_capturing()) wait_for_device();
}

thread_local int capture_mode = cudaStreamCaptureModeGlobal;

int exchange_capture_mode(int* mode) { return give(mode, std::exchange(capture_mode, *mode)); }

}  // namespace

extern "C" {

// Cards. The driver's attributes have the runtime's numbers.

int cudaGetDeviceCount(int* count) { return give(count, card_count()); }
int cudaGetDevice(int* index) { return give(index, current_device); }

int cudaSetDevice(int index) {
  return index < card_count() ? give(&current_device, index) : failing(cudaErrorInvalidDevice);
}

int cudaGetDeviceProperties(cudaDeviceProp* card) { return give(card, properties()); }

int cudaDeviceGetAttribute(int* value, int attribute) {
  const cudaDeviceProp card = properties();
  std::map<int, size_t> known{{cudaDevAttrComputeCapabilityMajor, card.major},
                              {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
                              {cudaDevAttrWarpSize, card.warpSize},
                              {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
                              {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
                              {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
                              {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
                              {cudaDevAttrMaxGridDimZ, card.maxGridSize[2]},
                              {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
                              {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
                              {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor}};
  return give(value, static_cast<int>(known[attribute]));
}

int cudaDriverGetVersion(int* version) { return give(version, setting("STAND_IN_DRIVER", kVersion)); }
int cudaRuntimeGetVersion(int* version) { return give(version, kVersion); }
int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     uint64_t /*flags*/, int* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  give(status, 0);
  return give(function, found != nullptr ? found : reinterpret_cast<void*>(unsupported));
}

STAND_IN_IDLE(cuInit)
STAND_IN_IDLE(cuCtxSetCurrent)
int cuThreadExchangeStreamCaptureMode(int* mode) { return exchange_capture_mode(mode); }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGet(int* handle, int index) { return give(handle, index); }
int cuDeviceGetAttribute(int* value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDeviceTotalMem_v2(size_t* bytes) { return give(bytes, total_memory()); }
int cuCtxGetCurrent(void** context) { return give(context, &current_device); }
int cuDevicePrimaryCtxRetain(void** context) { return cuCtxGetCurrent(context); }
int cuGetErrorString(int /*error*/, const char** text) { return give(text, "an error of the stand-in"); }
int cuGetErrorName(int error, const char** text) { return cuGetErrorString(error, text); }

int cuDeviceGetName(char* name, int size) {
  std::snprintf(name, size, "%s", kCardName);
  return 0;
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  give(flags, 0);
  return give(is_active, 1);
}

// Memory

int cudaMalloc(void** address, int64_t bytes) {
  if (capture_mode != cudaStreamCaptureModeRelaxed && waiting(refuse_within_capture) != 0) return last_error;
  *address = allocate(bytes);
  return *address == nullptr ? failing(cudaErrorMemoryAllocation) : 0;
}

int cudaFree(void* address) {
  return waiting([&] {
    wait_for_device();
    release(address);
  });
}

// For expandable segments. A handle of pages is their number of bytes.

int cuMemAddressReserve(void** start, int64_t bytes) {
  return give(start, allocate(bytes, /*counted=*/false));
}
STAND_IN_IDLE(cuMemSetAccess)

int cuMemAddressFree(void* start) {
  release(start);
  return 0;
}

int cuMemCreate(int64_t* pages, int64_t bytes) {
  log({"allocate", "device", bytes, "pages"});
  return take_memory(bytes) ? give(pages, bytes) : cudaErrorMemoryAllocation;
}

int cuMemRelease(int64_t pages) {
  take_memory(-pages);
  return 0;
}

int cuMemMap(void* address) {
  remap(address);
  return 0;
}

int cuMemUnmap(void* address, int64_t bytes) {
  unmap(address, bytes);
  return 0;
}

int cudaHostAlloc(void** address, int64_t bytes) { return give(address, allocate_pinned(bytes)); }

int cudaFreeHost(void* address) {
  return waiting([&] {
    wait_for_device();
    release_pinned(address);
  });
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  give(free, free_memory());
  return give(total, total_memory());
}

int cuMemGetInfo_v2(size_t* free, size_t* total) { return cudaMemGetInfo(free, total); }

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
  const cudaMemoryType of_host = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  *attributes = {is_on_device(address) ? cudaMemoryTypeDevice : of_host, current_device, address};
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, int64_t bytes, int /*kind*/, Handle stream) {
  return waiting([&] { copy(stream, to, from, bytes); });
}

int cudaMemcpy(void* to, const void* from, int64_t bytes) {
  return waiting([&] {
    copy(nullptr, to, from, bytes);
    wait_for_stream(nullptr);
  });
}

int cudaMemsetAsync(void* to, int value, int64_t bytes, Handle stream) {
  return checked(cudaErrorIllegalAddress, [&] { fill(stream, to, value, bytes); });
}

int cudaMemset(void* to, int value, int64_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

// Streams and events

STAND_IN_IDLE(cudaStreamDestroy)
STAND_IN_IDLE(cudaEventDestroy)
int cudaStreamCreateWithPriority(void** stream) { return give_handle(stream); }
int cudaEventCreateWithFlags(void** event) { return give_handle(event); }
int cudaEventCreate(void** event) { return give_handle(event); }
int cudaEventElapsedTime(float* milliseconds) { return give(milliseconds, 1); }

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -5);
}

int cudaEventRecord(Handle event, Handle stream) {
  record_event(event, stream);
  return 0;
}

int cudaEventRecordWithFlags(Handle event, Handle stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(Handle stream, Handle event) {
  stream_waits(stream, event);
  return 0;
}

int cudaEventQuery(Handle event) {
  return waiting([&] { query_event(event); });
}

int cudaStreamQuery(Handle stream) {
  return waiting([&] { query_stream(stream); });
}

int cudaEventSynchronize(Handle event) {
  return waiting([&] { wait_for_event(event); });
}

int cudaStreamSynchronize(Handle stream) {
  return waiting([&] { wait_for_stream(stream); });
}

int cudaDeviceSynchronize() { return waiting(wait_for_device); }

// Graphs. A graph and its executable form are each a Tape on the heap.

int cudaThreadExchangeStreamCaptureMode(int* mode) { return exchange_capture_mode(mode); }

int cudaStreamBeginCapture(Handle stream) {
  if (stream == nullptr || capture_of(stream)) return failing(cudaErrorStreamCaptureUnsupported);
  begin_capture(stream);
  return 0;
}

int cudaStreamEndCapture(Handle stream, Tape** graph) {
  return checked(cudaErrorStreamCaptureInvalidated, [&] { *graph = new Tape(end_capture(stream)); });
}

int cudaStreamIsCapturing(Handle stream, int* status) {
  return give(status, capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

int cudaStreamGetCaptureInfo(Handle stream, int* status, uint64_t* id) {
  give(id, capture_number(stream));
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Tape* graph, void* /*nodes*/, size_t* count) { return give(count, (*graph)->size()); }
int cudaGraphInstantiateWithFlags(Tape** executable, Tape* graph) {
  return give(executable, new Tape(*graph));
}

int cudaGraphLaunch(Tape* executable, Handle stream) {
  return checked(cudaErrorIllegalAddress, [&] { replay(*executable, stream); });
}

int cudaGraphDestroy(Tape* graph) {
  delete graph;
  return 0;
}

int cudaGraphExecDestroy(Tape* executable) { return cudaGraphDestroy(executable); }

}  // extern "C"
}  // namespace stand_in::cuda
