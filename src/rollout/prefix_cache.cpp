#include "rollout/prefix_cache.h"

#include <utility>

namespace onefold {

void PrefixCache::keep(std::span<const TokenId> tokens, const Entry& entry) {
  // Entries that share their blocks would otherwise grow without bound, each with its own tokens.
  constexpr int64_t kMostEntries = 4096;
  const auto [place, is_new] = entries_.try_emplace({tokens.begin(), tokens.end()}, entry);
  touch(place);
  if (!is_new) {
    place->second.request.reset();  // two may go on from it
    return;
  }
  blocks_.share(place->second.blocks);
  if (const auto slot = place->second.slot) slots_.share({*slot});
  if (size() > kMostEntries) evict();
}

// In sorted order, the entries that have most in common with a key are its two neighbours.
PrefixCache::Hit PrefixCache::find(std::span<const TokenId> tokens) {
  Hit best;
  while (best.tokens == 0 && !tokens.empty() && !entries_.empty()) {
    const auto after = entries_.upper_bound({tokens.begin(), tokens.end()});
    if (after != entries_.end() && has_shorter_prefixes(*after))
      best = {after, common_prefix_length(after->first, tokens)};
    if (after == entries_.begin()) break;
    const auto before = std::prev(after);
    tokens = tokens.first(common_prefix_length(before->first, tokens));
    const bool serves = has_shorter_prefixes(*before) || tokens.size() == before->first.size();
    if (serves && std::ssize(tokens) >= best.tokens) best = {before, std::ssize(tokens)};
  }
  if (best.tokens > 0) touch(best.entry);
  return best;
}

void PrefixCache::touch(Entries::iterator entry) {
  by_use_.erase(std::exchange(entry->second.last_use, ++clock_));
  by_use_[clock_] = entry;
}

void PrefixCache::erase(Entries::iterator entry) {
  blocks_.release(entry->second.blocks);
  if (const auto slot = entry->second.slot) slots_.release(*slot);
  by_use_.erase(entry->second.last_use);
  entries_.erase(entry);
}

void PrefixCache::erase_request(int64_t request) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->second.request == request) erase(entry);
  }
}

bool PrefixCache::evict() {
  if (by_use_.empty()) return false;
  erase(by_use_.begin()->second);
  return true;
}

void PrefixCache::clear() {
  while (!entries_.empty()) erase(entries_.begin());
}

}  // namespace onefold
