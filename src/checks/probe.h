#pragma once

#include <vector>

#include "checks/check.h"
#include "device/kernels.h"
#include "model/spec.h"

namespace onefold {

// `samples` says whether the job decodes.
KernelSizes kernel_sizes(const ModelSpec& spec, bool samples);

// The ids of those kernels that a model of these sizes runs, in the order in which they are to be tried.
std::vector<std::string> kernels_in_use(const Kernels& kernels, const KernelSizes& sizes);

// "attention (flash)"
std::string title_of(const std::string& id, const Kernels& kernels);

// Holds one of `kernels` against its reference, in this process. `thorough` adds cases that take seconds.
Check probe_kernel(const std::string& id, const Kernels& kernels, const KernelSizes& sizes, bool thorough);
// Each that is in use.
std::vector<Check> probe_kernels(const Kernels& kernels, const KernelSizes& sizes, bool thorough);

}  // namespace onefold
