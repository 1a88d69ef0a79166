#pragma once

#include "backends/cuda/device/delta_chunks.h"

namespace onefold::cuda {

// The delta rule by chunks, backward. Y is the gradient of the residuals beta (V - g K S).

// `rows` are the output's gradient. A branch hands on the gradient of its first state, so branches go first.
struct DeltaBackward : ChunkWalk {
  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const Own own = own_of(block);
    const ChunkChain chain = chains[own.sequence];
    if (!serves(chain)) return;
    StateSums of_state;
    for (int branch = own.sequence + 1; branch < sequences && chains[branch].parent == own.sequence; ++branch)
      for_handed_on(block, branch, own, [&](int i, float value) { of_state[i] += value; });

    auto& shared = shared_as<Shared>(block);
    Fetched next = fetch(block, chain.end_chunk - 1, own);
    for (int chunk = chain.end_chunk - 1; chunk >= chain.first_chunk; --chunk) {
      shared.put(block, next);
      of_state.round_to(block, shared.state);
      if (chunk > chain.first_chunk) next = fetch(block, chunk - 1, own);
      block.sync();
      go_back(block, chunk, own, of_state);
    }
    if (chain.parent >= 0)
      for_handed_on(block, own.sequence, own, [&](int i, float& value) { value = of_state[i]; });
  }

  ONEFOLD_DEVICE void go_back(const auto& block, int chunk, Own own, StateSums& of_state) const {
    auto& shared = shared_as<Shared>(block);
    const ChunkGates& gates = shared.gates;
    ValueTile& of_corrections = shared.spare[0];
    ValueTile& of_reads = shared.spare[1];
    ValueTile& of_recalls = shared.spare[2];

    shared.state.copy_to(block,
                         chunks.state_of(of_next_states, chunks.item(chunk, own.head), own.first_column));
    ValueSums sums;
    sums.add_product(block, shared.key, shared.state);
    ValueSums::for_each(block, [&](int i, int row, int /*column*/) { sums[i] *= gates.to_end[row]; });
    sums.add_product(block, transposed(shared.attention), shared.rows);
    sums.round_to(block, of_corrections);
    ValueSums::fill(block, of_reads, [&](int /*i*/, int row, int column) {
      return gates.from_start[row] * shared.rows(row, column);
    });
    block.sync();

    ValueSums y;
    y.add_product(block, transposed(shared.inverse), of_corrections);
    y.round_to(block, shared.rows);
    ValueSums::fill(block, of_recalls, [&](int i, int row, int /*column*/) {
      return -gates.from_start[row] * gates.beta[row] * y[i];
    });
    StateSums::for_each(block,
                        [&](int i, int /*row*/, int /*column*/) { of_state[i] *= gates.whole_decay(); });
    of_state.add_product(block, transposed(shared.query), of_reads);
    block.sync();

    shared.rows.copy_to(block, chunks.slice_of(of_residuals, chunk, own.head, own.first_column));
    of_state.add_product(block, transposed(shared.key), of_recalls);
    block.sync();
  }

  Bf16* of_next_states;  // of the state after each item
  Heads<Bf16> of_residuals;
};

// A block for each item, which gives its inputs' gradients.
struct ChunkGradients {
  static constexpr int kThreads = kTileThreads;

  struct Shared {
    KeyTile query;
    KeyTile key;
    ValueTile of_output;
    ValueTile corrections;
    ValueTile y;
    StateTile state;
    StateTile of_next_state;
    PairTile of_scores;
    PairTile of_overlaps;
    ChunkGates gates;
    // By token.
    Array<float, kChunk> along_value;
    KeySums::ByRow along_key, read_terms, end_terms, mixing_terms, row_terms;
    PairSums::ByColumn column_terms;
    Array<float, kThreads / kLanes> across;  // by warp: the state times the next one's gradient
  };

  // The sums over a head's values.
  struct Products {
    PairSums of_attention;
    PairSums of_mixing;  // with the opposite sign
    KeySums of_query;
    KeySums recalled;
    KeySums of_key;
  };

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    auto& shared = shared_as<Shared>(block);
    const int chunk = static_cast<int>(block.index) / chunks.heads;
    const int head = static_cast<int>(block.index) % chunks.heads;
    shared.query.put(block, KeyTile::fetch(block, chunks.queries(chunk, head)));
    shared.key.put(block, KeyTile::fetch(block, chunks.keys(chunk, head)));
    shared.gates.put(block, chunks.gates[block.index].fetch(block));

    Products x;
    sum_over_values(block, chunk, head, x);
    through_states(block, x);
    within_chunk(block, x);
    block.sync();
    x.of_query.add_product(block, shared.of_scores, shared.key);
    x.of_key.add_product(block, transposed(shared.of_scores), shared.query);
    x.of_key.add_product(block, shared.of_overlaps, shared.key);
    x.of_key.add_product(block, transposed(shared.of_overlaps), shared.key);
    if (block.warp() == 0) write_gates(block, chunks.spans[chunk], head);
    block.sync();
    x.of_query.round_to(block, shared.query);
    x.of_key.round_to(block, shared.key);
    block.sync();
    shared.query.copy_to(block, chunks.rows_of(of_unit_query, chunk, head, chunks.key_size));
    shared.key.copy_to(block, chunks.rows_of(of_unit_key, chunk, head, chunks.key_size));
  }

  // Also writes the values' gradient. A thread has one pack of each row of a slice.
  ONEFOLD_DEVICE void sum_over_values(const auto& block, int chunk, int head, Products& x) const {
    auto& shared = shared_as<Shared>(block);
    const int row = block.thread / (kSlice / 8);
    float along_value = 0;
    float across = 0;
    for (int first = 0; first < chunks.value_size; first += kSlice) {
      const auto slice = [&](const auto& all) {
        return ValueTile::fetch(block, chunks.slice_of(all, chunk, head, first));
      };
      const auto y = slice(of_residuals);
      const auto state = StateTile::fetch(block, chunks.state_of(states, block.index, first));
      const auto of_next_state = StateTile::fetch(block, chunks.state_of(of_next_states, block.index, first));
      shared.of_output.put(block, slice(of_output));
      shared.corrections.put(block, slice(corrections));
      along_value += dot(y, slice(value));
      across += dot(state, of_next_state);
      shared.y.put(block, y);
      shared.state.put(block, state);
      shared.of_next_state.put(block, of_next_state);
      block.sync();

      Array<float, 8> scaled;
      ONEFOLD_UNROLL
      for (int i = 0; i < 8; ++i) scaled[i] = shared.gates.beta[row] * y[0][i];
      const Matrix<Bf16> own =
          chunks.slice_of(of_value, chunk, head, first).from(row, block.thread % (kSlice / 8) * 8);
      if (own.rows > 0 && own.columns > 0) block.write(pack_at<8>(own.data), Bf16x8::of(scaled));

      x.of_attention.add_product(block, shared.of_output, transposed(shared.corrections));
      x.of_mixing.add_product(block, shared.y, transposed(shared.corrections));
      x.of_query.add_product(block, shared.of_output, transposed(shared.state));
      x.recalled.add_product(block, shared.y, transposed(shared.state));
      x.of_key.add_product(block, shared.corrections, transposed(shared.of_next_state));
      block.sync();
    }
    along_value = over_lanes(block, along_value, Sum{}, kSlice / 8);
    if (block.thread % (kSlice / 8) == 0) shared.along_value[row] = along_value;
    across = over_lanes(block, across, Sum{});
    if (block.lane() == 0) shared.across[block.warp()] = across;
  }

  template <int kPacks>
  ONEFOLD_DEVICE static float dot(const Array<Bf16x8, kPacks>& left, const Array<Bf16x8, kPacks>& right) {
    float sum = 0;
    ONEFOLD_UNROLL
    for (int i = 0; i < 8 * kPacks; ++i) sum += left[i / 8][i % 8] * right[i / 8][i % 8];
    return sum;
  }

  ONEFOLD_DEVICE static void through_states(const auto& block, Products& x) {
    auto& shared = shared_as<Shared>(block);
    const ChunkGates& gates = shared.gates;
    KeySums::for_each(block, [&](int i, int row, int /*column*/) {
      x.of_query[i] *= gates.from_start[row];
      x.recalled[i] *= gates.from_start[row];
      x.of_key[i] *= gates.to_end[row];
    });
    const auto row_products = [&](KeySums::ByRow& result, const KeyTile& vectors, KeySums& sums) {
      KeySums::sum_rows(block, result,
                        [&](int i, int row, int column) { return vectors(row, column) * sums[i]; });
    };
    row_products(shared.read_terms, shared.query, x.of_query);
    row_products(shared.along_key, shared.key, x.recalled);
    row_products(shared.end_terms, shared.key, x.of_key);
    KeySums::for_each(
        block, [&](int i, int row, int /*column*/) { x.of_key[i] -= gates.beta[row] * x.recalled[i]; });
  }

  ONEFOLD_DEVICE static void within_chunk(const auto& block, Products& x) {
    auto& shared = shared_as<Shared>(block);
    const ChunkGates& gates = shared.gates;
    PairSums overlaps;
    PairSums terms;
    overlaps.add_product(block, shared.key, transposed(shared.key));
    terms.add_product(block, shared.query, transposed(shared.key));
    PairSums::for_each(block, [&](int i, int row, int column) {
      const float decay = gates.decay(row, column);
      x.of_attention[i] *= decay;
      x.of_mixing[i] = column < row ? -decay * x.of_mixing[i] : 0;
      overlaps[i] *= x.of_mixing[i];
      x.of_mixing[i] *= gates.beta[row];
      terms[i] = column < row ? (terms[i] * x.of_attention[i]) + (gates.beta[row] * overlaps[i]) : 0;
    });
    x.of_attention.round_to(block, shared.of_scores);
    x.of_mixing.round_to(block, shared.of_overlaps);
    PairSums::sum_rows(block, shared.mixing_terms,
                       [&](int i, int /*row*/, int /*column*/) { return overlaps[i]; });
    PairSums::sum_rows(block, shared.row_terms, [&](int i, int /*row*/, int /*column*/) { return terms[i]; });
    terms.sum_columns(block, shared.column_terms);
  }

  // By one warp, with two tokens a lane. A token's decay is in every term that reaches from before it to it
  // or beyond.
  ONEFOLD_DEVICE void write_gates(const auto& block, ChunkSpan span, int head) const {
    const auto& shared = shared_as<Shared>(block);
    float of_first =
        block.lane() < kThreads / kLanes ? shared.gates.whole_decay() * shared.across[block.lane()] : 0;
    Array<float, 2> steps;
    ONEFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = (2 * block.lane()) + i;
      const float start_terms =
          shared.read_terms[token] - (shared.gates.beta[token] * shared.along_key[token]);
      of_first += start_terms;
      steps[i] = shared.column_terms[token] - shared.row_terms[token] + shared.end_terms[token] - start_terms;
    }
    const float earlier =
        from_lane(block, sum_through_lane(block, steps[0] + steps[1]), greater(block.lane() - 1, 0));
    const float of_own_first = over_lanes(block, of_first, Sum{}) + (block.lane() > 0 ? earlier : 0);
    ONEFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = (2 * block.lane()) + i;
      if (token >= span.tokens) continue;
      of_log_decay[span.first_token + token][head] = of_own_first + (i == 0 ? 0 : steps[0]);
      store(of_beta[span.first_token + token][head],
            shared.along_value[token] - shared.along_key[token] + shared.mixing_terms[token]);
    }
  }

  DeltaChunks chunks;
  Heads<const Bf16> value;
  Heads<const Bf16> of_output;
  Heads<const Bf16> corrections;
  Heads<const Bf16> of_residuals;
  const Bf16* states;
  const Bf16* of_next_states;
  // Each value head has its own term of the first two.
  Heads<Bf16> of_unit_query;
  Heads<Bf16> of_unit_key;
  Heads<Bf16> of_value;
  Rows<float> of_log_decay;
  Rows<Bf16> of_beta;
};

struct UnitGradients : RawVectors {
  ONEFOLD_DEVICE void operator()(const auto& block) const {
    for_own(block, [&](bool is_key, int token, int head, const Bf16* vector, float inverse_length,
                       float length) {
      const auto gradient = [&](int i) {
        float sum = 0;
        for (int value_head = head * chunks.sharing; value_head < (head + 1) * chunks.sharing; ++value_head)
          sum += load((is_key ? of_unit_key(token, value_head) : of_unit_query(token, value_head))[i]);
        return sum;
      };
      float along = 0;
      for (int i = block.lane(); i < chunks.key_size; i += kLanes) along += gradient(i) * load(vector[i]);
      along = over_lanes(block, along, Sum{}) * inverse_length * inverse_length;
      fill_by_warp(block, is_key ? of_key(token, head) : of_query(token, head), chunks.key_size, [&](int i) {
        return (gradient(i) - (load(vector[i]) * along)) * inverse_length * length;
      });
    });
  }

  Heads<const Bf16> of_unit_query;
  Heads<const Bf16> of_unit_key;
  Heads<Bf16> of_query;
  Heads<Bf16> of_key;
};

}  // namespace onefold::cuda
