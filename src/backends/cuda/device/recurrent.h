#pragma once

// Gated DeltaNet's step. Rows that pad it race on one slot, but no address depends on what a slot holds.

#include "backends/cuda/device/reduce.h"

namespace onefold::cuda {

// The published width, for which the packed kernel is built.
constexpr int kPackedConvWidth = 4;

// A thread for each row and pack of channels.
template <typename T, int kPack = 1>
struct ConvStep {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int item = (static_cast<int>(block.index) * kThreads) + block.thread;
    const int row = item / (channels / kPack);
    const int channel = item % (channels / kPack) * kPack;
    if (row >= rows) return;
    const auto newest = block.read(pack_at<kPack>(input[row] + channel));
    Array<float, kPack> sums{};
    if constexpr (kPack == 1) {
      sums[0] = convolve(slots[row], channel, newest.items[0]);
    } else {
      sums = convolve_packs(block, slots[row], channel, newest);
    }
    ONEFOLD_UNROLL
    for (int j = 0; j < kPack; ++j) sums[j] = silu(sums[j]);
    block.write(pack_at<kPack>(output + (int64_t{row} * channels) + channel), Pack<T, kPack>::of(sums));
  }

  ONEFOLD_DEVICE float convolve(int slot, int channel, T newest) const {
    float sum = 0;
    for (int tap = 0; tap < width; ++tap) {
      const T value = tap + 1 < width ? windows(slot, tap)[channel] : newest;
      if (tap > 0) windows(slot, tap - 1)[channel] = value;
      sum += load(value) * load(weight[(channel * width) + tap]);
    }
    return sum;
  }

  ONEFOLD_DEVICE Array<float, kPack> convolve_packs(const auto& block, int slot, int channel,
                                                    const Pack<T, kPack>& newest) const {
    constexpr int kWidth = kPackedConvWidth;
    Array<Pack<T, kPack>, kWidth> taps;
    Array<Pack<T, kPack>, kWidth> weights;  // [channel, tap], flat
    ONEFOLD_UNROLL
    for (int tap = 0; tap < kWidth; ++tap) {
      weights[tap] = block.read(pack_at<kPack>(weight + (int64_t{channel} * kWidth)) + tap);
      taps[tap] = tap + 1 < kWidth ? block.read(pack_at<kPack>(windows(slot, tap) + channel)) : newest;
    }
    ONEFOLD_UNROLL
    for (int tap = 1; tap < kWidth; ++tap)
      block.write(pack_at<kPack>(windows(slot, tap - 1) + channel), taps[tap]);
    Array<float, kPack> sums{};
    ONEFOLD_UNROLL
    for (int i = 0; i < kPack * kWidth; ++i)
      sums[i / kWidth] += taps[i % kWidth][i / kWidth] * weights[i / kPack][i % kPack];
    return sums;
  }

  Rows<const T> input;
  const T* weight;   // [channels, width]
  Heads<T> windows;  // [all slots, width - 1, channels]
  const int32_t* slots;
  T* output;
  int rows;
  int channels;
  int width;
};

// A state has a line of key size values for each dimension of the value, and the lines are independent.
// A few lanes hold a line in registers between its one read and its one write.
constexpr int kDeltaValuesPerLane = 16;
constexpr int kDeltaLinesPerLane = 8;
// For the published key size, and the packed kernel.
constexpr int kPackedLineLanes = 8;

// A warp for each row, head and run of lines.
template <typename T, int kPack = 1>
struct DeltaStep {
  static constexpr int kThreads = 128;
  static constexpr int kResidentBlocks = kPack == 1 ? 1 : 3;
  static constexpr int kPacks = kDeltaValuesPerLane / kPack;
  // So many of a lane's lines are on their way while it works on as many others.
  static constexpr int kBatch = kPack == 1 ? 1 : 2;
  using Part = Array<float, kDeltaValuesPerLane>;  // of a line, a query or a key; 0 beyond its end

  struct Line {
    Part part;
    T value;
  };

  ONEFOLD_DEVICE int lanes() const { return kPack == 1 ? line_lanes : kPackedLineLanes; }
  ONEFOLD_DEVICE int place_of(const BlockPlace& block, int pack) const {
    return ((pack * lanes()) + (block.lane() & (lanes() - 1))) * kPack;
  }

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int head = block.grid_warp() / warps_per_head % heads;
    const int row = block.grid_warp() / warps_per_head / heads;
    if (row >= rows) return;
    const int abreast = kLanes / lanes();
    const int begin = block.grid_warp() % warps_per_head * abreast * kDeltaLinesPerLane;
    const int end = lesser(begin + (abreast * kDeltaLinesPerLane), value_size);
    const auto line_of = [&](int first, int n) -> int64_t {
      return first + (n * abreast) + (block.lane() / lanes());
    };
    float* state = states(slots[row], head);
    const auto read_batch = [&](int first) {
      Array<Line, kBatch> lines;
      ONEFOLD_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        const auto line = lesser<int64_t>(line_of(first, n), value_size - 1);
        lines[n] = {read_line(block, state + (line * key_size)), value(row, head)[line]};
      }
      return lines;
    };

    Array<Line, kBatch> next = read_batch(begin);
    const float beta = rounded_to<T>(quotient(1, 1 + expf(-load(beta_logit[row][head]))));
    const float step = load(time_step[row][head]) + time_step_bias[head];
    const float rate = expf(log_decay_rate[head]);
    const Part unit_query = unit(block, query(row, head / sharing));
    const Part unit_key = unit(block, key(row, head / sharing));
    const float decay = expf(-rate * (step > 20 ? step : log1pf(expf(step))));

    for (int first = begin; first < end; first += kBatch * abreast) {
      Array<Line, kBatch> lines = next;
      if (first + (kBatch * abreast) < end) next = read_batch(first + (kBatch * abreast));
      ONEFOLD_UNROLL
      for (int n = 0; n < kBatch; ++n) {
        Part& part = lines[n].part;
        const float correction = beta * (load(lines[n].value) - (decay * dot(block, part, unit_key)));
        ONEFOLD_UNROLL
        for (int i = 0; i < kDeltaValuesPerLane; ++i)
          part[i] = (decay * part[i]) + (correction * unit_key[i]);
        const float recalled = dot(block, part, unit_query) * inverse_root(static_cast<float>(key_size));
        const int64_t line = line_of(first, n);
        if (line >= value_size) continue;
        write_line(block, state + (line * key_size), part);
        if (place_of(block, 0) == 0)
          store(output[(((int64_t{row} * heads) + head) * value_size) + line], recalled);
      }
    }
  }

  ONEFOLD_DEVICE Part read_line(const auto& block, const float* line) const {
    Part part;
    ONEFOLD_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const int place = place_of(block, p);
      Pack<float, kPack> pack{};
      if (place < key_size) pack = block.read(pack_at<kPack>(line + place));
      ONEFOLD_UNROLL
      for (int j = 0; j < kPack; ++j) part[(p * kPack) + j] = pack[j];
    }
    return part;
  }

  ONEFOLD_DEVICE void write_line(const auto& block, float* line, const Part& part) const {
    ONEFOLD_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const int place = place_of(block, p);
      Pack<float, kPack> pack;
      ONEFOLD_UNROLL
      for (int j = 0; j < kPack; ++j) pack.items[j] = part[(p * kPack) + j];
      if (place < key_size) block.write(pack_at<kPack>(line + place), pack);
    }
  }

  ONEFOLD_DEVICE float dot(const auto& block, const Part& a, const Part& b) const {
    float sum = 0;
    ONEFOLD_UNROLL
    for (int i = 0; i < kDeltaValuesPerLane; ++i) sum += a[i] * b[i];
    return over_lanes(block, sum, Sum{}, lanes());
  }

  ONEFOLD_DEVICE Part unit(const auto& block, const T* vector) const {
    Part part;
    ONEFOLD_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const int place = place_of(block, p);
      const auto pack = block.read(pack_at<kPack>(vector + lesser(place, key_size - kPack)));
      ONEFOLD_UNROLL
      for (int j = 0; j < kPack; ++j) part[(p * kPack) + j] = place < key_size ? pack[j] : 0;
    }
    const float scale = inverse_root(dot(block, part, part) + epsilon);
    ONEFOLD_UNROLL
    for (int i = 0; i < kDeltaValuesPerLane; ++i) part[i] *= scale;
    return part;
  }

  Heads<const T> query;
  Heads<const T> key;
  Heads<const T> value;
  Rows<const T> beta_logit;
  Rows<const T> time_step;
  const float* time_step_bias;
  const float* log_decay_rate;
  Heads<float> states;  // [all slots, heads, value size x key size]
  const int32_t* slots;
  T* output;
  float epsilon;
  int rows;
  int heads;
  int sharing;  // value heads to a key head
  int key_size;
  int value_size;
  int line_lanes;  // a power of two
  int warps_per_head;
};

}  // namespace onefold::cuda
