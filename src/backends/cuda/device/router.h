#pragma once

#include "backends/cuda/device/thin_product.h"

namespace onefold::cuda {

// A block for each few rows and few experts. There is little to read, so its warps share the depth.
template <typename Product>
struct RouterLogits {
  using T = Product::Value;
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kRows = 16;
  static constexpr int kExperts = 2 * Product::kPairs;
  using Shared = Array<Array<float, kRows * kExperts>, kWarps>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int first_expert = static_cast<int>(block.index) % parts_of(experts, kExperts) * kExperts;
    const int first_row = static_cast<int>(block.index) / parts_of(experts, kExperts) * kRows;
    const int count = lesser(kRows, rows - first_row);
    const int busy_warps = lesser(kWarps, parts_of(hidden, kDepthStep));
    auto& parts = shared_as<Shared>(block);
    if (block.warp() < busy_warps) {
      Product::template run<kRows>(
          block, count, {hidden, block.warp(), kWarps},
          [&](int pair, int side) { return router[lesser(first_expert + (2 * pair) + side, experts - 1)]; },
          [&](int row) { return input[first_row + row]; },
          [&](int pair, int row, float first, float second) {
            parts[block.warp()][(row * kExperts) + (2 * pair)] = first;
            parts[block.warp()][(row * kExperts) + (2 * pair) + 1] = second;
          });
    }
    block.sync();
    for (int i = block.thread; i < count * kExperts; i += kThreads) {
      float sum = 0;
      for (int warp = 0; warp < busy_warps; ++warp) sum += parts[warp][i];
      const int expert = first_expert + (i % kExperts);
      if (expert < experts) logits[(int64_t{first_row + (i / kExperts)} * experts) + expert] = sum;
    }
  }

  Rows<const T> input;
  Rows<const T> router;
  float* logits;  // [rows, experts]
  int rows;
  int experts;
  int hidden;
};

// One warp per row. Ranks order NaNs too, so the experts are always valid and distinct.
struct ChooseExperts {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int64_t row = block.grid_warp();
    if (row >= rows) return;
    const float* own = logits + (row * experts);
    float* own_weights = weights + (row * per_token);
    uint64_t last = ~uint64_t{0};
    float largest = 0;
    float total = 0;
    for (int choice = 0; choice < per_token; ++choice) {
      uint64_t best = 0;
      for (int expert = block.lane(); expert < experts; expert += kLanes) {
        const uint64_t rank = rank_of(own[expert], expert);
        if (choice == 0 || rank < last) best = greater(best, rank);
      }
      last = over_lanes(block, best, Max{});
      if (choice == 0) largest = ranked_value(last);
      const float weight = expf(ranked_value(last) - largest);
      total += weight;
      if (choice % kLanes != block.lane()) continue;
      chosen[(row * per_token) + choice] = ranked_place(last);
      own_weights[choice] = weight;
    }
    if (normalizes == 0) {
      total = 0;
      for (int expert = block.lane(); expert < experts; expert += kLanes)
        total += expf(own[expert] - largest);
      total = over_lanes(block, total, Sum{});
    }
    for (int choice = block.lane(); choice < per_token; choice += kLanes) own_weights[choice] /= total;
  }

  const float* logits;
  int32_t* chosen;  // [rows, per_token]
  float* weights;
  int rows;
  int experts;
  int per_token;
  int normalizes;
};

// One warp per row, and at first one lane per group.
struct ChooseBySigmoid {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int64_t row = block.grid_warp();
    if (row >= rows) return;
    const float* own = logits + (row * experts);
    float* own_weights = weights + (row * per_token);
    const uint32_t kept = kept_groups < groups ? best_groups(block, own) : ~0U;
    uint64_t last = ~uint64_t{0};
    float total = 0;
    for (int choice = 0; choice < per_token; ++choice) {
      uint64_t best = 0;
      for (int expert = block.lane(); expert < experts; expert += kLanes) {
        const uint64_t rank = rank_of(biased(own, expert), expert);
        const bool takes_part = (kept >> static_cast<unsigned>(expert / (experts / groups)) & 1U) != 0;
        if (takes_part && (choice == 0 || rank < last)) best = greater(best, rank);
      }
      last = over_lanes(block, best, Max{});
      const float score = sigmoid(own[ranked_place(last)]);
      total += score;
      if (choice % kLanes != block.lane()) continue;
      chosen[(row * per_token) + choice] = ranked_place(last);
      own_weights[choice] = score;
    }
    const float factor = normalizes != 0 ? scale / (total + epsilon) : scale;
    for (int choice = block.lane(); choice < per_token; choice += kLanes) own_weights[choice] *= factor;
  }

  ONEFOLD_DEVICE float biased(const float* own, int expert) const {
    return sigmoid(own[expert]) + bias[expert];
  }

  // A bit for each.
  ONEFOLD_DEVICE uint32_t best_groups(const auto& block, const float* own) const {
    const int size = experts / groups;
    float first = -INFINITY;
    float second = -INFINITY;
    for (int i = 0; i < size && block.lane() < groups; ++i) {
      const float score = biased(own, (block.lane() * size) + i);
      second = fmaxf(second, fminf(first, score));
      first = fmaxf(first, score);
    }
    uint64_t rank = block.lane() < groups ? rank_of(first + second, block.lane()) : 0;
    uint32_t kept = 0;
    for (int i = 0; i < kept_groups; ++i) {
      const int group = ranked_place(over_lanes(block, rank, Max{}));
      kept |= 1U << static_cast<unsigned>(group);
      if (group == block.lane()) rank = 0;
    }
    return kept;
  }

  const float* logits;
  const float* bias;
  int32_t* chosen;  // [rows, per_token]
  float* weights;
  int rows;
  int experts;
  int per_token;
  int normalizes;
  int groups;  // at most kLanes
  int kept_groups;
  float scale;
  float epsilon;
};

}  // namespace onefold::cuda
