#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <span>

#include "base/interface.h"
#include "data/image.h"
#include "rollout/kv_pools.h"

namespace onefold {

// What earlier sequences have computed, for later ones that begin with the same tokens. It holds a share of
// their blocks and slots, and is searched by the tokens themselves, so no two prefixes can collide.
class PrefixCache : NonCopyable {
 public:
  struct Entry {
    BlockTables blocks;
    std::optional<BlockId> slot;
    std::vector<uint16_t> routes;
    std::optional<int64_t> request;  // that ended here, and may go on
    int64_t last_use = 0;
  };
  using Entries = std::map<TokenIds, Entry>;

  struct Hit {
    Entries::iterator entry;
    int64_t tokens = 0;  // 0 for a miss
  };

  PrefixCache(KvPools& blocks, BlockPool& slots) : blocks_(blocks), slots_(slots) {}

  void keep(std::span<const TokenId> tokens, const Entry& entry);
  // The longest prefix that it has. That entry is then the last to be evicted.
  Hit find(std::span<const TokenId> tokens);

  int64_t size() const { return std::ssize(entries_); }
  void erase(Entries::iterator entry);
  void erase_request(int64_t request);
  // The least recently used entry. False if there is none.
  bool evict();
  void clear();

 private:
  // A recurrent state is that of all the tokens, and so is a ring that has gone round.
  bool has_shorter_prefixes(const Entries::value_type& entry) const {
    return !entry.second.slot && !blocks_.forgets(std::ssize(entry.first));
  }
  void touch(Entries::iterator entry);

  KvPools& blocks_;
  BlockPool& slots_;
  Entries entries_;
  std::map<int64_t, Entries::iterator> by_use_;
  int64_t clock_ = 0;
};

}  // namespace onefold
