#include "run/base_model.h"

#include <c10/util/accumulate.h>

#include "base/hash.h"

namespace onefold {
namespace {

std::string digest_of_values(const Parameter& parameter, const WeightSource& weights) {
  Checksum checksum;
  const int64_t rows = parameter.shape[0];
  for_each_row_range(rows, c10::multiply_integers(parameter.shape) / rows, [&](Slice part) {
    const Tensor values = weights(parameter, Region::whole(parameter.shape).narrowed(0, part))
                              .to(at::kCPU, at::kFloat)
                              .contiguous();
    checksum.add({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  });
  return parameter.name + checksum.hex();
}

// All that checkpoint format 2 recorded: the first row of each weight, rounded to bf16.
std::string first_rows_digest(const Parameters& parameters, const WeightSource& weights) {
  Checksum checksum;
  for (const Parameter* parameter : parameters.of_kind(ParameterKind::kBase)) {
    Region row = Region::whole(parameter->shape).narrowed(0, {0, 1});
    if (parameter->shape.size() > 2) row = row.narrowed(1, {0, 1});
    checksum.add(bytes_of(to_vector<float>(weights(*parameter, row).to(at::kBFloat16))));
  }
  return checksum.hex();
}

ModelSpec maths_of(const Json& config) {
  ModelSpec spec = ModelSpec::from_config(config, "the saved config");
  spec.max_positions = 0;
  spec.prediction_layers = 0;
  spec.initializer_range = 0;
  spec.is_part_of_multimodal = false;
  return spec;
}

}  // namespace

std::string base_digest(ModelSource& source, const Decoder& model) {
  const World& world = model.mesh().world();
  const WeightSource weights = source.base_weights_for(model);
  std::vector<const Parameter*> parameters = model.parameters().of_kind(ParameterKind::kBase);
  std::ranges::copy(model.parameters().of_kind(ParameterKind::kBuffer), std::back_inserter(parameters));
  // An adapter is merged whether or not a job has loaded the tower.
  std::erase_if(parameters, [](const Parameter* parameter) { return is_of_vision(parameter->name); });
  std::vector<std::string> digests;
  for (int64_t i = world.rank(); i < std::ssize(parameters); i += world.size())
    digests.push_back(digest_of_values(*parameters[i], weights));
  digests = world.to_leader(std::move(digests));
  return world.from_leader([&] {
    std::ranges::sort(digests);
    // Without LoRA, --adapter is merged into the base.
    if (!model.lora()) digests.push_back(source.adapter_digest());
    return Checksum().add(joined(digests, "")).hex();
  });
}

bool is_of_base(const Json& state, const std::string& digest, ModelSource& source, const Decoder& model) {
  if (state.contains("base_weights"))
    return state["base_weights"] == first_rows_digest(model.parameters(), source.weights_for(model));
  // A run that had no use for its base has recorded none.
  const auto recorded = member_or<std::string>(state, "base_digest", "");
  return recorded.empty() || recorded == digest;
}

std::string change_of_architecture(const Json& then, const Json& now) {
  if (maths_of(then) == maths_of(now)) return "";
  std::vector<std::string> changes;
  for (const Json& change : Json::diff(then, now)) {
    const std::string path = change["path"];
    const bool is_descriptive =
        path.ends_with("dtype") || path.ends_with("_version") || path.ends_with("_name_or_path");
    if (!is_descriptive && changes.size() < 5) changes.push_back(replaced(path.substr(1), "/", "."));
  }
  return joined(changes, ", ");
}

}  // namespace onefold
