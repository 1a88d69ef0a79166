#include "device/recurrent_layout.h"

#include <bit>
#include <unordered_map>

#include "base/random.h"

namespace onefold {
namespace {

// Up to here, sequences have few enough chunks for a launch each. Larger chunks take more arithmetic.
constexpr int64_t kLongestInUsualChunks = 64 * kDeltaChunkTokens;

Tensor int32_tensor(const Shape& values, const Offsets& offsets) {
  return to_tensor(std::vector<int32_t>(values.begin(), values.end()), offsets.on_device.device());
}

ChunkChains chains_of(const Offsets& offsets, const Shape& parents) {
  Shape chains;
  Shape spans;
  for (int64_t sequence = 0; sequence < offsets.sequences(); ++sequence) {
    const int64_t first = std::ssize(spans) / 2;
    for (int64_t token = offsets.begin(sequence); token < offsets.end(sequence); token += kDeltaChunkTokens)
      spans.insert(spans.end(), {token, std::min(kDeltaChunkTokens, offsets.end(sequence) - token)});
    chains.insert(chains.end(), {first, std::ssize(spans) / 2, parents[sequence]});
  }
  return {int32_tensor(chains, offsets).view({-1, 3}), int32_tensor(spans, offsets).view({-1, 2})};
}

Shape longest_first(const Offsets& offsets, const Shape& parents, bool branches) {
  Shape order = identity_permutation(offsets.sequences());
  std::erase_if(order, [&](int64_t sequence) { return (parents[sequence] >= 0) != branches; });
  std::ranges::stable_sort(order, std::greater(), [&](int64_t sequence) { return offsets.length(sequence); });
  return order;
}

int64_t batched_chunk_tokens(int64_t longest) {
  if (longest > kLongestInUsualChunks) return 2 * kDeltaChunkTokens;
  return std::min(kDeltaChunkTokens, static_cast<int64_t>(std::bit_ceil<uint64_t>(longest)));
}

ChunkBatches batches_of(const Offsets& offsets, const Shape& parents) {
  const int64_t size = batched_chunk_tokens(offsets.longest);
  Shape latest = identity_permutation(offsets.sequences());  // by sequence: its chunk so far, or its start
  int64_t chunks = 0;
  for (const int64_t sequence : latest) chunks += ceil_div(offsets.length(sequence), size);
  for (int64_t& start : latest) start += chunks;

  std::vector<ChunkBatches::Batch> batches;
  Shape previous;
  Shape tokens;
  std::vector<float> is_token;
  Shape places(offsets.host.back());
  const auto add_chunk = [&](int64_t sequence, int64_t start) {
    previous.push_back(latest[start == 0 && parents[sequence] >= 0 ? parents[sequence] : sequence]);
    latest[sequence] = std::ssize(previous) - 1;
    const int64_t first = offsets.begin(sequence) + start;
    for (int64_t token = first; token < first + size; ++token) {
      const bool is_within = token < offsets.end(sequence);
      if (is_within) places[token] = std::ssize(tokens);
      tokens.push_back(is_within ? token : first);
      is_token.push_back(static_cast<float>(is_within));
    }
  };
  for (const bool branches : {false, true}) {
    Shape going_on = longest_first(offsets, parents, branches);
    for (int64_t start = 0; !going_on.empty(); start += size) {
      batches.push_back({std::ssize(previous), std::ssize(going_on),
                         start == 0 ? std::nullopt : std::optional(batches.back().first)});
      for (const int64_t sequence : going_on) add_chunk(sequence, start);
      std::erase_if(going_on, [&](int64_t sequence) { return offsets.length(sequence) <= start + size; });
    }
  }
  const at::Device device = offsets.on_device.device();
  return {size,
          std::move(batches),
          to_tensor(tokens, device),
          to_tensor(is_token, device).view({-1, 1, size, 1}),
          to_tensor(places, device),
          to_tensor(previous, device),
          to_tensor(latest, device)};
}

}  // namespace

ConvLayout::ConvLayout(const Offsets& offsets, int64_t width, const Shape& parents)
    : tokens(offsets.host.back()) {
  const int64_t window = width - 1;
  Shape rows;
  Shape read;
  Shape left_behind;
  Shape lent;
  Shape lenders;
  std::unordered_map<int64_t, int64_t> lender_of_row;
  for (int64_t sequence = 0; sequence < offsets.sequences(); ++sequence) {
    const int64_t parent = parents.empty() ? -1 : parents[sequence];
    for (int64_t i = 0; i < window; ++i) {
      rows.push_back(tokens + (sequence * window) + i);
      read.push_back(parent < 0 ? rows.back() : left_behind[(parent * window) + i]);
      const auto [lender, is_new] = lender_of_row.try_emplace(read.back(), std::ssize(lent));
      lenders.push_back(lender->second);
      if (is_new) lent.push_back(read.back());
    }
    for (int64_t token = offsets.begin(sequence); token < offsets.end(sequence); ++token) {
      rows.push_back(token);
      read.push_back(token);
    }
    left_behind.insert(left_behind.end(), read.end() - window, read.end());
  }
  Shape places(rows.size());
  for (int64_t place = 0; place < std::ssize(rows); ++place) places[rows[place]] = place;

  row_of_place = int32_tensor(rows, offsets);
  place_of_row = int32_tensor(places, offsets);
  sources = int32_tensor(read, offsets);
  next_windows = int32_tensor(left_behind, offsets);
  if (read == rows) return;
  lent_rows = to_tensor(lent, sources.device());
  lender_of_window = to_tensor(lenders, sources.device());
}

ChunkLayout::ChunkLayout(const Offsets& offsets, Shape parents) {
  parents.resize(offsets.sequences(), -1);
  has_branches = std::ranges::max(parents) >= 0;
  by_sequence = chains_of(offsets, parents);
  by_number = batches_of(offsets, parents);
}

}  // namespace onefold
