#include "checks/probe.h"

#include "base/error.h"
#include "checks/graph_trial.h"
#include "checks/kernel_trials.h"
#include "device/backend.h"
#include "device/kernel_slots.h"

namespace onefold {
namespace {

// What a job must have for a kernel to run.
enum Need : uint8_t {
  kAlways = 0,
  kDecoding = 1,
  kExperts = 2,
  kDeltaNet = 4,
  kSoftmaxRouter = 8,
  kSigmoidRouter = 16,
  kImages = 32
};

enum class Tolerance : uint8_t { kOfDtype, kTwiceThat, kOfFp32, kExact };

struct Trial {
  std::string_view id;
  double (KernelTrials::*run)();  // none for graphs
  unsigned needs = kAlways;
  Tolerance tolerance = Tolerance::kOfDtype;
};

constexpr auto kTrials = std::to_array<Trial>({
    // Flash attention differentiates from its rounded output: LibTorch's own is off by 3e-2 in bf16.
    {"attention", &KernelTrials::attention, kAlways, Tolerance::kTwiceThat},
    {"image-attention", &KernelTrials::image_attention, kImages, Tolerance::kTwiceThat},
    {"rmsnorm", &KernelTrials::rms_norm},
    {"swiglu", &KernelTrials::swiglu},
    {"rotary", &KernelTrials::rotary},
    {"thin-products", &KernelTrials::thin_product},
    {"large-products", &KernelTrials::large_product},
    {"narrow-products", &KernelTrials::narrow_product},
    {"routers", &KernelTrials::router_logits, kExperts},
    {"grouped-products", &KernelTrials::grouped_product, kExperts},
    {"grouped-gradients", &KernelTrials::grouped_weight_gradient, kExperts},
    {"fused-grouped-gradients", &KernelTrials::fused_grouped_gradient, kExperts},
    {"weight-gradients", &KernelTrials::weight_gradient},
    {"expert-sums", &KernelTrials::sum_choices, kExperts},
    {"expert-sum-gradients", &KernelTrials::choice_gradients, kExperts},
    {"convolution", &KernelTrials::convolve, kDeltaNet},
    {"convolution-gradients", &KernelTrials::conv_gradients, kDeltaNet},
    {"delta-rule", &KernelTrials::delta_rule, kDeltaNet},
    {"gated-norm", &KernelTrials::gated_norm, kDeltaNet},
    {"gated-norm-gradients", &KernelTrials::gated_norm_gradients, kDeltaNet},
    {"log-probs", &KernelTrials::token_scores, kAlways, Tolerance::kOfFp32},
    {"log-prob-gradients", &KernelTrials::logits_gradient},
    {"dropout", &KernelTrials::dropout},
    {"bit-shifts", &KernelTrials::right_shift, kAlways, Tolerance::kExact},
    {"digests", &KernelTrials::bit_sums, kAlways, Tolerance::kExact},
    {"adamw", &KernelTrials::adamw, kAlways, Tolerance::kOfFp32},
    {"decode", &KernelTrials::paged_decode, kDecoding},
    {"kv-store", &KernelTrials::store_keys, kDecoding},
    {"residual-norm", &KernelTrials::add_norm, kDecoding},
    {"convolution-step", &KernelTrials::conv_step, kDecoding | kDeltaNet},
    {"delta-step", &KernelTrials::delta_step, kDecoding | kDeltaNet},
    {"scaled-delta-step", &KernelTrials::scaled_delta_step, kDecoding | kDeltaNet},
    {"expert-choice", &KernelTrials::choose_experts, kDecoding | kSoftmaxRouter, Tolerance::kOfFp32},
    {"sigmoid-choice", &KernelTrials::choose_by_sigmoid, kDecoding | kSigmoidRouter, Tolerance::kOfFp32},
    {"expert-step", &KernelTrials::run_experts, kDecoding | kExperts},
    {"sampling", &KernelTrials::draw_tokens, kDecoding, Tolerance::kOfFp32},
    {"truncation", &KernelTrials::last_kept, kDecoding, Tolerance::kExact},
    {"graphs", nullptr, kDecoding},
});

const Trial& trial_of(const std::string& id) {
  const auto* const trial = std::ranges::find(kTrials, id, &Trial::id);
  if (trial == kTrials.end()) fail("the kernel {} has no trial", id);
  return *trial;
}

const KernelSlot& slot_of(const std::string& id) {
  return *std::ranges::find(kernel_slots(), id, &KernelSlot::id);
}

double allowed_by(Tolerance tolerance) {
  if (tolerance == Tolerance::kExact) return 0;
  if (tolerance == Tolerance::kOfFp32) return tolerance_of(at::kFloat);
  return tolerance_of(backend().dtype()) * (tolerance == Tolerance::kTwiceThat ? 2 : 1);
}

}  // namespace

KernelSizes kernel_sizes(const ModelSpec& spec, bool samples) {
  const AttentionSpec& attention = spec.attention();
  const SigmoidRule router = spec.experts.sigmoid.value_or(SigmoidRule{0, 0});
  return {.head = attention.head_size,
          .heads_per_kv = attention.latent ? attention.heads : attention.heads / attention.kv_heads,
          .rotary_pairs = std::ssize(spec.rotary.frequencies),
          .hidden = spec.hidden,
          .vocabulary = spec.vocabulary,
          .experts = spec.experts.count,
          .experts_per_token = spec.experts.per_token,
          .expert_width = spec.experts.width,
          .delta_key = spec.delta_net.key_size,
          .delta_value = spec.delta_net.value_size,
          .conv_width = spec.delta_net.conv_width,
          .window = spec.window(),
          .latent = attention.latent ? attention.latent->size : 0,
          .expert_groups = router.groups,
          .kept_expert_groups = router.kept_groups,
          .image_head = spec.vision ? spec.vision->head_size() : 0,
          .decodes = samples};
}

std::vector<std::string> kernels_in_use(const Kernels& kernels, const KernelSizes& sizes) {
  const unsigned of_experts = kExperts | (sizes.expert_groups > 0 ? kSigmoidRouter : kSoftmaxRouter);
  const unsigned met = (sizes.decodes ? kDecoding : kAlways) | (sizes.experts > 0 ? of_experts : 0) |
                       (sizes.delta_key > 0 ? kDeltaNet : kAlways) |
                       (sizes.image_head > 0 ? kImages : kAlways);
  std::vector<std::string> ids;
  for (const KernelSlot& slot : kernel_slots()) {
    if (!slot.label(kernels).name.empty() && (trial_of(slot.id()).needs & ~met) == 0)
      ids.push_back(slot.id());
  }
  return ids;
}

std::string title_of(const std::string& id, const Kernels& kernels) {
  return formatted("{} ({})", slot_of(id).op, slot_of(id).label(kernels).name);
}

Check probe_kernel(const std::string& id, const Kernels& kernels, const KernelSizes& sizes, bool thorough) {
  const Trial& trial = trial_of(id);
  // A copy, since `kernels` may be the backend's, which are replaced below.
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
  const Kernels tried = kernels;
  const Kernels active = backend().kernels();
  bool has_run = false;
  // A reference may be made of other ops, and runs on the CPU.
  backend().set_kernels({});
  Check check = Check::of(title_of(id, tried), allowed_by(trial.tolerance), [&] {
    if (trial.run == nullptr) return graph_trial(tried, sizes);
    KernelTrials trials(tried, sizes, thorough);
    const double error = (trials.*trial.run)();
    has_run = true;
    trials.check_guards();
    return error;
  });
  backend().set_kernels(active);
  check.is_excused = !check.passed() && !has_run && slot_of(id).label(tried).is_optional;
  return check;
}

std::vector<Check> probe_kernels(const Kernels& kernels, const KernelSizes& sizes, bool thorough) {
  std::vector<Check> checks;
  for (const std::string& id : kernels_in_use(kernels, sizes))
    checks.push_back(probe_kernel(id, kernels, sizes, thorough));
  return checks;
}

}  // namespace onefold
