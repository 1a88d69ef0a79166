#include <numbers>

#include "backends/cuda/arguments.h"
#include "ops/attention.h"

namespace onefold::cuda {
namespace {

Tensor own_store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots) {
  if (inputs.cos.size(2) < 2) fail("store_keys: no dimension turns");
  Tensor query = new_output(inputs.query, inputs.query.sizes());
  with_type_of(query, [&]<typename T> {
    start_warps(StoreKeys<T>{.query = as_heads<const T>(inputs.query),
                             .key = as_heads<const T>(inputs.key),
                             .value = as_heads<const T>(inputs.value),
                             .query_norm = as_norm<T>(inputs.query_norm),
                             .key_norm = as_norm<T>(inputs.key_norm),
                             .cos = as_rows<const T>(inputs.cos),
                             .sin = as_rows<const T>(inputs.sin),
                             .slots = dense<int32_t>(slots),
                             .turned_query = dense<T>(query),
                             .keys = as_pages<T>(pages.keys),
                             .values = as_pages<T>(pages.values),
                             .rows = extent(query, 0),
                             .heads = extent(query, 1),
                             .kv_heads = extent(inputs.key, 1),
                             .size = extent(query, 2),
                             .pairs = extent(inputs.cos, 2) / 2,
                             .page_tokens = extent(pages.keys, 1)},
                query.size(0) * (query.size(1) + (2 * inputs.key.size(1))));
  });
  return query;
}

// So many blocks take turns at the splits of each of `groups` of heads.
int blocks_for_each(int64_t groups, const Splits& splits) {
  // Enough to fill a card many times over. More would mostly find no split to serve.
  constexpr int64_t kEnoughBlocks = 8192;
  return static_cast<int>(std::min<int64_t>(ceil_div(kEnoughBlocks, groups), splits.per_head));
}

void attend_to_latents(const PagedAttention<Bf16>& attention) {
  const int64_t halves = 2 * ceil_div(attention.sharing, kHeadsPerTile) * attention.splits.rows;
  const int per_head = blocks_for_each(halves, attention.splits);
  start_blocks(AttendToLatents{{attention, per_head}}, halves * per_head);
}

template <int kSize>
void attend_by_tiles(const PagedAttention<Bf16>& attention) {
  const int64_t heads = int64_t{attention.splits.rows} * attention.kv_heads;
  const int per_head = blocks_for_each(heads, attention.splits);
  if (attention.sharing <= kHeadsPerTile) {
    start_blocks(AttendByTiles<kSize, kHeadsPerTile>{attention, per_head}, heads * per_head);
  } else {
    start_blocks(AttendByTiles<kSize, 2 * kHeadsPerTile>{attention, per_head}, heads * per_head);
  }
}

template <typename T>
void attend_to_splits(const PagedAttention<T>& attention, bool fits_packs) {
  const Splits& splits = attention.splits;
  if constexpr (std::is_same_v<T, Bf16>) {
    const bool fits_tiles = fits_packs && attention.page_tokens % kTileTokens == 0;
    if (fits_tiles && attention.latent_size == kLatentSize && attention.key_size == kLatentRotarySize) {
      attend_to_latents(attention);
      return;
    }
    if (fits_tiles && attention.latent_size == 0 && attention.sharing <= 2 * kHeadsPerTile) {
      switch (splits.size) {
        case 64:
          attend_by_tiles<64>(attention);
          return;
        case 128:
          attend_by_tiles<128>(attention);
          return;
        case 256:
          attend_by_tiles<256>(attention);
          return;
        default:
          break;
      }
    }
  }
  start_warps(AttendPlainly<T>{attention}, int64_t{splits.rows} * splits.heads * splits.per_head);
}

Tensor own_paged_decode(const Tensor& query, const KvPages& pages, const PagedRows& rows) {
  Tensor output = new_output(query, {query.size(0), query.size(1), pages.values.size(3)});
  if (output.numel() == 0) return output;
  const int64_t most_tokens = rows.block_tables.size(1) * pages.keys.size(1);
  const int64_t per_head = std::min<int64_t>(ceil_div(most_tokens, kStretchTokens), kMostSplits);
  const Tensor logsumexps = new_output(query, {query.size(0), query.size(1), per_head}, at::kFloat);
  const Tensor outputs = new_output(query, {logsumexps.numel(), output.size(2)}, at::kFloat);
  const Splits splits{.lengths = dense<int32_t>(rows.lengths),
                      .outputs = dense<float>(outputs),
                      .logsumexps = dense<float>(logsumexps),
                      .rows = extent(query, 0),
                      .heads = extent(query, 1),
                      .per_head = static_cast<int>(per_head),
                      .size = extent(output, 2)};
  with_type_of(query, [&]<typename T> {
    attend_to_splits<T>({.splits = splits,
                         .query = as_heads<const T>(query),
                         .keys = as_pages<const T>(pages.keys),
                         .values = as_pages<const T>(pages.values),
                         .tables = as_rows<const int32_t>(rows.block_tables),
                         .kv_heads = extent(pages.keys, 2),
                         .sharing = extent(query, 1) / extent(pages.keys, 2),
                         .page_tokens = extent(pages.keys, 1),
                         .key_size = extent(pages.keys, 3),
                         .latent_size = pages.are_latent ? extent(pages.values, 3) : 0,
                         .scale = static_cast<float>(ops::attention_scale(query) * std::numbers::log2e)},
                        comes_in_packs(8, {query, pages.keys, pages.values}));
    start_threads(MergeSplits<T>{splits, dense<T>(output)}, output.numel());
  });
  return output;
}

}  // namespace

void add_attention_kernels(Kernels& kernels) {
  kernels.store_keys = {kOwnKernelName, own_store_keys};
  kernels.paged_decode = {kOwnKernelName, own_paged_decode};
}

}  // namespace onefold::cuda
