#include "device/guards.h"

#include <ATen/ops/full.h>
#include <c10/util/accumulate.h>

namespace onefold {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr uint8_t kGuardValue = 0xFF;

// Not thread-local: a backward kernel runs on autograd's thread.
Guards* active_guards = nullptr;

}  // namespace

Guards::Guards() { active_guards = this; }
Guards::~Guards() { active_guards = nullptr; }

Tensor Guards::empty(at::IntArrayRef shape, const at::TensorOptions& options) {
  const auto element = static_cast<int64_t>(options.dtype().itemsize());
  const int64_t values = c10::multiply_integers(shape);
  const Tensor bytes = at::full({(values * element) + (2 * kGuardBytes)}, kGuardValue, at::kByte);
  const Tensor& buffer =
      buffers_.emplace_back(bytes.view(options.dtype().toScalarType()).to(options.device()));
  // Detached, so that autograd does not take it for a view.
  return buffer.narrow(0, kGuardBytes / element, values).view(shape).variable_data();
}

bool Guards::intact() const {
  return std::ranges::all_of(buffers_, [](const Tensor& buffer) {
    const int64_t guard = kGuardBytes / buffer.element_size();
    const auto holds = [&](int64_t start) {
      return (buffer.narrow(0, start, guard).cpu().view(at::kByte) == kGuardValue).all().item<bool>();
    };
    return holds(0) && holds(buffer.size(0) - guard);
  });
}

Tensor new_output(const Tensor& like, at::IntArrayRef shape, std::optional<DType> dtype) {
  const at::TensorOptions options = like.options().dtype(dtype.value_or(like.scalar_type()));
  return active_guards == nullptr ? at::empty(shape, options) : active_guards->empty(shape, options);
}

}  // namespace onefold
