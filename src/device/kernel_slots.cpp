#include "device/kernel_slots.h"

#include <array>

#include "base/text.h"

namespace onefold {
namespace {

template <auto kMember>
constexpr KernelSlot slot(std::string_view op, std::string_view otherwise = "reference") {
  return {op, otherwise, [](const Kernels& kernels) -> const KernelLabel& { return kernels.*kMember; },
          [](Kernels& kernels) { kernels.*kMember = {}; }};
}

// Graphs come last, since their trial runs the others.
constexpr std::array kSlots{
    slot<&Kernels::attention>("attention"),
    slot<&Kernels::image_attention>("image attention", ""),
    slot<&Kernels::rms_norm>("RMSNorm"),
    slot<&Kernels::swiglu>("SwiGLU"),
    slot<&Kernels::rotary>("rotary"),
    slot<&Kernels::thin_product>("thin products", ""),
    slot<&Kernels::large_product>("large products", ""),
    slot<&Kernels::narrow_product>("narrow products", ""),
    slot<&Kernels::router_logits>("routers", ""),
    slot<&Kernels::grouped_product>("grouped products", "one by one"),
    slot<&Kernels::grouped_weight_gradient>("grouped gradients", "one by one"),
    slot<&Kernels::fused_grouped_gradient>("fused grouped gradients", ""),
    slot<&Kernels::weight_gradient>("weight gradients", ""),
    slot<&Kernels::sum_choices>("expert sums", ""),
    slot<&Kernels::choice_gradients>("expert sum gradients", ""),
    slot<&Kernels::convolve>("convolution"),
    slot<&Kernels::conv_gradients>("convolution gradients", ""),
    slot<&Kernels::delta_rule>("delta rule", "batched products"),
    slot<&Kernels::gated_norm>("gated norm"),
    slot<&Kernels::gated_norm_gradients>("gated norm gradients", ""),
    slot<&Kernels::token_scores>("log-probs"),
    slot<&Kernels::logits_gradient>("log-prob gradients", ""),
    slot<&Kernels::dropout>("dropout"),
    slot<&Kernels::right_shift>("bit shifts", ""),
    slot<&Kernels::bit_sums>("digests", ""),
    slot<&Kernels::adamw>("AdamW"),
    slot<&Kernels::paged_decode>("decode", "gathered pages"),
    slot<&Kernels::store_keys>("KV store"),
    slot<&Kernels::add_norm>("residual norm"),
    slot<&Kernels::conv_step>("convolution step"),
    slot<&Kernels::delta_step>("delta step"),
    slot<&Kernels::scaled_delta_step>("scaled delta step", ""),
    slot<&Kernels::choose_experts>("expert choice"),
    slot<&Kernels::choose_by_sigmoid>("sigmoid choice", ""),
    slot<&Kernels::run_experts>("expert step"),
    slot<&Kernels::draw>("sampling"),
    slot<&Kernels::last_kept>("truncation", ""),
    slot<&Kernels::graphs>("graphs", "none"),
};

}  // namespace

std::string KernelSlot::id() const { return replaced(lowercased(op), " ", "-"); }

std::span<const KernelSlot> kernel_slots() { return kSlots; }

Kernels without(Kernels kernels, const std::vector<std::string>& ids) {
  for (const KernelSlot& slot : kSlots) {
    if (std::ranges::count(ids, slot.id()) + std::ranges::count(ids, "all") > 0) slot.clear(kernels);
  }
  if (!kernels.paged_decode) kernels.graphs = {};
  return kernels;
}

std::string summary_of(Kernels kernels) {
  // One of the two runs.
  if (!kernels.delta_step) kernels.delta_step.name = kernels.scaled_delta_step.name;
  kernels.scaled_delta_step = {};
  std::vector<std::string> entries;
  for (const KernelSlot& slot : kSlots) {
    const std::string_view name =
        slot.label(kernels).name.empty() ? slot.otherwise : slot.label(kernels).name;
    if (!name.empty()) entries.push_back(formatted("{}: {}", slot.op, name));
  }
  return joined(entries, ", ");
}

}  // namespace onefold
