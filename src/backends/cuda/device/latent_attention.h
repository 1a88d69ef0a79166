#pragma once

// Paged attention to latents on the tensor cores, for bf16.
//
// The registers hold neither a tile's whole keys nor the sums of a whole latent. So scores are summed as the
// keys stream by, and a block serves 8 heads and half of the latent's dimensions. The blocks of one row and
// split are neighbours, so all but the first find its tokens in the cache.

#include "backends/cuda/device/tiled_attention.h"

namespace onefold::cuda {

constexpr int kLatentSize = 512;
constexpr int kLatentRotarySize = 64;

struct AttendToLatents : AttendByTiles<kLatentSize / 2, kHeadsPerTile> {
  static constexpr int kRotaryPacks = kLatentRotarySize / 32;
  static constexpr int kQueryPacks = kRotaryPacks + (kLatentSize / 32);

  struct Shared : AttendByTiles::Shared {
    Array<Array<Bf16x8, kLanes>, kQueryPacks> whole_queries;
  };

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int head_tiles = parts_of(sharing, kHeadsPerTile);
    const int index = static_cast<int>(block.index);
    const int first_dimension = index % 2 * (kLatentSize / 2);
    const int first_head = index / 2 % head_tiles * kHeadsPerTile;
    const int first_split = index / 2 / head_tiles % blocks_per_head;
    const int row = index / 2 / head_tiles / blocks_per_head;
    const int length = splits.lengths[row];
    if (first_split >= Splits::used_by(length)) return;
    share_whole_queries(block, row, first_head);
    for (int split = first_split; split < Splits::used_by(length); split += blocks_per_head) {
      State state;
      for (int token = (split * kStretchTokens) + (block.warp() * kTileTokens); token < length;
           token = next_in_split(token, kWarps * kTileTokens)) {
        const int page = tables[row][token / page_tokens];
        const int count = lesser(kTileTokens, length - token);
        const Bf16* latents = values(page, token % page_tokens, 0);
        Scores scores{};
        add_scores<0, kRotaryPacks>(block, keys(page, token % page_tokens, 0), keys.token_stride, count,
                                    scores);
        add_scores<kRotaryPacks, kQueryPacks>(block, latents, values.token_stride, count, scores);
        add_values(block, load_values(block, latents + first_dimension, count),
                   soften(block, scores, 0, count, state[0]), state[0]);
      }
      finish(block,
             {splits.place(row, first_head, split), lesser(kHeadsPerTile, sharing - first_head),
              first_dimension},
             state);
    }
  }

  ONEFOLD_DEVICE void share_whole_queries(const auto& block, int row, int first_head) const {
    const int head = first_head + (block.lane() / 4);
    for (int p = block.warp(); p < kQueryPacks; p += kWarps) {
      Bf16x8 pack{};
      if (head < sharing) pack = block.read(pack_at<8>(query(row, head)) + ((p * 4) + (block.lane() % 4)));
      block.write(&shared_as<Shared>(block).whole_queries[p][block.lane()], pack);
    }
    block.sync();
  }

  // Of the queries' packs from kFirst up to kLast.
  template <int kFirst, int kLast>
  ONEFOLD_DEVICE static void add_scores(const auto& block, const Bf16* first_key, int64_t token_stride,
                                        int count, Scores& scores) {
    ONEFOLD_UNROLL
    for (int p = kFirst; p < kLast; ++p) {
      const Bf16x8 queries = block.read(&shared_as<Shared>(block).whole_queries[p][block.lane()]);
      ONEFOLD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int token = lesser((half * 8) + (block.lane() / 4), count - 1);
        const Bf16x8* key =
            pack_at<8>(first_key + (token * token_stride)) + (((p - kFirst) * 4) + (block.lane() % 4));
        multiply_packs(block, scores[half], queries, Bf16x8{}, block.read(key));
      }
    }
  }
};

}  // namespace onefold::cuda
