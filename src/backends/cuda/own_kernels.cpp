#include "backends/cuda/own_kernels.h"

#include <atomic>

#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

// The table holds plain functions, so it cannot carry this.
std::atomic<Launcher> launcher_of_process = nullptr;

}  // namespace

Launcher chosen_launcher() { return launcher_of_process; }

Kernels with_own_kernels(Kernels kernels, DType dtype, const KernelSizes& sizes, Launcher launcher) {
  if (launcher == nullptr) return kernels;
  launcher_of_process = launcher;
  add_training_kernels(kernels);
  add_norm_kernels(kernels, sizes);
  add_attention_kernels(kernels);
  add_recurrent_kernels(kernels);
  add_expert_kernels(kernels);
  add_convolution_kernels(kernels, sizes);
  add_delta_kernel(kernels, dtype, sizes);
  add_grouped_kernels(kernels, dtype, sizes);
  add_draw_kernel(kernels);
  return kernels;
}

}  // namespace onefold::cuda
