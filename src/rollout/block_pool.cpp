#include "rollout/block_pool.h"

#include <numeric>

#include "base/error.h"

namespace onefold {

// Low and recently used blocks come first, so that on CPU the rest of the pool is never touched.
BlockPool::BlockPool(int64_t blocks) : users_(blocks), free_(blocks) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

BlockId BlockPool::allocate() {
  if (free_.empty()) fail("the KV pool has no free block");
  const BlockId block = free_.back();
  free_.pop_back();
  users_[block] = 1;
  return block;
}

void BlockPool::release(BlockId block) {
  if (--users_[block] == 0) free_.push_back(block);
}

void BlockPool::share(const BlockTable& table) {
  for (const BlockId block : table) ++users_[block];
}

void BlockPool::release(BlockTable& table) {
  for (const BlockId block : table) release(block);
  table.clear();
}

}  // namespace onefold
