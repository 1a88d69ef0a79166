// The bytes of device memory that each of our kernels reads and writes, from its parameter and its indices.
// What a cache would absorb, such as an input that several blocks read, counts once.
#pragma once

#include <random>
#include <span>
#include <vector>

#include "../../cuda_emulation/emulator.h"

namespace stand_in::cuda {

namespace own = onefold::cuda;

struct Traffic {
  std::vector<int64_t> read;
  std::vector<int64_t> written;  // the first is dense
  void* output = nullptr;        // of that one, where a fault can be planted in it
};

template <typename T>
int64_t size_of(auto... counts) {
  return (int64_t{sizeof(T)} * ... * counts);
}

// Of kernels that no count depends on.
inline Traffic traffic_of(const auto& /*kernel*/, int64_t /*blocks*/) { return {}; }

template <typename T>
Traffic traffic_of(const own::SwiGlu<T>& kernel, int64_t blocks) {
  const int64_t half = size_of<T>(blocks, kernel.width);
  return {{2 * half}, {half}, kernel.output};
}

template <typename T, int kPack>
Traffic traffic_of(const own::AddNorm<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.rows, kernel.hidden);
  return {{rows, rows, size_of<T>(kernel.hidden)}, {rows, rows}, kernel.normed};
}

template <typename T>
Traffic traffic_of(const own::GatedNorm<T>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.rows, kernel.heads, kernel.size);
  return {{rows, rows}, {rows}, kernel.output};
}

template <typename T>
Traffic traffic_of(const own::StoreKeys<T>& kernel, int64_t /*blocks*/) {
  const int64_t queries = size_of<T>(kernel.rows, kernel.heads, kernel.size);
  const int64_t keys = size_of<T>(kernel.rows, kernel.kv_heads, kernel.size);
  return {{queries, keys, keys, size_of<T>(2, kernel.rows, kernel.pairs)},
          {queries, keys, keys},
          kernel.turned_query};
}

inline int64_t split_bytes(const own::Splits& splits) {
  int64_t used = 0;
  for (const int length : std::span(splits.lengths, splits.rows)) used += own::Splits::used_by(length);
  return size_of<float>(used, splits.heads, splits.size + 1);
}

template <typename T>
Traffic attention_traffic(const own::PagedAttention<T>& kernel, int reads_of_a_head) {
  const own::Splits& splits = kernel.splits;
  int64_t tokens = 0;
  for (const int length : std::span(splits.lengths, splits.rows)) tokens += length;
  const int64_t keys = size_of<T>(tokens, kernel.kv_heads, splits.size, reads_of_a_head);
  return {{keys, keys, size_of<T>(splits.rows, splits.heads, splits.size)}, {split_bytes(splits)}};
}

template <typename T>
Traffic traffic_of(const own::AttendPlainly<T>& kernel, int64_t /*blocks*/) {
  return attention_traffic(kernel, kernel.sharing);
}

template <int kSize, int kHeads>
Traffic traffic_of(const own::AttendByTiles<kSize, kHeads>& kernel, int64_t /*blocks*/) {
  return attention_traffic(kernel, 1);
}

inline Traffic traffic_of(const own::AttendToLatents& kernel, int64_t /*blocks*/) {
  return attention_traffic(kernel, 1);
}

template <typename T>
Traffic traffic_of(const own::MergeSplits<T>& kernel, int64_t /*blocks*/) {
  const own::Splits& splits = kernel.splits;
  return {{split_bytes(splits)}, {size_of<T>(splits.rows, splits.heads, splits.size)}, kernel.output};
}

template <typename T, int kPack>
Traffic traffic_of(const own::ConvStep<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.rows, kernel.channels);
  const int64_t windows = rows * (kernel.width - 1);
  return {{rows, windows, size_of<T>(kernel.channels, kernel.width)}, {rows, windows}, kernel.output};
}

template <typename T, int kPack>
Traffic traffic_of(const own::DeltaStep<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t keys = size_of<T>(kernel.rows, kernel.heads / kernel.sharing, kernel.key_size);
  const int64_t values = size_of<T>(kernel.rows, kernel.heads, kernel.value_size);
  const int64_t states = size_of<float>(kernel.rows, kernel.heads, kernel.value_size, kernel.key_size);
  return {{keys, keys, values, states}, {values, states}, kernel.output};
}

template <typename Product>
Traffic traffic_of(const own::RouterLogits<Product>& kernel, int64_t /*blocks*/) {
  return {{size_of<typename Product::Value>(kernel.rows + kernel.experts, kernel.hidden)},
          {size_of<float>(kernel.rows, kernel.experts)},
          kernel.logits};
}

inline Traffic traffic_of(const own::ChooseExperts& kernel, int64_t /*blocks*/) {
  const int64_t choices = size_of<float>(kernel.rows, kernel.per_token);
  return {{size_of<float>(kernel.rows, kernel.experts)}, {choices, choices}, kernel.weights};
}

inline Traffic traffic_of(const own::ChooseBySigmoid& kernel, int64_t /*blocks*/) {
  const int64_t choices = size_of<float>(kernel.rows, kernel.per_token);
  return {{size_of<float>(kernel.rows + 1, kernel.experts)}, {choices, choices}, kernel.weights};
}

inline Traffic traffic_of(const own::GroupChoices& kernel, int64_t /*blocks*/) {
  const int64_t choices = size_of<int32_t>(kernel.choices.rows, kernel.choices.per_token);
  return {{choices}, {choices, size_of<own::ChoiceGroup>(kernel.most_groups)}};
}

// Each group reads its expert's matrix.
template <typename Product>
Traffic expert_traffic(const own::ExpertProduct<Product>& kernel, int64_t blocks, int outputs) {
  using T = Product::Value;
  int64_t groups = 0;
  int64_t choices = 0;
  for (const auto& group :
       std::span(kernel.groups, blocks / own::parts_of(kernel.pairs, kernel.kBlockPairs))) {
    groups += group.count > 0 ? 1 : 0;
    choices += group.count;
  }
  return {{size_of<T>(groups, 2, kernel.pairs, kernel.depth), size_of<T>(choices, kernel.depth)},
          {size_of<T>(choices, outputs)}};
}

template <typename Product>
Traffic traffic_of(const own::ExpertsGateAndUp<Product>& kernel, int64_t blocks) {
  return expert_traffic(kernel, blocks, kernel.pairs);
}

template <typename Product>
Traffic traffic_of(const own::ExpertsDown<Product>& kernel, int64_t blocks) {
  return expert_traffic(kernel, blocks, kernel.hidden);
}

template <typename T, int kPack>
Traffic traffic_of(const own::SumChoices<T, kPack>& kernel, int64_t /*blocks*/) {
  const own::Choices& choices = kernel.choices;
  int64_t results = 0;
  for (int choice = 0; choice < choices.rows * choices.per_token; ++choice)
    results += choices.own_expert(choice / choices.per_token, choice % choices.per_token) >= 0 ? 1 : 0;
  return {{size_of<T>(results, kernel.hidden)}, {size_of<T>(choices.rows, kernel.hidden)}, kernel.output};
}

struct CountingBlock : own::emulation::EmulatedBlock {
  auto stream(const auto* place) const {
    streamed += sizeof(*place);
    return read(place);
  }

  static inline thread_local int64_t streamed = 0;
};

// Its passes depend on the rule and the logits, so the first row is drawn again, and its loads are counted.
// Other kinds of logits than the usual are not worth the time that this takes to compile.
inline Traffic traffic_of(const own::Draw<own::Bf16, 8>& kernel, int64_t /*blocks*/) {
  using Kernel = own::Draw<own::Bf16, 8>;
  auto entry = own::emulation::entry_of<Kernel>("Draw");
  entry.body = [](const void* draw, const own::BlockPlace& place, own::emulation::Multiprocessor& machine) {
    (*static_cast<const Kernel*>(draw))(CountingBlock{{place, &machine}});
  };
  CountingBlock::streamed = 0;
  own::emulation::run(entry, &kernel, 1, entry.shared_bytes);
  const int64_t row = size_of<own::Bf16>(kernel.vocabulary);
  return {std::vector<int64_t>(CountingBlock::streamed / row, row * kernel.rows),
          {size_of<float>(3, kernel.rows)}};
}

// Without values, a kernel still leaves what steers later ones, or the host. True if it must run for that.
inline bool steers(const auto& /*kernel*/) { return false; }
inline bool steers(const own::GroupChoices& /*kernel*/) { return true; }

template <typename T>
void fill_randomly(const T* logits, int64_t count) {
  static std::mt19937 generator;  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal(0, 3);
  for (T& logit : std::span(const_cast<T*>(logits), count)) own::store(logit, normal(generator));
}

inline bool steers(const own::ChooseExperts& kernel) {
  fill_randomly(kernel.logits, int64_t{kernel.rows} * kernel.experts);
  return true;
}

template <typename T, int kPack>
bool steers(const own::Draw<T, kPack>& kernel) {
  for (unsigned part = 0; part < kernel.vocabulary / kernel.part_size; ++part)
    fill_randomly(kernel.logits(0, part), kernel.part_size);
  for (int row = 0; row < kernel.rows; ++row)
    kernel.tokens[row][0] = kernel.logprobs[row][0] = kernel.cutoffs[row][0] = 0;
  return false;
}

}  // namespace stand_in::cuda
