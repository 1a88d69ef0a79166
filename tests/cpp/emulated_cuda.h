// Runs our own CUDA kernels in the emulator.
#pragma once

#include "../cuda_emulation/emulator.h"
#include "backends/cuda/own_kernels.h"
#include "checks/check.h"
#include "device/guards.h"
#include "support.h"

namespace onefold::testing {

// The delta rule chains several products, and rounds to bf16 before each.
constexpr double kDeltaTolerance = 2.5e-2;

using Symbols = std::vector<std::string>;

class EmulatedCudaTest : public ::testing::WithParamInterface<DType>, public CpuTest {
 protected:
  EmulatedCudaTest() : CpuTest({.device = "cpu", .dtype = GetParam()}) {
    backend().set_kernels({});
    launches();
    streamed_bytes();
  }

  static void launch_in_emulator(const cuda::Launch& launch) {
    launched.emplace_back(launch.symbol + std::strlen("onefold_"));
    ASSERT_TRUE(cuda::emulate(launch.symbol, launch.parameter, launch.blocks, launch.shared_bytes));
  }
  // Both count from their last call.
  static Symbols launches() { return std::exchange(launched, {}); }
  static int64_t streamed_bytes() {
    return std::exchange(cuda::emulation::Multiprocessor::of_this_thread().streamed_bytes, 0);
  }

  static bool is_bf16() { return GetParam() == at::kBFloat16; }
  static double tolerance() { return is_bf16() ? 1e-2 : 1e-5; }
  // The plain variant, or the fast one if there is one for the dtype.
  static std::string variant(const std::string& kernel, bool is_fast = false, const std::string& fast = "") {
    if (!is_bf16()) return kernel + "_fp32";
    return kernel + "_" + (is_fast ? fast : "bf16");
  }

  static inline Symbols launched;
  Kernels usual = backend().kernels();
  Kernels own = cuda::with_own_kernels({}, GetParam(), {}, launch_in_emulator);
};

class CudaKernelTest : public EmulatedCudaTest {
 protected:
  void TearDown() override {
    EXPECT_TRUE(guards_.intact());
    EmulatedCudaTest::TearDown();
  }

  // In fp32, but exact in the dtype.
  Tensor drawn(const Shape& shape, double deviation = 1) {
    return (normal(shape) * deviation).to(GetParam()).to(at::kFloat);
  }
  // A copy between guard bytes, and the same in the dtype.
  Tensor guarded(const Tensor& tensor) {
    return guards_.empty(tensor.sizes(), tensor.options()).copy_(tensor);
  }
  Tensor typed(const Tensor& tensor) { return guarded(tensor.to(GetParam())); }
  // With so many NaNs before each line.
  Tensor spaced(const Tensor& tensor, int64_t gap = 8) {
    Shape shape = tensor.sizes().vec();
    shape.back() += gap;
    return guards_.empty(shape, GetParam()).slice(-1, gap).copy_(tensor);
  }
  Tensor ints(const Shape& values) { return guarded(to_tensor(values, at::kCPU).to(at::kInt)); }

  static void expect_close(const Tensor& actual, const Tensor& expected) {
    EXPECT_LT(row_error(actual, expected), tolerance());
  }

 private:
  Guards guards_;
};

inline auto emulated_dtypes() { return ::testing::Values(at::kFloat, at::kBFloat16); }

}  // namespace onefold::testing
