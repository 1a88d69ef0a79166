#pragma once

#include "device/kernels.h"

namespace onefold::ascend {

// The vendor's fused ops. Which dtypes and sizes each takes depends on the release, and their trials find
// out.
Kernels fused_kernels(DType dtype);
// Those of a decode step.
Kernels with_step_kernels(Kernels kernels);

// Both kinds use these.
Tensor swiglu(const Tensor& gate_and_up);
Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin);

// [2048, 2048], true above the diagonal. The attention op stretches it to any length.
Tensor make_causal_mask(at::Device device);
// These two are the active backend's, since no tensor may outlive torch_npu's shutdown.
const Tensor& causal_mask();
// `count` times the value. It is made once, in the step that comes before a capture, and never moves.
const Tensor& constant(int64_t count, double value, DType dtype);

}  // namespace onefold::ascend
