#pragma once

#include "backends/cuda/device/activations.h"
#include "backends/cuda/device/choices.h"
#include "backends/cuda/device/convolution.h"
#include "backends/cuda/device/delta_gradients.h"
#include "backends/cuda/device/draw.h"
#include "backends/cuda/device/experts.h"
#include "backends/cuda/device/grouped.h"
#include "backends/cuda/device/latent_attention.h"
#include "backends/cuda/device/logits.h"
#include "backends/cuda/device/norms.h"
#include "backends/cuda/device/recurrent.h"
#include "backends/cuda/device/router.h"
#include "backends/cuda/device/store_keys.h"

// X(symbol, the type of its one parameter) for every kernel. The plain variants take any size and alignment.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are templates
// clang-format off
#define ONEFOLD_CUDA_KERNEL_LIST(X)                               \
  ONEFOLD_IN_BOTH_TYPES(X, SwiGlu)                                \
  ONEFOLD_IN_BOTH_TYPES(X, SwiGluGradient)                        \
  ONEFOLD_IN_BOTH_TYPES(X, Rotary)                                \
  ONEFOLD_IN_BOTH_TYPES(X, TokenScores)                           \
  ONEFOLD_IN_BOTH_TYPES(X, LogitsGradient)                        \
  ONEFOLD_ALSO_PACKED(X, Convolve, 4)                             \
  ONEFOLD_ALSO_PACKED(X, ConvGradients, 4)                        \
  X(onefold_UnitVectors_bf16, UnitVectors)                        \
  X(onefold_PrepareChunks_bf16, PrepareChunks)                    \
  X(onefold_DeltaForward_bf16, DeltaForward)                      \
  X(onefold_DeltaBackward_bf16, DeltaBackward)                    \
  X(onefold_ChunkGradients_bf16, ChunkGradients)                  \
  X(onefold_UnitGradients_bf16, UnitGradients)                    \
  ONEFOLD_IN_BOTH_TYPES(X, GatedNormGradients)                    \
  X(onefold_GroupedProduct_bf16, GroupedProduct<false>)           \
  X(onefold_GroupedProduct_transposed, GroupedProduct<true>)      \
  X(onefold_GroupedGradient_bf16, GroupedGradient)                \
  ONEFOLD_ALSO_PACKED(X, SumRows, 8)                              \
  ONEFOLD_ALSO_PACKED(X, ChoiceGradients, 8)                      \
  ONEFOLD_ALSO_PACKED(X, AddNorm, 8)                              \
  ONEFOLD_IN_BOTH_TYPES(X, GatedNorm)                             \
  ONEFOLD_IN_BOTH_TYPES(X, StoreKeys)                             \
  ONEFOLD_IN_BOTH_TYPES(X, AttendPlainly)                         \
  X(onefold_AttendByTiles_64x8, AttendByTiles<64, 8>)             \
  X(onefold_AttendByTiles_64x16, AttendByTiles<64, 16>)           \
  X(onefold_AttendByTiles_128x8, AttendByTiles<128, 8>)           \
  X(onefold_AttendByTiles_128x16, AttendByTiles<128, 16>)         \
  X(onefold_AttendByTiles_256x8, AttendByTiles<256, 8>)           \
  X(onefold_AttendByTiles_256x16, AttendByTiles<256, 16>)         \
  X(onefold_AttendToLatents_bf16, AttendToLatents)                \
  ONEFOLD_IN_BOTH_TYPES(X, MergeSplits)                           \
  ONEFOLD_ALSO_PACKED(X, ConvStep, 8)                             \
  ONEFOLD_ALSO_PACKED(X, DeltaStep, 4)                            \
  ONEFOLD_FOR_EACH_PRODUCT(X, RouterLogits)                       \
  X(onefold_ChooseExperts_fp32, ChooseExperts)                    \
  X(onefold_ChooseBySigmoid_fp32, ChooseBySigmoid)                \
  X(onefold_GroupChoices_int32, GroupChoices)                     \
  ONEFOLD_FOR_EACH_PRODUCT(X, ExpertsGateAndUp)                   \
  ONEFOLD_FOR_EACH_PRODUCT(X, ExpertsDown)                        \
  ONEFOLD_ALSO_PACKED(X, SumChoices, 8)                           \
  ONEFOLD_ALSO_PACKED(X, Draw, 8)

#define ONEFOLD_IN_BOTH_TYPES(X, Kernel)                          \
  X(onefold_##Kernel##_fp32, Kernel<float>)                       \
  X(onefold_##Kernel##_bf16, Kernel<Bf16>)

#define ONEFOLD_ALSO_PACKED(X, Kernel, pack)                      \
  ONEFOLD_IN_BOTH_TYPES(X, Kernel)                                \
  X(onefold_##Kernel##_bf16x##pack, Kernel<Bf16, pack>)

#define ONEFOLD_FOR_EACH_PRODUCT(X, Kernel)                       \
  X(onefold_##Kernel##_fp32, Kernel<PlainProduct<float>>)         \
  X(onefold_##Kernel##_bf16, Kernel<PlainProduct<Bf16>>)          \
  X(onefold_##Kernel##_tiled, Kernel<TiledProduct>)
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)
