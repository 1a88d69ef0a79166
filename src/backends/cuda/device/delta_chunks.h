#pragma once

#include "backends/cuda/device/norms.h"
#include "backends/cuda/device/tiles.h"

namespace onefold::cuda {

// The delta rule by chunks, forward; ops/delta_chunks.cpp has the formulas. States, decays and every sum are
// fp32, and are rounded to bf16 only as operands of the tensor cores.

constexpr int kChunk = 64;
constexpr int kMostDeltaKey = 128;
// A state's columns do not mix, so blocks take so many each.
constexpr int kSlice = 32;

using KeyTile = Tile<kChunk, kMostDeltaKey>;
using PairTile = Tile<kChunk, kChunk>;
using ValueTile = Tile<kChunk, kSlice>;
using StateTile = Tile<kMostDeltaKey, kSlice>;
using KeySums = Sums<kChunk, kMostDeltaKey>;
using PairSums = Sums<kChunk, kChunk>;
using ValueSums = Sums<kChunk, kSlice>;
using StateSums = Sums<kMostDeltaKey, kSlice>;

struct ChunkSpan {
  int first_token;
  int tokens;
};

struct ChunkChain {
  int first_chunk;
  int end_chunk;
  int parent;
};

// Of one head in one chunk. Padding has no beta and no decay.
struct ChunkGates {
  // From the column's token to the row's.
  ONEFOLD_DEVICE float decay(int row, int column) const {
    return column <= row ? expf(log_from_start[row] - log_from_start[column]) : 0;
  }
  ONEFOLD_DEVICE float whole_decay() const { return from_start[kChunk - 1]; }

  // A thread copies one of the values.
  ONEFOLD_DEVICE float fetch(const BlockPlace& block) const {
    return reinterpret_cast<const float*>(this)[block.thread];
  }
  ONEFOLD_DEVICE void put(const BlockPlace& block, float value) {
    reinterpret_cast<float*>(this)[block.thread] = value;
  }

  Array<float, kChunk> beta;
  Array<float, kChunk> log_from_start;
  Array<float, kChunk> from_start;
  Array<float, kChunk> to_end;
};
static_assert(sizeof(ChunkGates) == kTileThreads * sizeof(float));

// What the kernels of both passes share. An item is a head of a chunk.
struct DeltaChunks {
  ONEFOLD_DEVICE int64_t item(int chunk, int head) const { return (int64_t{chunk} * heads) + head; }

  // Of tensors [tokens, heads or key heads, size].
  template <typename T>
  ONEFOLD_DEVICE Matrix<T> rows_of(const Heads<T>& all, int chunk, int head, int size) const {
    return {all(spans[chunk].first_token, head), static_cast<int>(all.row_stride), spans[chunk].tokens, size};
  }
  ONEFOLD_DEVICE Matrix<Bf16> queries(int chunk, int head) const {
    return rows_of(unit_query, chunk, head / sharing, key_size);
  }
  ONEFOLD_DEVICE Matrix<Bf16> keys(int chunk, int head) const {
    return rows_of(unit_key, chunk, head / sharing, key_size);
  }
  template <typename T>
  ONEFOLD_DEVICE Matrix<T> slice_of(const Heads<T>& all, int chunk, int head, int first_column) const {
    return rows_of(all, chunk, head, value_size).from(0, first_column);
  }

  // Of dense tensors [items, rows, columns].
  ONEFOLD_DEVICE static Matrix<Bf16> pairs_of(Bf16* all, int64_t item) {
    return {all + (item * kChunk * kChunk), kChunk, kChunk, kChunk};
  }
  template <typename T>
  ONEFOLD_DEVICE Matrix<T> state_of(T* all, int64_t item, int first_column) const {
    return Matrix<T>{all + (item * key_size * value_size), value_size, key_size, value_size}.from(
        0, first_column);
  }

  const ChunkSpan* spans;
  Heads<Bf16> unit_query;  // which is also scaled
  Heads<Bf16> unit_key;
  ChunkGates* gates;
  Bf16* inverses;   // (I + A)^-1
  Bf16* attention;  // Q K^T * D
  int heads;
  int sharing;
  int key_size;
  int value_size;
};

// A warp for each token's query or key in each key head.
struct RawVectors {
  static constexpr int kThreads = 128;

  // use(is key, token, key head, the vector, 1 / its length, the length that it is given)
  ONEFOLD_DEVICE void for_own(const auto& block, auto use) const {
    const int key_heads = chunks.heads / chunks.sharing;
    const int item = block.grid_warp() / 2;
    if (item >= tokens * key_heads) return;
    const bool is_key = block.grid_warp() % 2 == 1;
    const Bf16* vector =
        is_key ? key(item / key_heads, item % key_heads) : query(item / key_heads, item % key_heads);
    use(is_key, item / key_heads, item % key_heads, vector,
        inverse_root(squares_by_warp(block, vector, chunks.key_size) + epsilon),
        is_key ? 1.0F : inverse_root(static_cast<float>(chunks.key_size)));
  }

  DeltaChunks chunks;
  Heads<const Bf16> query;
  Heads<const Bf16> key;
  float epsilon;
  int tokens;
};

struct UnitVectors : RawVectors {
  ONEFOLD_DEVICE void operator()(const auto& block) const {
    for_own(block,
            [&](bool is_key, int token, int head, const Bf16* vector, float inverse_length, float length) {
              fill_by_warp(block, is_key ? chunks.unit_key(token, head) : chunks.unit_query(token, head),
                           chunks.key_size, [&](int i) { return load(vector[i]) * inverse_length * length; });
            });
  }
};

// A block for each item. It finds what does not depend on the state.
struct PrepareChunks {
  static constexpr int kThreads = kTileThreads;
  static constexpr int kResidentBlocks = 2;
  // Nothing outlasts such a decay, and a stronger one would cost the running sum its digits.
  static constexpr float kLeastLogDecay = -100;

  struct Shared {
    KeyTile query;
    KeyTile key;
    PairTile pairs;
    Array<Array<float, kChunk + 1>, kChunk> mixing;  // A
    ChunkGates gates;
  };

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    auto& shared = shared_as<Shared>(block);
    const int chunk = static_cast<int>(block.index) / chunks.heads;
    const int head = static_cast<int>(block.index) % chunks.heads;
    shared.query.put(block, KeyTile::fetch(block, chunks.queries(chunk, head)));
    shared.key.put(block, KeyTile::fetch(block, chunks.keys(chunk, head)));
    if (block.warp() == 0) find_gates(block, chunks.spans[chunk], head, shared.gates);
    block.sync();

    const ChunkGates& gates = shared.gates;
    chunks.gates[block.index].put(block, gates.fetch(block));
    PairSums overlaps;
    PairSums scores;
    overlaps.add_product(block, shared.key, transposed(shared.key));
    scores.add_product(block, shared.query, transposed(shared.key));
    PairSums::for_each(block, [&](int i, int row, int column) {
      const float decay = gates.decay(row, column);
      shared.mixing[row][column] = column < row ? gates.beta[row] * overlaps[i] * decay : 0;
      scores[i] *= decay;
    });
    scores.round_to(block, shared.pairs);
    block.sync();
    shared.pairs.copy_to(block, DeltaChunks::pairs_of(chunks.attention, block.index));
    block.sync();
    invert(block, shared);
    block.sync();
    shared.pairs.copy_to(block, DeltaChunks::pairs_of(chunks.inverses, block.index));
  }

  // By one warp, with two tokens a lane.
  ONEFOLD_DEVICE void find_gates(const auto& block, ChunkSpan span, int head, ChunkGates& gates) const {
    Array<float, 2> own{};
    ONEFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = (2 * block.lane()) + i;
      const bool is_token = token < span.tokens;
      own[i] = is_token ? greater(log_decay[span.first_token + token][head], kLeastLogDecay) : 0;
      gates.beta[token] = is_token ? load(beta[span.first_token + token][head]) : 0;
    }
    const float through = sum_through_lane(block, own[0] + own[1]);
    const float whole = from_lane(block, through, kLanes - 1);
    ONEFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = (2 * block.lane()) + i;
      const float sum = i == 0 ? through - own[1] : through;
      gates.log_from_start[token] = sum;
      gates.from_start[token] = expf(sum);
      gates.to_end[token] = expf(whole - sum);
    }
  }

  // By substitution, in fp32. Four lanes share a column, and each keeps every fourth of its rows.
  ONEFOLD_DEVICE static void invert(const auto& block, Shared& shared) {
    const int column = block.thread / 4;
    const int part = block.thread % 4;
    Array<float, kChunk / 4> own{};
    ONEFOLD_UNROLL
    for (int row = 0; row < kChunk; ++row) {
      float sum = 0;
      ONEFOLD_UNROLL
      for (int i = 0; i < kChunk / 4; ++i)
        if (4 * i < row) sum += shared.mixing[row][(4 * i) + part] * own[i];
      sum = over_lanes(block, sum, Sum{}, 4);
      if (part == row % 4) own[row / 4] = row == column ? 1 : -sum;
    }
    ONEFOLD_UNROLL
    for (int i = 0; i < kChunk / 4; ++i) store(shared.pairs.lines[(4 * i) + part][column], own[i]);
  }

  DeltaChunks chunks;
  Rows<const float> log_decay;
  Rows<const Bf16> beta;
};

// A block for each sequence, head and slice, which goes from chunk to chunk with its part of a state in
// registers. One launch serves either the branches or the other sequences.
struct ChunkWalk {
  static constexpr int kThreads = kTileThreads;

  struct Own {
    int sequence;
    int head;
    int first_column;
  };

  struct Fetched {
    KeyTile::Part query;
    KeyTile::Part key;
    PairTile::Part inverse;
    PairTile::Part attention;
    ValueTile::Part rows;
    float gate;
  };

  struct Shared {
    ONEFOLD_DEVICE void put(const auto& block, const Fetched& x) {
      query.put(block, x.query);
      key.put(block, x.key);
      inverse.put(block, x.inverse);
      attention.put(block, x.attention);
      rows.put(block, x.rows);
      gates.put(block, x.gate);
    }

    KeyTile query;
    KeyTile key;
    PairTile inverse;
    PairTile attention;
    ValueTile rows;
    Array<ValueTile, 3> spare;
    StateTile state;
    ChunkGates gates;
  };

  ONEFOLD_DEVICE Own own_of(const BlockPlace& block) const {
    const int slices = parts_of(chunks.value_size, kSlice);
    const int index = static_cast<int>(block.index);
    return {index / slices / chunks.heads, index / slices % chunks.heads, index % slices * kSlice};
  }

  ONEFOLD_DEVICE bool serves(const ChunkChain& chain) const {
    return (chain.parent >= 0) == (of_branches != 0);
  }

  ONEFOLD_DEVICE Fetched fetch(const auto& block, int chunk, Own own) const {
    const int64_t item = chunks.item(chunk, own.head);
    return {KeyTile::fetch(block, chunks.queries(chunk, own.head)),
            KeyTile::fetch(block, chunks.keys(chunk, own.head)),
            PairTile::fetch(block, DeltaChunks::pairs_of(chunks.inverses, item)),
            PairTile::fetch(block, DeltaChunks::pairs_of(chunks.attention, item)),
            ValueTile::fetch(block, chunks.slice_of(rows, chunk, own.head, own.first_column)),
            chunks.gates[item].fetch(block)};
  }

  // Calls use(place, the value there) for this block's part of a sequence's entry in `handed_on`.
  ONEFOLD_DEVICE void for_handed_on(const BlockPlace& block, int sequence, Own own, auto use) const {
    const Matrix<float> state = chunks.state_of(handed_on, chunks.item(sequence, own.head), own.first_column);
    StateSums::for_each(block, [&](int i, int row, int column) {
      if (row < state.rows && column < state.columns) use(i, *state.from(row, column).data);
    });
  }

  DeltaChunks chunks;
  const ChunkChain* chains;
  Heads<const Bf16> rows;  // [tokens, heads, value size]
  float* handed_on;        // [sequences, heads, key size, value size], or null
  int sequences;
  int of_branches;
};

// `rows` are the values. Each sequence's last state is handed on.
struct DeltaForward : ChunkWalk {
  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const Own own = own_of(block);
    const ChunkChain chain = chains[own.sequence];
    if (!serves(chain)) return;
    StateSums state;
    if (chain.parent >= 0 || goes_on != 0)
      for_handed_on(block, chain.parent >= 0 ? chain.parent : own.sequence, own,
                    [&](int i, float value) { state[i] = value; });

    auto& shared = shared_as<Shared>(block);
    Fetched next = fetch(block, chain.first_chunk, own);
    for (int chunk = chain.first_chunk; chunk < chain.end_chunk; ++chunk) {
      shared.put(block, next);
      state.round_to(block, shared.state);
      if (chunk + 1 < chain.end_chunk) next = fetch(block, chunk + 1, own);
      block.sync();
      advance(block, chunk, own, state);
    }
    if (handed_on != nullptr)
      for_handed_on(block, own.sequence, own, [&](int i, float& value) { value = state[i]; });
  }

  ONEFOLD_DEVICE void advance(const auto& block, int chunk, Own own, StateSums& state) const {
    auto& shared = shared_as<Shared>(block);
    const ChunkGates& gates = shared.gates;
    ValueTile& corrected = shared.spare[0];
    ValueTile& at_end = shared.spare[1];
    ValueTile& result = shared.spare[2];

    if (states != nullptr)
      shared.state.copy_to(block, chunks.state_of(states, chunks.item(chunk, own.head), own.first_column));
    ValueSums recalled;
    ValueSums read;
    recalled.add_product(block, shared.key, shared.state);
    read.add_product(block, shared.query, shared.state);
    ValueSums::fill(block, shared.rows, [&](int i, int row, int column) {
      return gates.beta[row] * (shared.rows(row, column) - (gates.from_start[row] * recalled[i]));
    });
    block.sync();

    ValueSums sums;
    sums.add_product(block, shared.inverse, shared.rows);
    sums.round_to(block, corrected);
    ValueSums::fill(block, at_end,
                    [&](int i, int row, int /*column*/) { return gates.to_end[row] * sums[i]; });
    block.sync();

    if (states != nullptr)
      corrected.copy_to(block, chunks.slice_of(corrections, chunk, own.head, own.first_column));
    ValueSums::for_each(block, [&](int i, int row, int /*column*/) { read[i] *= gates.from_start[row]; });
    read.add_product(block, shared.attention, corrected);
    read.round_to(block, result);
    StateSums::for_each(block, [&](int i, int /*row*/, int /*column*/) { state[i] *= gates.whole_decay(); });
    state.add_product(block, transposed(shared.key), at_end);
    block.sync();
    result.copy_to(block, chunks.slice_of(output, chunk, own.head, own.first_column));
  }

  Heads<Bf16> output;
  // For a backward pass, if there is to be one: the state before each item, and U.
  Bf16* states;
  Heads<Bf16> corrections;
  int goes_on;  // from the states that were handed on
};

}  // namespace onefold::cuda
