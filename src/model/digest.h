#pragma once

#include "parallel/region.h"

namespace onefold {

// A sum over the values' bits, each weighted by its place in the whole tensor. So the digests of any regions
// that tile a tensor add up to the same number, and changing any one value changes it. Waits for the device.
uint64_t digest_of(const Tensor& values, const Region& region);

}  // namespace onefold
