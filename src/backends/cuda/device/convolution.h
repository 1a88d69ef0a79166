#pragma once

#include "backends/cuda/device/values.h"

namespace onefold::cuda {

// A narrower convolution has zeros for its first taps.
constexpr int kMostConvWidth = 4;

// A thread for each strip of a ConvLayout's places and each pack of channels. It slides along the strip, so
// it reads each value once.
template <typename T, int kPack>
struct ConvStrips {
  static constexpr int kThreads = 128;
  static constexpr int kStrip = 64;
  static constexpr int kWindow = kMostConvWidth - 1;

  // Of the latest places, the oldest first.
  struct Recent {
    ONEFOLD_DEVICE void push(const auto& values) {
      ONEFOLD_UNROLL
      for (int i = 0; i < kMostConvWidth * kPack; ++i)
        taps[i / kPack][i % kPack] =
            i / kPack < kWindow ? taps[(i / kPack) + 1][i % kPack] : values[i % kPack];
    }

    Array<Array<float, kPack>, kMostConvWidth> taps{};
  };

  struct Own {
    int strip;
    int channel;
    int begin;
    int end;
    Recent weights;
  };

  ONEFOLD_DEVICE Own own_of(const BlockPlace& block) const {
    const int item = (static_cast<int>(block.index) * kThreads) + block.thread;
    const int strip = item / (channels / kPack);
    Own own{strip, item % (channels / kPack) * kPack, strip * kStrip, lesser((strip + 1) * kStrip, places)};
    ONEFOLD_UNROLL
    for (int i = 0; i < kMostConvWidth * kPack; ++i) {
      const int tap = (i / kPack) - (kMostConvWidth - width);
      if (tap >= 0)
        own.weights.taps[i / kPack][i % kPack] = load(weight[((own.channel + (i % kPack)) * width) + tap]);
    }
    return own;
  }

  // Of the row that `index` has for the place; zeros if there is none.
  ONEFOLD_DEVICE Pack<T, kPack> pack_of(const auto& block, const Rows<const T>& all, int count,
                                        const int32_t* index, int place, int channel) const {
    const int row = place >= 0 && place < places ? index[place] : count;
    return row < count ? block.read(pack_at<kPack>(all[row] + channel)) : Pack<T, kPack>{};
  }

  // Calls use(place, fetch(place)) for each place in turn. Several are fetched before any is used.
  ONEFOLD_DEVICE static void slide(int begin, int end, auto fetch, auto use) {
    constexpr int kBatch = 4;
    for (int first = begin; first < end; first += kBatch) {
      Array<decltype(fetch(0)), kBatch> fetched;
      ONEFOLD_UNROLL
      for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(first + i);
      ONEFOLD_UNROLL
      for (int i = 0; i < kBatch; ++i)
        if (first + i < end) use(first + i, fetched[i]);
    }
  }

  ONEFOLD_DEVICE static float sum_at(const Recent& values, const Recent& weights, int channel,
                                     bool is_reversed = false) {
    float sum = 0;
    ONEFOLD_UNROLL
    for (int tap = 0; tap < kMostConvWidth; ++tap)
      sum += values.taps[tap][channel] * weights.taps[is_reversed ? kWindow - tap : tap][channel];
    return sum;
  }

  Rows<const T> input;
  const T* weight;
  const int32_t* sources;
  const int32_t* row_of_place;
  int input_rows;
  int tokens;
  int places;
  int channels;
  int width;
};

template <typename T, int kPack = 1>
struct Convolve : ConvStrips<T, kPack> {
  using Base = ConvStrips<T, kPack>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const auto own = this->own_of(block);
    if (own.begin >= own.end) return;
    typename Base::Recent inputs;
    Base::slide(
        own.begin - Base::kWindow, own.end,
        [&](int place) {
          return this->pack_of(block, this->input, this->input_rows, this->sources, place, own.channel);
        },
        [&](int place, const Pack<T, kPack>& pack) {
          inputs.push(pack);
          if (place < own.begin || this->row_of_place[place] >= this->tokens) return;
          Array<float, kPack> values;
          ONEFOLD_UNROLL
          for (int i = 0; i < kPack; ++i) values[i] = silu(Base::sum_at(inputs, own.weights, i));
          block.write(pack_at<kPack>(output[this->row_of_place[place]] + own.channel),
                      Pack<T, kPack>::of(values));
        });
  }

  Rows<T> output;
};

// A place's gradient is whole once the window has passed it.
template <typename T, int kPack = 1>
struct ConvGradients : ConvStrips<T, kPack> {
  using Base = ConvStrips<T, kPack>;
  using Packs = Array<Pack<T, kPack>, 2>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const auto own = this->own_of(block);
    if (own.begin >= own.end) return;
    typename Base::Recent inputs;
    typename Base::Recent of_sums;
    typename Base::Recent of_taps;
    const auto fetch = [&](int place) {
      return Packs{this->pack_of(block, this->input, this->input_rows, this->sources, place, own.channel),
                   this->pack_of(block, of_output, this->tokens, this->row_of_place, place, own.channel)};
    };
    Base::slide(
        own.begin - Base::kWindow, own.end + Base::kWindow, fetch, [&](int place, const Packs& packs) {
          inputs.push(packs[0]);
          if (place < own.begin) return;
          Array<float, kPack> values;
          ONEFOLD_UNROLL
          for (int i = 0; i < kPack; ++i)
            values[i] = packs[1][i] * silu_slope(Base::sum_at(inputs, own.weights, i));
          of_sums.push(values);
          if (place < own.end) {
            ONEFOLD_UNROLL
            for (int i = 0; i < kMostConvWidth * kPack; ++i)
              of_taps.taps[i / kPack][i % kPack] += values[i % kPack] * inputs.taps[i / kPack][i % kPack];
          }
          if (place - Base::kWindow < own.begin) return;
          ONEFOLD_UNROLL
          for (int i = 0; i < kPack; ++i)
            values[i] = Base::sum_at(of_sums, own.weights, i, /*is_reversed=*/true);
          block.write(pack_at<kPack>(of_rows[this->row_of_place[place - Base::kWindow]] + own.channel),
                      Pack<T, kPack>::of(values));
        });
    ONEFOLD_UNROLL
    for (int i = 0; i < kMostConvWidth * kPack; ++i) {
      const int tap = (i / kPack) - (kMostConvWidth - this->width);
      if (tap >= 0) of_weight(own.strip, own.channel + (i % kPack))[tap] = of_taps.taps[i / kPack][i % kPack];
    }
  }

  Rows<const T> of_output;
  Rows<T> of_rows;
  Heads<float> of_weight;  // [strips, channels, width]
};

}  // namespace onefold::cuda
