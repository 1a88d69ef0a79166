#pragma once

#include <span>

#include "device/kernels.h"

namespace onefold {

// An entry of Kernels, by the name that users see.
struct KernelSlot {
  // As --disable-kernels takes it.
  std::string id() const;

  std::string_view op;
  std::string_view otherwise;  // what runs without a kernel; empty if that is not worth saying
  const KernelLabel& (*label)(const Kernels&);  // with an empty name where there is no kernel
  void (*clear)(Kernels&);
};

std::span<const KernelSlot> kernel_slots();

// `ids` may also hold "all". Graphs go with the decode kernel.
Kernels without(Kernels kernels, const std::vector<std::string>& ids);

// Which kernel each op runs, references included.
std::string summary_of(Kernels kernels);

}  // namespace onefold
