// The same for the kernels of a training pass.
#pragma once

#include "cuda/own_traffic.h"

namespace stand_in::cuda {

template <typename T>
Traffic traffic_of(const own::SwiGluGradient<T>& kernel, int64_t blocks) {
  const int64_t half = size_of<T>(blocks, kernel.width);
  return {{2 * half, half}, {2 * half}, kernel.input_gradient};
}

template <typename T>
Traffic traffic_of(const own::Rotary<T>& kernel, int64_t blocks) {
  const int64_t rows = size_of<T>(blocks, kernel.heads, kernel.size);
  return {{rows}, {rows}, kernel.output};
}

template <typename T>
Traffic traffic_of(const own::TokenScores<T>& kernel, int64_t blocks) {
  return {{size_of<T>(blocks, kernel.rows.vocabulary)}, {size_of<float>(2, blocks)}};
}

template <typename T>
Traffic traffic_of(const own::LogitsGradient<T>& kernel, int64_t blocks) {
  const int64_t logits = size_of<T>(blocks, kernel.rows.vocabulary);
  return {{logits}, {logits}};
}

template <typename T, int kPack>
Traffic traffic_of(const own::Convolve<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.tokens, kernel.channels);
  return {{rows}, {rows}, kernel.output.data};
}

template <typename T, int kPack>
Traffic traffic_of(const own::ConvGradients<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.tokens, kernel.channels);
  return {{rows, rows}, {rows}, kernel.of_rows.data};
}

template <typename T>
Traffic traffic_of(const own::GatedNormGradients<T>& kernel, int64_t /*blocks*/) {
  const int64_t rows = size_of<T>(kernel.rows, kernel.heads, kernel.size);
  return {{rows, rows, rows}, {rows, rows}, kernel.of_input};
}

// Of so many heads of whole chunks.
struct ChunkBytes {
  ChunkBytes(const own::DeltaChunks& chunks, int64_t items)
      : keys(size_of<own::Bf16>(items, own::kChunk, chunks.key_size)),
        vectors(2 * keys / chunks.sharing),
        values(size_of<own::Bf16>(items, own::kChunk, chunks.value_size)),
        pairs(size_of<own::Bf16>(items, 2, own::kChunk, own::kChunk)),
        states(size_of<own::Bf16>(items, chunks.key_size, chunks.value_size)) {}

  int64_t keys, vectors, values, pairs, states;
};

inline ChunkBytes bytes_of(const own::ChunkWalk& kernel) {
  int64_t chunks = 0;
  for (const own::ChunkChain& chain : std::span(kernel.chains, kernel.sequences))
    chunks += kernel.serves(chain) ? chain.end_chunk - chain.first_chunk : 0;
  return {kernel.chunks, chunks * kernel.chunks.heads};
}

inline int64_t vector_bytes(const own::RawVectors& kernel) {
  return size_of<own::Bf16>(2, kernel.tokens, kernel.chunks.heads / kernel.chunks.sharing,
                            kernel.chunks.key_size);
}

inline Traffic traffic_of(const own::UnitVectors& kernel, int64_t /*blocks*/) {
  return {{vector_bytes(kernel)}, {vector_bytes(kernel)}, kernel.chunks.unit_query.data};
}

inline Traffic traffic_of(const own::PrepareChunks& kernel, int64_t blocks) {
  const ChunkBytes bytes(kernel.chunks, blocks);
  return {{bytes.vectors}, {bytes.pairs}, kernel.chunks.inverses};
}

inline Traffic traffic_of(const own::DeltaForward& kernel, int64_t /*blocks*/) {
  const ChunkBytes bytes = bytes_of(kernel);
  return {{bytes.vectors, bytes.pairs, bytes.values},
          {bytes.values, kernel.states != nullptr ? bytes.states + bytes.values : 0}};
}

inline Traffic traffic_of(const own::DeltaBackward& kernel, int64_t /*blocks*/) {
  const ChunkBytes bytes = bytes_of(kernel);
  return {{bytes.vectors, bytes.pairs, bytes.values}, {bytes.values, bytes.states}};
}

inline Traffic traffic_of(const own::ChunkGradients& kernel, int64_t blocks) {
  const ChunkBytes bytes(kernel.chunks, blocks);
  return {{bytes.vectors, 4 * bytes.values, 2 * bytes.states}, {2 * bytes.keys, bytes.values}};
}

inline Traffic traffic_of(const own::UnitGradients& kernel, int64_t /*blocks*/) {
  return {{vector_bytes(kernel), vector_bytes(kernel) * kernel.chunks.sharing}, {vector_bytes(kernel)}};
}

// An empty group's matrix is not touched.
inline int64_t used_weights(const own::GroupedTiles& kernel) {
  int64_t used = 0;
  for (int group = 0; group < kernel.groups; ++group)
    used += kernel.ends[group] > kernel.begin(group) ? 1 : 0;
  return used * kernel.inputs * kernel.outputs;
}

template <bool kIsTransposed>
Traffic traffic_of(const own::GroupedProduct<kIsTransposed>& kernel, int64_t /*blocks*/) {
  const int rows = kernel.ends[kernel.groups - 1];
  return {{size_of<own::Bf16>(rows, kernel.inputs), size_of<own::Bf16>(used_weights(kernel))},
          {size_of<own::Bf16>(rows, kernel.outputs)},
          kernel.output.data};
}

inline Traffic traffic_of(const own::GroupedGradient& kernel, int64_t /*blocks*/) {
  const int64_t sums = size_of<float>(used_weights(kernel));
  return {{size_of<own::Bf16>(kernel.ends[kernel.groups - 1], kernel.inputs + kernel.outputs), sums}, {sums}};
}

template <typename T, int kPack>
Traffic traffic_of(const own::SumRows<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t tokens = size_of<T>(kernel.tokens, kernel.hidden);
  return {{tokens * kernel.per_token}, {tokens}, kernel.output.data};
}

template <typename T, int kPack>
Traffic traffic_of(const own::ChoiceGradients<T, kPack>& kernel, int64_t /*blocks*/) {
  const int64_t tokens = size_of<T>(kernel.tokens, kernel.hidden);
  return {{tokens * kernel.per_token, tokens}, {tokens * kernel.per_token}, kernel.of_rows.data};
}

}  // namespace stand_in::cuda
