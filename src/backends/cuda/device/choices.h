#pragma once

#include "backends/cuda/device/reduce.h"

namespace onefold::cuda {

// A thread for each token and pack, which adds the token's rows in order.
template <typename T, int kPack = 1>
struct SumRows {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int item = (static_cast<int>(block.index) * kThreads) + block.thread;
    const int token = item / (hidden / kPack);
    const int first = item % (hidden / kPack) * kPack;
    if (token >= tokens) return;
    Array<float, kPack> sums{};
    for (int choice = token * per_token; choice < (token + 1) * per_token; ++choice) {
      const auto row = block.stream(pack_at<kPack>(rows[places[choice]] + first));
      const float weight = weights != nullptr ? weights[choice] : 1;
      ONEFOLD_UNROLL
      for (int i = 0; i < kPack; ++i) sums[i] += weight * row[i];
    }
    block.write(pack_at<kPack>(output[token] + first), Pack<T, kPack>::of(sums));
  }

  Rows<const T> rows;
  const int32_t* places;
  const float* weights;  // or null
  Rows<T> output;
  int tokens;
  int per_token;
  int hidden;
};

// A warp for each choice.
template <typename T, int kPack = 1>
struct ChoiceGradients {
  static constexpr int kThreads = 256;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int choice = block.grid_warp();
    if (choice >= tokens * per_token) return;
    const int place = places[choice];
    const float weight = weights[choice];
    float product = 0;
    for (int first = block.lane() * kPack; first < hidden; first += kLanes * kPack) {
      const auto row = block.stream(pack_at<kPack>(rows[place] + first));
      const auto gradient = block.read(pack_at<kPack>(of_output[choice / per_token] + first));
      Array<float, kPack> scaled;
      ONEFOLD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        product += row[i] * gradient[i];
        scaled[i] = weight * gradient[i];
      }
      block.write(pack_at<kPack>(of_rows[place] + first), Pack<T, kPack>::of(scaled));
    }
    product = over_lanes(block, product, Sum{});
    if (block.lane() == 0) of_weights[choice] = product;
  }

  Rows<const T> rows;
  const int32_t* places;
  const float* weights;
  Rows<const T> of_output;
  Rows<T> of_rows;
  float* of_weights;
  int tokens;
  int per_token;
  int hidden;
};

}  // namespace onefold::cuda
