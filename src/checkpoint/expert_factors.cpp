#include "checkpoint/expert_factors.h"

#include "base/text.h"
#include "model/experts.h"

namespace onefold {
namespace {

constexpr std::string_view kExperts = ".experts";
constexpr std::string_view kInnerExperts = ".experts.base_layer";

bool is_factor_a(const std::string& factor) { return factor.ends_with(".lora_A.weight"); }

std::string layer_of(const std::string& module) { return module.substr(0, module.rfind(kExperts)); }

}  // namespace

std::string from_peft_module(const std::string& module, const Json& config) {
  const bool is_inner = module.ends_with(kInnerExperts);
  if (!is_inner && !module.ends_with(kExperts)) return module;
  const std::string down = layer_of(module) + std::string(kExpertsDown);
  const bool adapts_down = std::ranges::any_of(member(config, "target_parameters"), [&](const Json& target) {
    return ("." + down).ends_with("." + with_plain_root(to_plain_text(target)));
  });
  return is_inner || !adapts_down ? layer_of(module) + std::string(kExpertsGateAndUp) : down;
}

Shape peft_shape_of(const std::string& factor, const Shape& shape) {
  return is_factor_a(factor) ? Shape{shape[0] * shape[1], shape[2]} : Shape{shape[1], shape[2] * shape[0]};
}

Tensor from_peft_factor(const std::string& factor, const Shape& shape, const Tensor& stored) {
  return is_factor_a(factor) ? stored.view(shape)
                             : stored.unflatten(1, {shape[2], shape[0]}).permute({2, 0, 1}).contiguous();
}

TensorSource to_peft_factor(const TensorSource& factor, const LoraSpec& lora) {
  const size_t end = factor.name.rfind(".lora_");
  const std::string module = factor.name.substr(0, end);
  if (!holds_experts(module)) return factor;
  const bool is_inner = module.ends_with(kExpertsGateAndUp) &&
                        lora.modules.contains(with_plain_root(layer_of(module)) + std::string(kExpertsDown));
  return {formatted("{}{}{}", layer_of(module), is_inner ? kInnerExperts : kExperts, factor.name.substr(end)),
          {factor.info.dtype, peft_shape_of(factor.name, factor.info.shape)},
          [factor](Slice rows) {
            Tensor whole = factor.fetch({0, factor.info.shape[0]});
            if (!whole.defined()) return whole;  // it was gathered on another rank
            return (is_factor_a(factor.name) ? whole.flatten(0, 1) : whole.permute({1, 2, 0}).flatten(1))
                .narrow(0, rows.start, rows.length);
          }};
}

}  // namespace onefold
