#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/tensor.h"

namespace onefold {

// A copy to pinned memory on the host, which is under way. Waiting for it does not wait for later work.
class Download {
 public:
  explicit Download(const Tensor& source) : values_(source) {
    if (source.is_cpu()) return;
    values_ = staging_for(source.device(), source.sizes(), source.scalar_type())
                  .copy_(source, /*non_blocking=*/true);
    arrival_.emplace(source.device().type());
    arrival_->record(c10::impl::VirtualGuardImpl(source.device().type()).getStream(source.device()));
  }

  const Tensor& arrived() const {
    if (arrival_) arrival_->synchronize();
    return values_;
  }

 private:
  Tensor values_;
  std::optional<c10::Event> arrival_;
};

}  // namespace onefold
