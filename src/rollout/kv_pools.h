#pragma once

#include <algorithm>

#include "parallel/region.h"
#include "rollout/block_pool.h"

namespace onefold {

// One pool of the KV cache. Under a window a sequence's blocks are a ring, in which a token takes the place
// of the one that has just left the window. Keys are turned before they are stored, so their order does not
// matter.
struct Paging {
  int64_t held(int64_t tokens) const { return window > 0 ? std::min(tokens, window) : tokens; }
  int64_t blocks_for(int64_t tokens) const { return ceil_div(held(tokens), block_tokens); }
  int64_t place(int64_t position) const { return window > 0 ? position % window : position; }
  // Counts tokens through the pool.
  int64_t key_slot(const BlockTable& table, int64_t position) const {
    return (table[place(position) / block_tokens] * block_tokens) + (place(position) % block_tokens);
  }
  // The entries of a table that these positions are written to, ascending.
  Shape entries_of(Slice positions) const;

  int64_t blocks = 0;
  int64_t block_tokens = 0;
  int64_t window = 0;
};

// One for each pool.
using BlockTables = std::vector<BlockTable>;

struct BlockCopy {
  BlockId from;
  BlockId to;
  size_t pool = 0;
};

// Which blocks are in use: one pool for the layers without a window and one for those with it, if there are
// both.
class KvPools {
 public:
  explicit KvPools(std::vector<Paging> pagings);

  int64_t free_blocks() const;
  // Whether so many tokens have left a window.
  bool forgets(int64_t tokens) const { return pagings_.back().held(tokens) < tokens; }
  // Adds a sequence's blocks to `listed`, and says whether every pool has that many.
  bool can_list(int64_t tokens, Shape& listed) const;

  BlockTables first_blocks(BlockTables tables, int64_t tokens) const;
  void share(const BlockTables& tables);
  // Empties them.
  void release(BlockTables& tables);

  // Whether make_writable() finds its blocks, and leaves `spare` more. Without tables, all would be new.
  bool can_write(const BlockTables& tables, Slice positions, int64_t spare = 0) const;
  // Gives the tables blocks of their own for these positions. A shared block is to be copied first.
  void make_writable(BlockTables& tables, Slice positions, std::vector<BlockCopy>& copies);

 private:
  std::vector<Paging> pagings_;
  std::vector<BlockPool> pools_;
};

}  // namespace onefold
