#include "rollout/kv_pools.h"

#include <utility>

namespace onefold {

Shape Paging::entries_of(Slice positions) const {
  Shape entries;
  const int64_t first = place(positions.end() - held(positions.length));
  const int64_t end = first + held(positions.length);
  // What passes the ring's end goes on at its start.
  for (int64_t entry = 0; entry < blocks_for(end - held(end)); ++entry) entries.push_back(entry);
  for (int64_t entry = std::max(first / block_tokens, std::ssize(entries)); entry < blocks_for(end); ++entry)
    entries.push_back(entry);
  return entries;
}

KvPools::KvPools(std::vector<Paging> pagings) : pagings_(std::move(pagings)) {
  for (const Paging& paging : pagings_) pools_.emplace_back(paging.blocks);
}

int64_t KvPools::free_blocks() const {
  int64_t count = 0;
  for (const BlockPool& pool : pools_) count += pool.free_blocks();
  return count;
}

bool KvPools::can_list(int64_t tokens, Shape& listed) const {
  listed.resize(pools_.size());
  bool fits = true;
  for (size_t i = 0; i < pools_.size(); ++i)
    fits &= (listed[i] += pagings_[i].blocks_for(tokens)) <= pagings_[i].blocks;
  return fits;
}

BlockTables KvPools::first_blocks(BlockTables tables, int64_t tokens) const {
  for (size_t i = 0; i < tables.size(); ++i) tables[i].resize(pagings_[i].blocks_for(tokens));
  return tables;
}

void KvPools::share(const BlockTables& tables) {
  for (size_t i = 0; i < tables.size(); ++i) pools_[i].share(tables[i]);
}

void KvPools::release(BlockTables& tables) {
  for (size_t i = 0; i < tables.size(); ++i) pools_[i].release(tables[i]);
  tables.clear();
}

bool KvPools::can_write(const BlockTables& tables, Slice positions, int64_t spare) const {
  for (size_t i = 0; i < pools_.size(); ++i) {
    const int64_t wanted = std::ranges::count_if(pagings_[i].entries_of(positions), [&](int64_t entry) {
      return tables.empty() || entry >= std::ssize(tables[i]) || pools_[i].is_shared(tables[i][entry]);
    });
    if (pools_[i].free_blocks() < wanted + spare) return false;
  }
  return true;
}

void KvPools::make_writable(BlockTables& tables, Slice positions, std::vector<BlockCopy>& copies) {
  tables.resize(pools_.size());
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const int64_t entry : pagings_[i].entries_of(positions)) {
      if (entry == std::ssize(tables[i])) {
        tables[i].push_back(pools_[i].allocate());
      } else if (BlockId& block = tables[i][entry]; pools_[i].is_shared(block)) {
        copies.push_back({block, pools_[i].allocate(), i});
        pools_[i].release(std::exchange(block, copies.back().to));
      }
    }
  }
}

}  // namespace onefold
