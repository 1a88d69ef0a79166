#include "model/parameter.h"

#include <cmath>

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "base/random.h"
#include "device/backend.h"

namespace onefold {
namespace {

Tensor initial_value(const ParameterSpec& spec, RandomKey key, double normal_deviation) {
  const Tensor whole = at::empty(spec.shape, at::kFloat);
  const at::Generator generator = at::detail::createCPUGenerator(key.bits());
  if (spec.initializer == Initializer::kNormal) return whole.normal_(0, normal_deviation, generator);
  if (spec.initializer == Initializer::kUniformByInputs) {
    const double bound = 1 / std::sqrt(static_cast<double>(spec.shape.back()));
    return whole.uniform_(-bound, bound, generator);
  }
  return whole.fill_(spec.initializer == Initializer::kOnes ? 1 : 0);
}

}  // namespace

void Parameter::assign(const Tensor& shard) const {
  master.copy_(shard);
  publish_master();
}

void Parameter::publish_master() const {
  if (!master.is_same(weight.value)) weight.value.copy_(master);
}

Parameters::Parameters(const Placement& placement, Trainable trainable)
    : mesh_(placement.mesh),
      options_(placement.shapes_only ? backend().options().device(at::kMeta) : backend().options()),
      trainable_(trainable) {}

ops::Weight Parameters::add(const std::vector<ParameterSpec>& parts) {
  const auto shard_shape = [&](const ParameterSpec& part) {
    return part.layout.shard_shape(part.shape, mesh_);
  };
  Shape shape = shard_shape(parts.front());
  for (size_t i = 1; i < parts.size(); ++i) shape[0] += shard_shape(parts[i])[0];

  ops::Weight fused{at::empty(shape, options_)};
  const bool is_base = parts.front().kind == ParameterKind::kBase;
  if (trainable_ == (is_base ? Trainable::kBase : Trainable::kAdapters)) {
    fused.gradient = fused.value.new_zeros(shape, at::kFloat);
  }
  int64_t row = 0;
  for (const ParameterSpec& part : parts) {
    const int64_t rows = shard_shape(part)[0];
    const Tensor value = fused.value.narrow(0, row, rows);
    if (fused.trainable()) {
      parameters_.push_back({part, {value, fused.gradient.narrow(0, row, rows)}, value.to(at::kFloat)});
    } else {
      parameters_.push_back({part, {value}, value});
    }
    row += rows;
  }
  return fused;
}

std::vector<const Parameter*> Parameters::of_kind(ParameterKind kind) const {
  std::vector<const Parameter*> result;
  for (const Parameter& parameter : parameters_) {
    if (parameter.kind == kind) result.push_back(&parameter);
  }
  return result;
}

std::vector<const Parameter*> Parameters::trainable() const {
  if (trainable_ == Trainable::kNothing) return {};
  return of_kind(trainable_ == Trainable::kBase ? ParameterKind::kBase : ParameterKind::kAdapter);
}

const Parameter& Parameters::at(const std::string& name) const {
  const auto found = std::ranges::find(parameters_, name, &Parameter::name);
  if (found == parameters_.end()) fail("the model has no parameter {}", name);
  return *found;
}

void Parameters::load(const Parameter& parameter, const Tensor& whole) const {
  parameter.assign(parameter.layout.shard_of(whole, mesh_));
}

void Parameters::initialize(ParameterKind kind, int64_t seed, double normal_deviation) const {
  for (const Parameter* parameter : of_kind(kind)) {
    load(*parameter,
         initial_value(*parameter, RandomKey(seed) / "weights" / parameter->name, normal_deviation));
  }
}

}  // namespace onefold
