#pragma once

#include <memory>
#include <string>

#include "device/kernels.h"

namespace onefold {

// Sizes that suit a kind of device.
struct DeviceTuning {
  int64_t kv_block_tokens;
  int64_t batch_tokens;  // more tokens in one forward pass gain nothing
};

// All that the engine knows about the device that it runs on.
class Backend {
 public:
  Backend(at::Device device, DType dtype, DeviceTuning tuning, Kernels kernels)
      : device_(device), dtype_(dtype), tuning_(tuning), kernels_(std::move(kernels)) {}
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  at::Device device() const { return device_; }
  DType dtype() const { return dtype_; }  // of weights and activations
  at::TensorOptions options() const { return at::device(device_).dtype(dtype_); }
  const DeviceTuning& tuning() const { return tuning_; }
  const Kernels& kernels() const { return kernels_; }

  virtual std::string description() const = 0;
  virtual int64_t total_memory() const = 0;
  virtual int64_t peak_memory() const = 0;
  virtual void release_cached_memory() = 0;
  virtual void synchronize() = 0;

  // Which kernel each op runs, references included.
  std::string kernel_summary() const;
  // FLOP/s of a large product, measured now.
  double measure_matmul_rate();

 private:
  at::Device device_;
  DType dtype_;
  DeviceTuning tuning_;
  Kernels kernels_;
};

// Makes a backend the process's own while it lives.
class BackendScope {
 public:
  explicit BackendScope(std::unique_ptr<Backend> backend);
  ~BackendScope();
  BackendScope(const BackendScope&) = delete;
  BackendScope& operator=(const BackendScope&) = delete;

 private:
  std::unique_ptr<Backend> backend_;
};

Backend& backend();

std::string dtype_name(DType dtype);

}  // namespace onefold
