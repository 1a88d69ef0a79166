#pragma once

#include "commands/support/device_options.h"

namespace onefold {

struct AsyncOptions {
  void declare(Options& options);
  // Before DeviceOptions::settle: says how many ranks there are, and how many of them sample.
  void divide_ranks(DeviceOptions& device);
  // Of the probe.
  double tolerance(DType dtype) const { return probe_tolerance.value_or(dtype == at::kFloat ? 1e-4 : 0.01); }

  bool enabled = false;
  std::optional<int64_t> sampler_ranks;
  Json resource = Json::object();
  int64_t max_staleness = 2;
  std::optional<int64_t> chunks;
  std::optional<double> probe_tolerance;
};

}  // namespace onefold
