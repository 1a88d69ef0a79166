#pragma once

// Gives tensors to the kernels in device/, and starts them.

#include <algorithm>

#include "backends/cuda/device/kernel_list.h"
#include "backends/cuda/launch.h"
#include "base/error.h"
#include "device/guards.h"
#include "device/kernels.h"

namespace onefold::cuda {

constexpr const char* kOwnKernelName = "own";
void add_training_kernels(Kernels& kernels);
void add_norm_kernels(Kernels& kernels, const KernelSizes& sizes);
void add_attention_kernels(Kernels& kernels);
void add_recurrent_kernels(Kernels& kernels);
void add_expert_kernels(Kernels& kernels);
void add_convolution_kernels(Kernels& kernels, const KernelSizes& sizes);
void add_delta_kernel(Kernels& kernels, DType dtype, const KernelSizes& sizes);
void add_grouped_kernels(Kernels& kernels, DType dtype, const KernelSizes& sizes);
void add_draw_kernel(Kernels& kernels);

// The launcher that with_own_kernels() was last given.
Launcher chosen_launcher();

#define ONEFOLD_SYMBOL_OF(symbol, ...) \
  constexpr const char* symbol_of(const __VA_ARGS__& /*kernel*/) { return #symbol; }
ONEFOLD_CUDA_KERNEL_LIST(ONEFOLD_SYMBOL_OF)
#undef ONEFOLD_SYMBOL_OF

template <typename K>
void start_blocks(const K& kernel, int64_t blocks) {
  if (blocks > 0) chosen_launcher()({symbol_of(kernel), &kernel, blocks, K::kThreads, shared_bytes_of<K>()});
}

// Kernels number their threads and warps with an int.
template <typename K>
void start_items(const K& kernel, int64_t items, int64_t per_block) {
  if (items > INT32_MAX - per_block) fail("{} cannot take {} items at once", symbol_of(kernel), items);
  start_blocks(kernel, ceil_div(items, per_block));
}

template <typename K>
void start_threads(const K& kernel, int64_t threads) {
  start_items(kernel, threads, K::kThreads);
}

template <typename K>
void start_warps(const K& kernel, int64_t warps) {
  start_items(kernel, warps, K::kThreads / kLanes);
}

// Calls use<T>() with the tensor's element type.
void with_type_of(const Tensor& tensor, const auto& use) {
  tensor.scalar_type() == at::kFloat ? use.template operator()<float>() : use.template operator()<Bf16>();
}

// Calls use<T, pack>(). Only bf16 comes in packs, since fp32 on a card is for checking.
template <int kPack>
void with_pack_of(const Tensor& tensor, bool fits_packs, const auto& use) {
  if (fits_packs && tensor.scalar_type() == at::kBFloat16) {
    use.template operator()<Bf16, kPack>();
  } else {
    with_type_of(tensor, [&]<typename T> { use.template operator()<T, 1>(); });
  }
}

// Whether every line of these tensors is made of aligned packs of so many values.
inline bool comes_in_packs(int64_t pack, std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
    const auto is_whole = [&](int64_t values) { return values % pack == 0; };
    return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % (pack * tensor.element_size()) == 0 &&
           is_whole(tensor.size(-1)) &&
           std::ranges::all_of(tensor.strides().slice(0, tensor.dim() - 1), is_whole);
  });
}

// For kernels that take only packs of 8. It copies if it must.
inline Tensor in_packs(const Tensor& tensor) {
  return tensor.stride(-1) == 1 && comes_in_packs(8, {tensor}) ? tensor
                                                               : tensor.clone(at::MemoryFormat::Contiguous);
}

inline int extent(const Tensor& tensor, int64_t dimension) {
  return static_cast<int>(tensor.size(dimension));
}

// Of a tensor whose last dimension is dense.
template <typename T>
T* first_of(const Tensor& tensor) {
  using Value = std::conditional_t<std::is_same_v<const T, const Bf16>, at::BFloat16, std::remove_const_t<T>>;
  constexpr DType kWanted = c10::CppTypeToScalarType<Value>::value;
  if (tensor.scalar_type() != kWanted)
    fail("a CUDA kernel needs {} and was given {}", c10::toString(kWanted),
         c10::toString(tensor.scalar_type()));
  if (tensor.numel() > 0 && tensor.size(-1) > 1 && tensor.stride(-1) != 1)
    fail("a CUDA kernel needs a dense last dimension, and was given a stride of {}", tensor.stride(-1));
  return static_cast<T*>(tensor.data_ptr());
}

template <typename T>
T* dense(const Tensor& tensor) {
  if (!tensor.is_contiguous()) fail("a CUDA kernel needs a dense tensor, and was given a strided one");
  return first_of<T>(tensor);
}

template <typename T>
Rows<T> as_rows(const Tensor& tensor) {
  return {first_of<T>(tensor), tensor.stride(0)};
}

template <typename T>
Heads<T> as_heads(const Tensor& tensor) {
  return {first_of<T>(tensor), tensor.stride(0), tensor.stride(1)};
}

template <typename T>
Pages<T> as_pages(const Tensor& tensor) {
  return {first_of<T>(tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

template <typename T>
Norm<T> as_norm(const NormWeight& norm) {
  return {norm.weight.defined() ? dense<const T>(norm.weight) : nullptr, static_cast<float>(norm.epsilon),
          norm.zero_centered ? 1 : 0};
}

}  // namespace onefold::cuda
