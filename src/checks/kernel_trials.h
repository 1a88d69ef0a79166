#pragma once

#include <functional>

#include "checks/trial_data.h"
#include "device/kernels.h"

namespace onefold {

// Runs each of the backend's kernels on inputs that show the usual faults, and its reference in fp32 on the
// CPU. Each method returns the row_error of the output and of any gradients.
class KernelTrials : public TrialData {
 public:
  // `thorough` adds cases that take seconds.
  KernelTrials(const Kernels& kernels, const KernelSizes& sizes, bool thorough)
      : kernels_(kernels), sizes_(sizes), thorough_(thorough) {}

  double attention();
  double image_attention();
  double rms_norm();
  double swiglu();
  double rotary();
  double router_logits();
  double thin_product();
  double large_product();
  double narrow_product();
  double grouped_product();
  double grouped_weight_gradient() { return grouped_gradient(kernels_.grouped_weight_gradient); }
  double fused_grouped_gradient() { return grouped_gradient(kernels_.fused_grouped_gradient); }
  double weight_gradient();
  double sum_choices();
  double choice_gradients();
  double dropout();
  double right_shift();
  double bit_sums();
  double token_scores();
  double logits_gradient();
  double adamw();

  // Of DeltaNet on whole sequences, in recurrent_trials.cpp.
  double convolve();
  double conv_gradients();
  double delta_rule();
  double gated_norm();
  double gated_norm_gradients();

  // Of a decode step, in step_trials.cpp.
  double paged_decode();
  double store_keys();
  double add_norm();
  double conv_step();
  double delta_step();
  double scaled_delta_step();
  double choose_experts();
  double choose_by_sigmoid();
  double run_experts();
  double draw_tokens();
  double last_kept();

 private:
  using Function = std::function<Tensor(const Tensors&)>;

  // On the device, as a part of wider rows.
  Tensor strided(const Tensor& tensor);
  DeltaProjections draw_projections();
  DeltaProjections copy_of(const DeltaProjections& x);
  DrawRules copy_of(const DrawRules& rules);
  double grouped_gradient(const decltype(Kernels::grouped_weight_gradient)& kernel);
  double with_gradients(const Function& kernel, const Function& reference, const Tensors& inputs);

  const Kernels& kernels_;
  KernelSizes sizes_;
  bool thorough_;
};

}  // namespace onefold
