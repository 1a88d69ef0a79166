#pragma once

#include <cstdint>
#include <vector>

namespace onefold {

using Pack = std::vector<int64_t>;

// Groups the indices of `lengths` into packs of at most `capacity` tokens. Each item goes, in its turn, into
// the fullest pack that has room. Sorting by length first would gain little, and put like rows into one step.
// An item that is longer than `capacity` gets a pack of its own.
std::vector<Pack> pack_by_best_fit(const std::vector<int64_t>& lengths, int64_t capacity);

}  // namespace onefold
