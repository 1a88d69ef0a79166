#include "backends/grouped_mm.h"

#include <ATen/ops/_grouped_mm.h>

namespace onefold {

Tensor grouped_mm(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  return at::_grouped_mm(input, matrices, ends);
}

}  // namespace onefold
