#pragma once

#include "device/kernels.h"

namespace onefold {

// Graphs whose replay simply does the work again.
std::unique_ptr<GraphPool> rerunning_graph_pool();

// Samples from a small model with these heads twice, with these kernels: through their graphs, and with the
// same steps launched anew. Returns the largest gap in a log-prob, or 1 if a token differs. It leaves other
// kernels in the backend.
double graph_trial(Kernels kernels, const KernelSizes& sizes);

}  // namespace onefold
