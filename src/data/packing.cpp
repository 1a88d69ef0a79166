#include "data/packing.h"

#include <set>

namespace onefold {

std::vector<Pack> pack_by_best_fit(const std::vector<int64_t>& lengths, int64_t capacity) {
  std::vector<Pack> packs;
  std::set<std::pair<int64_t, int64_t>> room_by_pack;
  for (int64_t item = 0; item < std::ssize(lengths); ++item) {
    auto fit = room_by_pack.lower_bound({lengths[item], 0});
    if (fit == room_by_pack.end()) {
      fit = room_by_pack.emplace(capacity, std::ssize(packs)).first;
      packs.emplace_back();
    }
    const auto [room, pack] = room_by_pack.extract(fit).value();
    packs[pack].push_back(item);
    room_by_pack.emplace(room - lengths[item], pack);
  }
  return packs;
}

}  // namespace onefold
