#pragma once

// One block per token.

#include "backends/cuda/device/values.h"

namespace onefold::cuda {

template <typename T>
struct SwiGlu {
  static constexpr int kThreads = 256;

  ONEFOLD_DEVICE void operator()(const BlockPlace& block) const {
    const T* x = gate_and_up + (2 * block.index * width);
    for (int64_t i = block.thread; i < width; i += block.threads) {
      store(output[(block.index * width) + i], silu(load(x[i])) * load(x[width + i]));
    }
  }

  const T* gate_and_up;
  T* output;
  int64_t width;
};

template <typename T>
struct SwiGluGradient {
  static constexpr int kThreads = 256;

  ONEFOLD_DEVICE void operator()(const BlockPlace& block) const {
    const T* x = gate_and_up + (2 * block.index * width);
    T* dx = input_gradient + (2 * block.index * width);
    for (int64_t i = block.thread; i < width; i += block.threads) {
      const float gate = load(x[i]);
      const float open = sigmoid(gate);
      const float passed = load(output_gradient[(block.index * width) + i]) * open;
      store(dx[i], passed * load(x[width + i]) * (1 + (gate * (1 - open))));
      store(dx[width + i], passed * gate);
    }
  }

  const T* gate_and_up;
  const T* output_gradient;
  T* input_gradient;
  int64_t width;
};

template <typename T>
struct Rotary {
  static constexpr int kThreads = 256;

  ONEFOLD_DEVICE void operator()(const BlockPlace& block) const {
    for (int place = block.thread; place < heads * size; place += block.threads) {
      const int i = place % size;
      const T* x = input + (block.index * token_stride) + (place / size * head_stride);
      float value = load(x[i]);
      if (i < 2 * pairs) {
        const int64_t angle = (block.index * 2 * pairs) + i;
        const float partner = i < pairs ? -load(x[i + pairs]) : load(x[i - pairs]);
        value = (value * load(cos[angle])) + (partner * load(sin[angle]));
      }
      store(output[(block.index * heads * size) + place], value);
    }
  }

  const T* input;
  const T* cos;  // [tokens, 2 x pairs]
  const T* sin;
  T* output;
  int64_t token_stride;
  int64_t head_stride;
  int heads;
  int size;
  int pairs;
};

}  // namespace onefold::cuda
