#include "model/parameter.h"

#include <cmath>

#include <ATen/CPUGeneratorImpl.h>

#include "base/random.h"
#include "base/stop_signal.h"
#include "device/backend.h"

namespace onefold {
namespace {

Tensor initial_value(const ParameterSpec& spec, RandomKey key, double normal_deviation) {
  const Tensor whole = at::empty(spec.shape, at::kFloat);
  const at::Generator generator = at::detail::createCPUGenerator(key.bits());
  if (spec.initializer == Initializer::kNormal) return whole.normal_(0, normal_deviation, generator);
  if (spec.initializer == Initializer::kLogOfDecayRate) return whole.uniform_(0.01, 16, generator).log_();
  if (spec.initializer == Initializer::kUniformByInputs) {
    const double bound = 1 / std::sqrt(static_cast<double>(spec.shape.back()));
    return whole.uniform_(-bound, bound, generator);
  }
  return whole.fill_(spec.initializer == Initializer::kOnes ? 1 : 0);
}

}  // namespace

void fill_from(const WeightSource& source, const ParameterSpec& parameter, const Region& region,
               const Tensor& destination) {
  if (region.size() == 0) return;
  const int64_t rows = region.shape()[0];
  for_each_row_range(rows, region.size() / rows, [&](Slice part) {
    throw_if_stop_requested();
    destination.narrow(0, part.start, part.length).copy_(source(parameter, region.narrowed(0, part)));
  });
}

WeightSource random_weights(int64_t seed, double normal_deviation) {
  // A tensor is asked for part by part, so the latest one is kept.
  return
      [=, name = std::string(), whole = Tensor()](const ParameterSpec& spec, const Region& region) mutable {
        if (std::exchange(name, spec.name) != spec.name) {
          whole.reset();
          whole = initial_value(spec, RandomKey(seed) / "weights" / name, normal_deviation);
        }
        return region_of(whole, region);
      };
}

void Parameters::begin_layer(int64_t layer, std::vector<int64_t> stages) {
  layer_ = layer;
  stages_ = std::move(stages);
}

Region Parameters::shard_of(const ParameterSpec& spec) const {
  return spec.layout.region_in_stage(spec.shape, mesh().layout(), mesh().rank());
}

ops::Weight Parameters::add(const std::vector<ParameterSpec>& parts) {
  const ParameterKind kind =
      is_frozen_ && parts.front().kind == ParameterKind::kBase ? ParameterKind::kBuffer : parts.front().kind;
  const bool is_trained =
      kind != ParameterKind::kBuffer &&
      trainable_ == (kind == ParameterKind::kBase ? Trainable::kBase : Trainable::kAdapters);
  ops::Weight fused;
  if (placement_.lender != nullptr) {
    fused.value = placement_.lender->storage_.at(storage_.size());
  } else if (!placement_.shapes_only && std::ranges::count(stages_, mesh()[Axis::kPipeline].rank()) > 0) {
    Shape shape = shard_of(parts.front()).shape();
    for (size_t i = 1; i < parts.size(); ++i) shape[0] += shard_of(parts[i]).shape()[0];
    fused.value = at::empty(shape, backend().options().dtype(parts.front().dtype_in(backend().dtype())));
    if (is_trained) fused.gradient = fused.value.new_zeros(shape, at::kFloat);
  }
  storage_.push_back(fused.value);

  int64_t row = 0;
  for (const ParameterSpec& part : parts) {
    const int64_t rows = shard_of(part).shape()[0];
    const auto own_rows = [&](const Tensor& all) { return all.defined() ? all.narrow(0, row, rows) : all; };
    parameters_.push_back({part, layer_, is_trained, {own_rows(fused.value), own_rows(fused.gradient)}});
    parameters_.back().kind = kind;
    parameters_.back().layout.stages = stages_;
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

std::vector<const Parameter*> Parameters::trained_here() const {
  std::vector<const Parameter*> result;
  for (const Parameter& parameter : parameters_) {
    if (parameter.weight.trainable()) result.push_back(&parameter);
  }
  return result;
}

void Parameters::load(const WeightSource& source) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.is_held()) fill_from(source, parameter, shard_of(parameter), parameter.weight.value);
  }
}

}  // namespace onefold
