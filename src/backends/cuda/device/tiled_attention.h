#pragma once

// Paged attention on the tensor cores, for bf16.
//
// A warp takes a tile of 16 tokens at a time, and loads their keys and values straight into fragments. A sum
// over dimensions may go in any order, and an output dimension may sit in any row, so each lane simply takes
// 16 consecutive bytes. Scores are Q x K^T with one head per row. Those come out laid out as the right
// operand of V^T x P^T, which has a head per column, and so needs registers for 8 heads where P x V would
// for 16.
//
// In a fragment, lane / 4 is the "quad", which picks a row of the left operand or a column of the right one.

#include "backends/cuda/device/paged_attention.h"

namespace onefold::cuda {

constexpr int kTileTokens = 16;
constexpr int kHeadsPerTile = 8;

// A block serves all the query heads, up to kHeads, of one row and KV head. Pages are whole tiles.
template <int kSize, int kHeads>
struct AttendByTiles : PagedAttention<Bf16> {
  static constexpr int kThreads = 128;
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kHeadTiles = kHeads / kHeadsPerTile;
  static constexpr int kKeyPacks = kSize / 32;    // of a lane, in one token
  static constexpr int kValuePacks = kSize / 64;  // the same
  static constexpr int kSumTiles = kSize / 16;
  // Otherwise the registers cannot hold a tile's keys and values at once.
  static constexpr bool kLoadsValuesEarly = kSize < 256;
  static constexpr int kResidentBlocks = kSize * kHeadTiles < 256 ? 3 : 2;

  struct Shared {
    Array<Array<Array<Bf16x8, kLanes>, kKeyPacks>, kHeadTiles> queries;
    Array<Array<Array<Pack<float, 4>, kLanes>, kSumTiles>, kHeadTiles> sums;
    Array<Array<float, kHeads>, kWarps> largest;
    Array<Array<float, kHeads>, kWarps> totals;
  };

  // The online softmax of 8 heads.
  struct Running {
    float largest = -INFINITY;  // of the quad's head
    float total = 0;            // this lane's part of it
    // Tile 4p + j holds, at [2d + h], dimension 64p + 8 quad + 2j + d of head 2 (lane % 4) + h.
    Array<Array<float, 4>, kSumTiles> sums{};
  };
  using State = Array<Running, kHeadTiles>;
  using Scores = Array<Array<float, 4>, 2>;                // for each half of the tile
  using ValueTile = Array<Array<Bf16x8, kValuePacks>, 4>;  // for each of the lane's tokens

  // Of a block's sums for one split.
  struct Destination {
    int64_t first_place;
    int heads;
    int first_dimension;
  };

  // Which of a tile's tokens a lane has scores and values for.
  ONEFOLD_DEVICE static int own_token(const BlockPlace& block, int i) {
    return (block.lane() % 4 * 2) + (i % 2) + (i / 2 * 8);
  }

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int index = static_cast<int>(block.index);
    const int kv_head = index % kv_heads;
    const int first_split = index / kv_heads % blocks_per_head;
    const int row = index / kv_heads / blocks_per_head;
    const int length = splits.lengths[row];
    if (first_split >= Splits::used_by(length)) return;
    share_queries(block, row, kv_head);
    for (int split = first_split; split < Splits::used_by(length); split += blocks_per_head) {
      State state;
      for (int token = (split * kStretchTokens) + (block.warp() * kTileTokens); token < length;
           token = next_in_split(token, kWarps * kTileTokens)) {
        const int page = tables[row][token / page_tokens];
        attend(block, keys(page, token % page_tokens, kv_head), values(page, token % page_tokens, kv_head),
               lesser(kTileTokens, length - token), state);
      }
      finish(block, {splits.place(row, kv_head * sharing, split), sharing, 0}, state);
    }
  }

  ONEFOLD_DEVICE void finish(const auto& block, const Destination& to, State& state) const {
    weigh_warps(block, to, state);
    add_warps(block, state);
    if (block.warp() == 0) write_sums(block, to, state);
  }

  ONEFOLD_DEVICE void share_queries(const auto& block, int row, int kv_head) const {
    for (int i = block.warp(); i < kHeadTiles * kKeyPacks; i += kWarps) {
      const int head = (i / kKeyPacks * kHeadsPerTile) + (block.lane() / 4);
      const int dimension = (i % kKeyPacks * 32) + (block.lane() % 4 * 8);
      Bf16x8 pack{};
      if (head < sharing) pack = block.read(pack_at<8>(query(row, (kv_head * sharing) + head) + dimension));
      block.write(&shared_as<Shared>(block).queries[i / kKeyPacks][i % kKeyPacks][block.lane()], pack);
    }
    block.sync();
  }

  // A slot beyond the row's length may hold a NaN, so the last token is read in its place.
  ONEFOLD_DEVICE void attend(const auto& block, const Bf16* first_key, const Bf16* first_value, int count,
                             State& state) const {
    Array<Array<Bf16x8, kKeyPacks>, 2> key_tile;
    ONEFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = lesser((half * 8) + (block.lane() / 4), count - 1);
      const Bf16x8* key = pack_at<8>(first_key + (token * keys.token_stride)) + (block.lane() % 4);
      ONEFOLD_UNROLL
      for (int p = 0; p < kKeyPacks; ++p) key_tile[half][p] = block.stream(key + (int64_t{p} * 4));
    }
    // The barriers only hold the assembler to this order of loads and products.
    ValueTile value_tile;
    if constexpr (kLoadsValuesEarly) {
      value_tile = load_values(block, first_value, count);
      block.sync_warp();
    }
    const Scores scores = score(block, key_tile);
    if constexpr (!kLoadsValuesEarly) {
      block.sync_warp();
      value_tile = load_values(block, first_value, count);
    }
    ONEFOLD_UNROLL
    for (int tile = 0; tile < kHeadTiles; ++tile)
      add_values(block, value_tile, soften(block, scores, tile, count, state[tile]), state[tile]);
  }

  ONEFOLD_DEVICE ValueTile load_values(const auto& block, const Bf16* first_value, int count) const {
    ValueTile tile;
    ONEFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int token = lesser(own_token(block, i), count - 1);
      const Bf16x8* value = pack_at<8>(first_value + (token * values.token_stride)) + (block.lane() / 4);
      ONEFOLD_UNROLL
      for (int p = 0; p < kValuePacks; ++p) tile[i][p] = block.stream(value + (int64_t{p} * 8));
    }
    return tile;
  }

  ONEFOLD_DEVICE static Scores score(const auto& block, const Array<Array<Bf16x8, kKeyPacks>, 2>& key_tile) {
    const auto& queries = shared_as<Shared>(block).queries;
    Scores scores{};
    ONEFOLD_UNROLL
    for (int p = 0; p < kKeyPacks; ++p) {
      const Bf16x8 upper = block.read(&queries[0][p][block.lane()]);
      Bf16x8 lower{};
      if constexpr (kHeadTiles == 2) lower = block.read(&queries[1][p][block.lane()]);
      ONEFOLD_UNROLL
      for (int half = 0; half < 2; ++half)
        multiply_packs(block, scores[half], upper, lower, key_tile[half][p]);
    }
    return scores;
  }

  // Moves the softmax on, and returns the tile's weights as a right operand.
  ONEFOLD_DEVICE Array<uint32_t, 2> soften(const auto& block, const Scores& scores, int tile, int count,
                                           Running& running) const {
    Array<float, 4> own;
    float raised = running.largest;
    ONEFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float scaled = rounded_product(scores[i / 2][(2 * tile) + (i % 2)], scale);
      own[i] = own_token(block, i) < count ? scaled : -INFINITY;
      raised = fmaxf(raised, own[i]);
    }
    raised = over_lanes(block, raised, Max{}, 4);
    const float fade = exp2f(running.largest - raised);
    running.largest = raised;
    running.total *= fade;
    ONEFOLD_UNROLL
    for (int i = 0; i < 4; ++i) running.total += own[i] = exp2f(own[i] - raised);
    const int first_quad = block.lane() % 4 * 2;
    scale_sums({from_lane(block, fade, 4 * first_quad), from_lane(block, fade, 4 * (first_quad + 1))},
               running);
    return {bf16_pair(own[0], own[1]), bf16_pair(own[2], own[3])};
  }

  ONEFOLD_DEVICE static void scale_sums(const Array<float, 2>& by_head, Running& running) {
    ONEFOLD_UNROLL
    for (int i = 0; i < 4 * kSumTiles; ++i) running.sums[i / 4][i % 4] *= by_head[i % 2];
  }

  ONEFOLD_DEVICE static void add_values(const auto& block, const ValueTile& tile,
                                        const Array<uint32_t, 2>& weights, Running& running) {
    ONEFOLD_UNROLL
    for (int i = 0; i < kSumTiles; ++i) {
      const auto of = [&](int token) { return tile[token][i / 4].pairs[i % 4]; };
      block.mma(running.sums[i],
                {low_halves(of(0), of(1)), high_halves(of(0), of(1)), low_halves(of(2), of(3)),
                 high_halves(of(2), of(3))},
                weights[0], weights[1]);
    }
  }

  // Scales each warp's sums by its share of the softmax of the whole split.
  ONEFOLD_DEVICE void weigh_warps(const auto& block, const Destination& to, State& state) const {
    auto& shared = shared_as<Shared>(block);
    ONEFOLD_UNROLL
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const float total = over_lanes(block, state[tile].total, Sum{}, 4);
      if (block.lane() % 4 != 0) continue;
      shared.largest[block.warp()][(tile * kHeadsPerTile) + (block.lane() / 4)] = state[tile].largest;
      shared.totals[block.warp()][(tile * kHeadsPerTile) + (block.lane() / 4)] = total;
    }
    block.sync();
    const auto share_of = [&](int head) {
      float largest = -INFINITY;
      float total = 0;
      for (int warp = 0; warp < kWarps; ++warp) largest = fmaxf(largest, shared.largest[warp][head]);
      for (int warp = 0; warp < kWarps; ++warp)
        total += shared.totals[warp][head] * exp2f(shared.largest[warp][head] - largest);
      if (block.thread < 4 && head < to.heads && to.first_dimension == 0)
        splits.logsumexps[to.first_place + (int64_t{head} * splits.per_head)] = largest + log2f(total);
      return exp2f(shared.largest[block.warp()][head] - largest) / total;
    };
    ONEFOLD_UNROLL
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = (tile * kHeadsPerTile) + (block.lane() % 4 * 2);
      scale_sums({share_of(head), share_of(head + 1)}, state[tile]);
    }
  }

  // Into the first warp, through one buffer: shared memory comes out of the L1 cache, which holds the loads.
  ONEFOLD_DEVICE static void add_warps(const auto& block, State& state) {
    auto& sums = shared_as<Shared>(block).sums;
    for (int warp = kWarps - 1; warp > 0; --warp) {
      if (block.warp() == warp) {
        ONEFOLD_UNROLL
        for (int i = 0; i < kHeadTiles * kSumTiles; ++i) {
          block.write(&sums[i / kSumTiles][i % kSumTiles][block.lane()],
                      Pack<float, 4>::of(state[i / kSumTiles].sums[i % kSumTiles]));
        }
      }
      block.sync();
      if (block.warp() != warp - 1) continue;
      ONEFOLD_UNROLL
      for (int i = 0; i < kHeadTiles * kSumTiles; ++i) {
        const auto handed = block.read(&sums[i / kSumTiles][i % kSumTiles][block.lane()]);
        ONEFOLD_UNROLL
        for (int j = 0; j < 4; ++j) state[i / kSumTiles].sums[i % kSumTiles][j] += handed[j];
      }
    }
  }

  ONEFOLD_DEVICE void write_sums(const auto& block, const Destination& to, const State& state) const {
    ONEFOLD_UNROLL
    for (int i = 0; i < 2 * kHeadTiles; ++i) {
      const int h = i % 2;
      const int head = (i / 2 * kHeadsPerTile) + (block.lane() % 4 * 2) + h;
      if (head >= to.heads) continue;
      float* output = splits.outputs + ((to.first_place + (int64_t{head} * splits.per_head)) * splits.size) +
                      to.first_dimension;
      const auto& sums = state[i / 2].sums;
      ONEFOLD_UNROLL
      for (int t = 0; t < kSumTiles; t += 2) {
        const int dimension = (t / 4 * 64) + (block.lane() / 4 * 8) + (t % 4 * 2);
        block.write(pack_at<4>(output + dimension),
                    Pack<float, 4>::of({sums[t][h], sums[t][2 + h], sums[t + 1][h], sums[t + 1][2 + h]}));
      }
    }
  }

  // So many blocks take turns at a KV head's splits. It changes no bits.
  int blocks_per_head;
};

}  // namespace onefold::cuda
