#include "commands/support/training_state.h"

#include "base/hash.h"

namespace onefold {
namespace {

constexpr const char* kWeights = "weights/";
constexpr const char* kFirstMoment = "first_moment/";
constexpr const char* kSecondMoment = "second_moment/";

Tensor read_whole(const Checkpoint& checkpoint, const char* prefix, const Parameter& parameter) {
  const std::string name = prefix + parameter.name;
  if (!checkpoint.contains(name) || checkpoint.shape(name) != parameter.shape) {
    refuse("{} has no {} of shape {}; pass the --model that the run started with",
           checkpoint.folder().string(), parameter.name, shape_text(parameter.shape));
  }
  return checkpoint.read(name);
}

}  // namespace

std::vector<StateTensor> state_tensors(const Optimizer& optimizer, bool with_moments) {
  std::vector<StateTensor> tensors;
  for (const Optimizer::Slot& slot : optimizer.slots()) {
    const auto add = [&](const char* prefix, const Tensor& shard) {
      tensors.push_back(
          {prefix + slot.parameter->name, slot.parameter->shape, slot.parameter->layout, shard});
    };
    add(kWeights, slot.parameter->master);
    if (!with_moments) continue;
    add(kFirstMoment, slot.first_moment);
    add(kSecondMoment, slot.second_moment);
  }
  return tensors;
}

std::string base_fingerprint(const Parameters& parameters) {
  Checksum checksum;
  for (const Parameter* parameter : parameters.of_kind(ParameterKind::kBase)) {
    checksum.add(bytes_of(to_vector<float>(parameter->master[0].to(at::kBFloat16))));
  }
  return checksum.hex();
}

void restore_weights(const Checkpoint& checkpoint, const Parameters& parameters, ParameterKind kind) {
  const std::vector<const Parameter*> trained = parameters.of_kind(kind);
  for (const Parameter* parameter : trained)
    parameters.load(*parameter, read_whole(checkpoint, kWeights, *parameter));
  const int64_t saved = std::ranges::count_if(
      checkpoint.names(), [](const std::string& name) { return name.starts_with(kWeights); });
  if (saved != std::ssize(trained)) {
    refuse("{} holds {} trained tensors and the model has {}; pass the --model that the run started with",
           checkpoint.folder().string(), saved, trained.size());
  }
}

bool restore_moments(const Checkpoint& checkpoint, const Optimizer& optimizer, const Mesh& mesh) {
  if (!checkpoint.contains(kFirstMoment + optimizer.slots().front().parameter->name)) return false;
  for (const auto& [parameter, first_moment, second_moment] : optimizer.slots()) {
    first_moment.copy_(parameter->layout.shard_of(read_whole(checkpoint, kFirstMoment, *parameter), mesh));
    second_moment.copy_(parameter->layout.shard_of(read_whole(checkpoint, kSecondMoment, *parameter), mesh));
  }
  return true;
}

}  // namespace onefold
