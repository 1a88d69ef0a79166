// LibTorch's CPU flash attention knows nothing of packed sequences. This cuts them into tiles that it can
// take: many short sequences share one call, and a mask keeps them apart.

#include <limits>

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "backends/cpu/kernels.h"
#include "ops/attention.h"
#include "ops/autograd.h"

namespace onefold::cpu {
namespace {

constexpr int64_t kTileQueries = 128;
// Sequences share a tile while its queries x keys stay below this: beyond it, masked work outweighs a call.
constexpr int64_t kSharedTileArea = 4096;

struct Tile {
  int64_t first_sequence;
  int64_t query_begin;
  int64_t query_end;
  int64_t key_begin;
  int64_t key_end;

  // [tokens, heads, size] -> this tile's [1, heads, tokens, size]
  Tensor queries_of(const Tensor& x) const {
    return x.slice(0, query_begin, query_end).transpose(0, 1).unsqueeze(0);
  }
  Tensor keys_of(const Tensor& x) const {
    return x.slice(0, key_begin, key_end).transpose(0, 1).unsqueeze(0);
  }
};

int64_t visible_keys_end(const AttentionLayout& layout, int64_t sequence, int64_t query) {
  if (!layout.is_causal) return layout.keys.end(sequence);
  return layout.keys.end(sequence) - (layout.queries.end(sequence) - query) + 1;
}

int64_t visible_keys_begin(const AttentionLayout& layout, int64_t sequence, int64_t query) {
  const int64_t first = layout.keys.begin(sequence);
  return first + layout.forgotten(visible_keys_end(layout, sequence, query) - first);
}

std::vector<Tile> cut_into_tiles(const AttentionLayout& layout) {
  std::vector<Tile> tiles;
  for (int64_t sequence = 0; sequence < layout.queries.sequences(); ++sequence) {
    for (int64_t begin = layout.queries.begin(sequence); begin < layout.queries.end(sequence);
         begin += kTileQueries) {
      const int64_t end = std::min(begin + kTileQueries, layout.queries.end(sequence));
      const int64_t key_end = visible_keys_end(layout, sequence, end - 1);
      if (!tiles.empty() &&
          (end - tiles.back().query_begin) * (key_end - tiles.back().key_begin) <= kSharedTileArea) {
        tiles.back().query_end = end;
        tiles.back().key_end = key_end;
      } else {
        tiles.push_back({sequence, begin, end, visible_keys_begin(layout, sequence, begin), key_end});
      }
    }
  }
  return tiles;
}

Tensor additive_mask(const Tile& tile, const AttentionLayout& layout, DType dtype) {
  const int64_t keys = tile.key_end - tile.key_begin;
  const Tensor mask = at::empty({tile.query_end - tile.query_begin, keys}, at::kFloat);
  auto* row = mask.data_ptr<float>();
  std::fill_n(row, mask.numel(), -std::numeric_limits<float>::infinity());
  int64_t sequence = tile.first_sequence;
  for (int64_t query = tile.query_begin; query < tile.query_end; ++query, row += keys) {
    while (query >= layout.queries.end(sequence)) ++sequence;
    std::fill(row + (visible_keys_begin(layout, sequence, query) - tile.key_begin),
              row + (visible_keys_end(layout, sequence, query) - tile.key_begin), 0.0F);
  }
  return mask.to(dtype);
}

}  // namespace

Tensor tiled_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const AttentionLayout& layout) {
  const std::vector<Tile> tiles = cut_into_tiles(layout);
  const double scale = ops::attention_scale(query);

  const auto forward = [&] {
    const Tensor output = query.new_empty(query.sizes());
    Tensors saved{query, key, value, output};
    for (const Tile& tile : tiles) {
      const auto [part, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
          tile.queries_of(query), tile.keys_of(key), tile.keys_of(value), /*dropout_p=*/0,
          /*is_causal=*/false, additive_mask(tile, layout, query.scalar_type()), scale);
      tile.queries_of(output).copy_(part);
      saved.push_back(logsumexp);
    }
    return ops::Forward{output, saved};
  };

  const auto backward = [tiles, layout, scale](const Tensors& saved, const Tensor& gradient) {
    const auto& [query, key, value, output] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const DType dtype = query.scalar_type();
    const Tensor query_gradient = query.new_empty(query.sizes());
    const Tensor key_gradient = key.new_zeros(key.sizes(), at::kFloat);
    const Tensor value_gradient = key.new_zeros(key.sizes(), at::kFloat);
    auto logsumexp = saved.begin() + 4;
    for (const Tile& tile : tiles) {
      const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          tile.queries_of(gradient), tile.queries_of(query), tile.keys_of(key), tile.keys_of(value),
          tile.queries_of(output), *logsumexp++, /*dropout_p=*/0, /*is_causal=*/false,
          additive_mask(tile, layout, dtype), scale);
      tile.queries_of(query_gradient).copy_(of_query);
      tile.keys_of(key_gradient).add_(of_key);
      tile.keys_of(value_gradient).add_(of_value);
    }
    return Tensors{query_gradient, key_gradient.to(dtype), value_gradient.to(dtype)};
  };
  return ops::with_gradient({query, key, value}, forward, backward);
}

}  // namespace onefold::cpu
