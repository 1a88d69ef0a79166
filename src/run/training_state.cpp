#include "run/training_state.h"

namespace onefold {
namespace {

constexpr const char* kWeights = "weights/";
constexpr const char* kBuffers = "buffers/";
constexpr const char* kFirstMoment = "first_moment/";
constexpr const char* kSecondMoment = "second_moment/";

WeightSource source_of(const Checkpoint& checkpoint, const char* prefix) {
  return [&checkpoint, prefix](const ParameterSpec& parameter, const Region& region) {
    return checkpoint.read((parameter.kind == ParameterKind::kBuffer ? kBuffers : prefix) + parameter.name,
                           region);
  };
}

int64_t count_saved(const Checkpoint& checkpoint, const char* prefix) {
  return std::ranges::count_if(checkpoint.names(),
                               [&](const std::string& name) { return name.starts_with(prefix); });
}

}  // namespace

std::vector<StateTensor> state_tensors(const Optimizer& optimizer, bool with_moments) {
  std::vector<StateTensor> tensors;
  for (const Optimizer::Slot& slot : optimizer.slots()) {
    const Parameter& parameter = *slot.portion->parameter;
    const auto add = [&](const char* prefix, const Tensor& values) {
      tensors.push_back({prefix + parameter.name, parameter.shape, slot.portion->region, values});
    };
    add(kWeights, slot.master);
    if (!with_moments) continue;
    add(kFirstMoment, slot.first_moment);
    add(kSecondMoment, slot.second_moment);
  }
  return tensors;
}

std::vector<StateTensor> buffer_tensors(const Parameters& parameters) {
  const Mesh& mesh = parameters.mesh();
  std::vector<StateTensor> tensors;
  for (const Parameter* buffer : parameters.of_kind(ParameterKind::kBuffer)) {
    if (buffer->is_held() &&
        buffer->layout.holders(buffer->shape, mesh.layout(), mesh.rank()).front() == mesh.rank())
      tensors.push_back(
          {kBuffers + buffer->name, buffer->shape, parameters.shard_of(*buffer), buffer->weight.value});
  }
  return tensors;
}

void restore_buffers(const Checkpoint& checkpoint, const Parameters& parameters) {
  for (const Parameter* buffer : parameters.of_kind(ParameterKind::kBuffer)) {
    // A run may be resumed with images in its validation set alone, and its frozen tower is then the model's.
    if (buffer->is_held() && (!is_of_vision(buffer->name) || checkpoint.contains(kBuffers + buffer->name)))
      fill_from(source_of(checkpoint, kBuffers), *buffer, parameters.shard_of(*buffer), buffer->weight.value);
  }
}

WeightSource saved_weights(const Checkpoint& checkpoint, const Parameters& parameters, ParameterKind kind) {
  const std::vector<const Parameter*> trained = parameters.of_kind(kind);
  for (const Parameter* parameter : trained) {
    const std::string name = kWeights + parameter->name;
    if (!checkpoint.contains(name) || checkpoint.shape(name) != parameter->shape) {
      refuse("{} has no {} of shape {}; pass the --model that the run started with",
             checkpoint.folder().string(), parameter->name, shape_text(parameter->shape));
    }
  }
  if (const int64_t saved = count_saved(checkpoint, kWeights); saved != std::ssize(trained)) {
    refuse("{} holds {} trained tensors and the model has {}; pass the --model that the run started with",
           checkpoint.folder().string(), saved, trained.size());
  }
  return source_of(checkpoint, kWeights);
}

bool restore_moments(const Checkpoint& checkpoint, const Optimizer& optimizer) {
  if (count_saved(checkpoint, kFirstMoment) == 0) return false;
  for (const auto& [portion, master, first_moment, second_moment] : optimizer.slots()) {
    fill_from(source_of(checkpoint, kFirstMoment), *portion->parameter, portion->region, first_moment);
    fill_from(source_of(checkpoint, kSecondMoment), *portion->parameter, portion->region, second_moment);
  }
  return true;
}

}  // namespace onefold
