#include "backends/cpu/cpu_backend.h"

#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <limits>

#include <ATen/Parallel.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "backends/fused_adamw.h"
#include "base/text.h"

namespace onefold::cpu {
namespace {

// MKL is tuned for Intel's processors. Our own product is not made for many threads.
bool blas_is_slow() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && at::get_num_threads() <= 8;
#else
  return false;
#endif
}

Kernels choose_kernels(DType dtype) {
  Kernels kernels;
  kernels.attention = {"tiled flash", tiled_attention};
  kernels.adamw = {"fused", fused_adamw};
  if (dtype == at::kFloat && simd_supported()) {
    kernels.paged_decode = {"paged", paged_decode};
    kernels.thin_product = {"vectorised", thin_product};
    kernels.dropout = {"vectorised", dropout};
    if (blas_is_slow()) kernels.large_product = {"blocked", blocked_product};
  }
  return kernels;
}

// By default glibc unmaps every large tensor, and the next step pays for the page faults again.
void keep_freed_pages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
#endif
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(DType dtype)
      : Backend(at::kCPU, dtype, {.kv_block_tokens = 16, .batch_tokens = 2048}, choose_kernels(dtype)) {
    keep_freed_pages();
  }

  std::string description() const override {
    return formatted("cpu ({})", counted(at::get_num_threads(), "thread"));
  }

  int64_t total_memory() const override {
    int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    for (const char* container_limit :
         {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(container_limit) >> limit) bytes = std::min(bytes, limit);
    }
    return bytes;
  }

  // Not getrusage, whose figure starts from that of the parent process.
  int64_t peak_memory() const override {
    std::ifstream status("/proc/self/status");
    int64_t kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
    return kibibytes * 1024;
  }

  void release_cached_memory() override {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

  void synchronize() override {}
};

}  // namespace

std::unique_ptr<Backend> make_backend(DType dtype) { return std::make_unique<CpuBackend>(dtype); }

}  // namespace onefold::cpu
