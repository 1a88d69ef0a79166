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

// MKL keeps the buffers into which it has packed operands. This is its mkl_free_buffers, under the name that
// LibTorch exports; null where LibTorch has another BLAS.
extern "C" [[gnu::weak, gnu::visibility("default")]] void mkl_serv_free_buffers();

namespace onefold::cpu {
namespace {

// BLAS rounds a column by its place and by the number of rows, so equal routers would not tie, and a token
// could go to one expert in decode and to another in training.
Tensor router_logits_in_fp64(const Tensor& input, const Tensor& weight) {
  return input.to(at::kDouble).mm(weight.to(at::kDouble).t()).to(at::kFloat);
}

Kernels choose_kernels(DType dtype) {
  Kernels kernels;
  kernels.router_logits = {"fp64", router_logits_in_fp64};
  kernels.attention = kernels.image_attention = {"tiled flash", tiled_attention};
  kernels.bit_sums = {"one pass", bit_sums};
  kernels.adamw = {"fused", fused_adamw};
  if (dtype == at::kFloat && simd_supported()) {
    kernels.paged_decode = {"paged", paged_decode};
    kernels.thin_product = {"vectorised", thin_product};
    kernels.dropout = {"vectorised", dropout};
    kernels.rms_norm = {"vectorised", rms_norm};
    kernels.swiglu = {"vectorised", swiglu};
    kernels.rotary = {"vectorised", rotary};
    kernels.store_keys = {"vectorised", store_keys};
    kernels.add_norm = {"vectorised", add_norm};
    kernels.gated_norm = {"vectorised", gated_norm};
    kernels.run_experts = {"vectorised", run_experts};
    kernels.conv_step = {"vectorised", conv_step};
    kernels.delta_step = {"vectorised", delta_step};
    kernels.token_scores = {"vectorised", token_scores};
    kernels.logits_gradient = {"vectorised", logits_gradient};
    kernels.draw = {"vectorised", draw};
    kernels.narrow_product = {"vectorised", narrow_product};
    kernels.sum_choices = {"vectorised", sum_choices};
    kernels.choice_gradients = {"vectorised", choice_gradients};
    kernels.delta_rule = {"vectorised", delta_rule};
    kernels.convolve = {"vectorised", convolve};
    kernels.conv_gradients = {"vectorised", conv_gradients};
    kernels.gated_norm_gradients = {"vectorised", gated_norm_gradients};
    // On aarch64, LibTorch's BLAS uses instructions that our vectors do not.
    if (kIsX86) {
      const char* const name = has_wide_simd() ? "AVX-512" : "AVX2";
      kernels.large_product = {name, blocked_product};
      kernels.grouped_product = {name, grouped_product};
      kernels.grouped_weight_gradient = {name, grouped_weight_gradient};
      kernels.attention = {"blocked flash", blocked_attention};
    }
  }
  return kernels;
}

// By default glibc unmaps every large tensor, and the next step pays for the page faults again. Only
// those as large as a whole chunk of logits still go: glibc often cannot fit an aligned block into the hole
// that an equal one has left, and the heap would grow by several of them.
void keep_freed_pages() {
#ifdef __GLIBC__
  constexpr int kSmallestUnmapped = 240 << 20U;
  // Before 2.35 it takes no threshold so high.
  if (mallopt(M_MMAP_THRESHOLD, kSmallestUnmapped) == 0) mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
#endif
}

int64_t status_bytes(std::string_view field, const char* file = "/proc/self/status") {
  std::ifstream status(file);
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> kibibytes;
  }
  return kibibytes * 1024;
}

// From a Zen 5 core's, and Gloo's on one host. The ranks of a host share its cores.
DeviceRates usual_rates(int64_t ranks_on_host, std::optional<int64_t> threads) {
  const double cores =
      std::min(ratio(at::get_num_threads(), ranks_on_host), static_cast<double>(threads.value_or(INT32_MAX)));
  const double bandwidth = std::min(cores * 25e9, 200e9 / static_cast<double>(ranks_on_host));
  return {cores * (has_wide_simd() ? 170e9 : 95e9),       bandwidth, 2e9,   1e9, bandwidth,
          bandwidth * static_cast<double>(ranks_on_host), 3e-6,      100e-6};
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const DeviceProfile& profile)
      : Backend(at::kCPU, profile, choose_kernels(profile.dtype)) {
    keep_freed_pages();
  }

  std::string description() const override {
    return formatted("cpu ({})", counted(at::get_num_threads(), "thread"));
  }

  // Not getrusage, whose figure starts from that of the parent process.
  int64_t peak_memory() const override { return status_bytes("VmHWM:"); }

  // The ranks on a host share what is free as they do the whole.
  int64_t free_memory() const override {
    const int64_t available = status_bytes("MemAvailable:", "/proc/meminfo");
    return available == 0 ? profile().memory : available / (host_memory() / profile().memory);
  }
  void release_cached_memory() override {
    if (mkl_serv_free_buffers != nullptr) mkl_serv_free_buffers();
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

  void synchronize() override {}
};

}  // namespace

int64_t host_memory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* container_limit :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(container_limit) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

DeviceProfile profile(DType dtype, int64_t ranks_on_host, std::optional<int64_t> threads) {
  // The libraries' pages and buffers that the first step touches.
  constexpr int64_t kFirstStepBytes = int64_t{64} << 20U;
  const Kernels kernels = choose_kernels(dtype);
  return {.kind = "cpu",
          .ray_resource = "CPU",
          .dtype = dtype,
          .memory = host_memory() / ranks_on_host,
          .runtime_bytes = status_bytes("VmRSS:") + kFirstStepBytes,
          .kv_block_tokens = 16,
          .batch_tokens = 2048,
          .decodes_in_place = static_cast<bool>(kernels.paged_decode),
          .fuses_delta_rule = static_cast<bool>(kernels.delta_rule),
          .fuses_logprobs = static_cast<bool>(kernels.token_scores),
          .rates = usual_rates(ranks_on_host, threads)};
}

std::unique_ptr<Backend> make_backend(const DeviceProfile& profile) {
  return std::make_unique<CpuBackend>(profile);
}

}  // namespace onefold::cpu
