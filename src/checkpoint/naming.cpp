#include "checkpoint/naming.h"

#include "model/experts.h"

namespace onefold {
namespace {

Shape transposed_shape(const Shape& experts) { return {experts[0], experts[2], experts[1]}; }

}  // namespace

Naming Naming::usual_for(const ModelSpec& spec) {
  return {spec.is_part_of_multimodal,
          spec.family.starts_with("qwen3_5") || spec.family == "qwen3_vl_moe" || spec.experts.count == 0};
}

Naming Naming::found_in(const TensorFiles& files, const Parameters& parameters) {
  Naming naming;
  naming.under_language_model = std::ranges::any_of(
      files.names(), [](const std::string& name) { return name.starts_with(kLanguageModelRoot); });
  for (const Parameter& parameter : parameters) {
    const std::string name = naming.file_name(parameter.name);
    if (!files.contains(name)) continue;
    if (name.ends_with(kExpertsDown)) naming.fused_experts = true;
    if (holds_experts(name) && parameter.kind != ParameterKind::kAdapter &&
        files.info(name).shape != parameter.shape &&
        files.info(name).shape == transposed_shape(parameter.shape))
      naming.transposed.insert(parameter.name);
    if (parameter.keeps_fp32 && files.info(name).dtype == at::kFloat) naming.in_fp32.insert(parameter.name);
  }
  return naming;
}

Naming Naming::from_json(const Json& saved) {
  return {saved.at("under_language_model"), saved.at("fused_experts"), saved.at("in_fp32"),
          member_or(saved, "transposed", std::set<std::string>())};
}

Json Naming::to_json() const {
  return {{"under_language_model", under_language_model},
          {"fused_experts", fused_experts},
          {"in_fp32", in_fp32},
          {"transposed", transposed}};
}

std::string Naming::file_name(const std::string& parameter) const {
  return under_language_model ? with_language_model_root(parameter) : parameter;
}

std::vector<StoredTensor> Naming::tensors_of(const ParameterSpec& parameter) const {
  const std::string name = file_name(parameter.name);
  const Region whole = Region::whole(parameter.shape);
  const bool is_gate_and_up = name.ends_with(kExpertsGateAndUp);
  if (transposed.contains(parameter.name)) return {{name, transposed_shape(parameter.shape), whole, true}};
  if (fused_experts || (!is_gate_and_up && !name.ends_with(kExpertsDown)))
    return {{name, parameter.shape, whole}};

  const auto projections = is_gate_and_up ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"};
  const int64_t rows = parameter.shape[1] / std::ssize(projections);
  std::vector<StoredTensor> tensors;
  for (int64_t expert = 0; expert < parameter.shape[0]; ++expert) {
    for (int64_t i = 0; i < std::ssize(projections); ++i) {
      tensors.push_back(
          {formatted("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, projections[i]),
           {rows, parameter.shape[2]},
           whole.narrowed(0, {expert, 1}).narrowed(1, {i * rows, rows})});
    }
  }
  return tensors;
}

}  // namespace onefold
