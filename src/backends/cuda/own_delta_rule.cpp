#include "backends/cuda/arguments.h"
#include "ops/autograd.h"

namespace onefold::cuda {
namespace {

static_assert(kChunk == kDeltaChunkTokens);

// The tensors of a forward pass, which its backward pass reads again.
class DeltaPass {
 public:
  enum Part : uint8_t { kQuery, kKey, kValue, kUnitVectors, kGates, kPairs, kStates, kCorrections, kParts };

  DeltaPass(Tensors tensors, const ChunkLayout& layout) : tensors_(std::move(tensors)), layout_(layout) {
    tensors_.resize(kParts);
  }

  const Tensors& tensors() const { return tensors_; }

  void prepare(const Tensor& log_decay, const Tensor& beta) {
    const Tensor& key = tensors_[kKey];
    tensors_[kUnitVectors] = new_output(key, {2, key.size(0), key.size(1), key.size(2)});
    tensors_[kGates] = new_output(key, {items(), kTileThreads}, at::kFloat);
    tensors_[kPairs] = new_output(key, {2, items(), kChunk, kChunk});
    start_warps(UnitVectors{raw_vectors()}, 2 * key.size(0) * key.size(1));
    start_blocks(PrepareChunks{chunks(), as_rows<const float>(log_decay), as_rows<const Bf16>(beta)},
                 items());
  }

  Tensor forward(const Tensor& starts, bool has_backward) {
    const Tensor& value = tensors_[kValue];
    Tensor output = new_output(value, value.sizes());
    const Tensor handed_on = starts.defined() ? starts : new_handed_on();
    DeltaForward kernel{
        walk(value, handed_on), as_heads<Bf16>(output), nullptr, {}, starts.defined() ? 1 : 0};
    if (has_backward) {
      tensors_[kStates] = new_states();
      tensors_[kCorrections] = new_output(value, value.sizes());
      kernel.states = dense<Bf16>(tensors_[kStates]);
      kernel.corrections = as_heads<Bf16>(tensors_[kCorrections]);
    }
    start_walks(kernel, {0, 1});
    return output;
  }

  // In the order of DeltaInputs.
  Tensors backward(const Tensor& of_output) const {
    const Tensor& key = tensors_[kKey];
    const Tensor& value = tensors_[kValue];
    const Tensor handed_on = new_handed_on();
    const Tensor of_next_states = new_states();
    const Tensor of_residuals = new_output(value, value.sizes());
    start_walks(
        DeltaBackward{walk(of_output, handed_on), dense<Bf16>(of_next_states), as_heads<Bf16>(of_residuals)},
        {1, 0});

    const Tensor of_units = new_output(key, {2, key.size(0), heads(), key.size(2)});
    Tensors gradients{new_output(key, key.sizes()), new_output(key, key.sizes()),
                      new_output(value, value.sizes()), new_output(key, {key.size(0), heads()}, at::kFloat),
                      new_output(key, {key.size(0), heads()})};
    start_blocks(ChunkGradients{.chunks = chunks(),
                                .value = as_heads<const Bf16>(value),
                                .of_output = as_heads<const Bf16>(of_output),
                                .corrections = as_heads<const Bf16>(tensors_[kCorrections]),
                                .of_residuals = as_heads<const Bf16>(of_residuals),
                                .states = dense<Bf16>(tensors_[kStates]),
                                .of_next_states = dense<Bf16>(of_next_states),
                                .of_unit_query = as_heads<Bf16>(of_units[0]),
                                .of_unit_key = as_heads<Bf16>(of_units[1]),
                                .of_value = as_heads<Bf16>(gradients[2]),
                                .of_log_decay = as_rows<float>(gradients[3]),
                                .of_beta = as_rows<Bf16>(gradients[4])},
                 items());
    start_warps(
        UnitGradients{raw_vectors(), as_heads<const Bf16>(of_units[0]), as_heads<const Bf16>(of_units[1]),
                      as_heads<Bf16>(gradients[0]), as_heads<Bf16>(gradients[1])},
        2 * key.size(0) * key.size(1));
    return gradients;
  }

 private:
  int heads() const { return extent(tensors_[kValue], 1); }
  int sequences() const { return extent(layout_.by_sequence.chains, 0); }
  int64_t items() const { return layout_.by_sequence.spans.size(0) * heads(); }

  Tensor new_states() const {
    return new_output(tensors_[kKey], {items(), tensors_[kKey].size(2), tensors_[kValue].size(2)});
  }
  Tensor new_handed_on() const {
    if (!layout_.has_branches) return {};
    return new_output(tensors_[kKey],
                      {sequences(), heads(), tensors_[kKey].size(2), tensors_[kValue].size(2)}, at::kFloat);
  }

  DeltaChunks chunks() const {
    return {.spans = static_cast<const ChunkSpan*>(layout_.by_sequence.spans.data_ptr()),
            .unit_query = as_heads<Bf16>(tensors_[kUnitVectors][0]),
            .unit_key = as_heads<Bf16>(tensors_[kUnitVectors][1]),
            .gates = static_cast<ChunkGates*>(tensors_[kGates].data_ptr()),
            .inverses = dense<Bf16>(tensors_[kPairs][0]),
            .attention = dense<Bf16>(tensors_[kPairs][1]),
            .heads = heads(),
            .sharing = heads() / extent(tensors_[kKey], 1),
            .key_size = extent(tensors_[kKey], 2),
            .value_size = extent(tensors_[kValue], 2)};
  }

  RawVectors raw_vectors() const {
    return {chunks(), as_heads<const Bf16>(tensors_[kQuery]), as_heads<const Bf16>(tensors_[kKey]),
            static_cast<float>(kUnitLengthEpsilon), extent(tensors_[kKey], 0)};
  }

  ChunkWalk walk(const Tensor& rows, const Tensor& handed_on) const {
    return {chunks(), static_cast<const ChunkChain*>(layout_.by_sequence.chains.data_ptr()),
            as_heads<const Bf16>(rows), handed_on.defined() ? dense<float>(handed_on) : nullptr, sequences()};
  }

  // `order` has 1 for the branches, and 0 for the other sequences.
  void start_walks(auto kernel, std::array<int, 2> order) const {
    for (const int of_branches : order) {
      kernel.of_branches = of_branches;
      if (of_branches == 0 || layout_.has_branches)
        start_blocks(kernel, int64_t{sequences()} * heads() * ceil_div(tensors_[kValue].size(2), kSlice));
    }
  }

  Tensors tensors_;
  const ChunkLayout& layout_;
};

Tensor own_delta_rule(const DeltaInputs& x, const ChunkLayout& layout, const Tensor& states) {
  const bool has_backward = c10::GradMode::is_enabled();
  const auto forward = [&] {
    DeltaPass pass({in_packs(x.query), in_packs(x.key), in_packs(x.value)}, layout);
    pass.prepare(x.log_decay.contiguous(), x.beta.contiguous());
    const Tensor output = pass.forward(states, has_backward);
    return ops::Forward{output, pass.tensors()};
  };
  return ops::with_gradient({x.query, x.key, x.value, x.log_decay, x.beta}, forward,
                            [layout](const Tensors& saved, const Tensor& gradient) {
                              return DeltaPass(saved, layout).backward(in_packs(gradient));
                            });
}

}  // namespace

void add_delta_kernel(Kernels& kernels, DType dtype, const KernelSizes& sizes) {
  if (dtype == at::kBFloat16 && sizes.delta_key <= kMostDeltaKey && sizes.delta_key % 8 == 0 &&
      sizes.delta_value % 8 == 0)
    kernels.delta_rule = {kOwnKernelName, own_delta_rule};
}

}  // namespace onefold::cuda
