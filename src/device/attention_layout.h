#pragma once

#include "base/tensor.h"

namespace onefold {

// Where each sequence lies in a flat run of tokens.
struct Offsets {
  Offsets() = default;
  Offsets(const std::vector<int64_t>& lengths, at::Device device) {
    for (const int64_t length : lengths) {
      host.push_back(host.back() + static_cast<int32_t>(length));
      longest = std::max(longest, length);
    }
    on_device = to_tensor(host, device);
  }

  int64_t sequences() const { return std::ssize(host) - 1; }
  int64_t begin(int64_t sequence) const { return host[sequence]; }
  int64_t end(int64_t sequence) const { return host[sequence + 1]; }
  int64_t length(int64_t sequence) const { return end(sequence) - begin(sequence); }

  std::vector<int32_t> host{0};  // [sequences + 1]
  Tensor on_device;
  int64_t longest = 0;
};

// Causal attention over packed sequences. A sequence's queries are its last tokens, so it has at least as
// many keys as queries.
struct AttentionLayout {
  // Of the `seen` keys up to a query's own, how many are too old for it.
  int64_t forgotten(int64_t seen) const { return window > 0 ? std::max<int64_t>(0, seen - window) : 0; }

  Offsets queries;
  Offsets keys;
  int64_t window = 0;  // the most keys that a query sees, its own among them; 0 for all
  bool is_causal =
      true;  // else a query sees all keys of its sequence. Only image_attention kernels get that.
};

// The same, with keys and values in blocks of a pool.
struct PagedLayout : AttentionLayout {
  Tensor key_slots;  // [keys], int64: block * block size + offset in the block
};

}  // namespace onefold
