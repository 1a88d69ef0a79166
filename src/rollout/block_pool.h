#pragma once

#include <cstdint>
#include <vector>

namespace onefold {

using BlockId = int32_t;
using BlockTable = std::vector<BlockId>;

// Which blocks of the KV cache are in use, and by how many sequences.
class BlockPool {
 public:
  explicit BlockPool(int64_t blocks);

  int64_t free_blocks() const { return std::ssize(free_); }
  bool is_shared(BlockId block) const { return users_[block] > 1; }

  BlockId allocate();
  void release(BlockId block);
  void share(const BlockTable& table);
  // Empties the table.
  void release(BlockTable& table);

 private:
  std::vector<int32_t> users_;
  std::vector<BlockId> free_;
};

}  // namespace onefold
