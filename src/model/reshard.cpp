#include "model/reshard.h"

#include <map>

#include "device/backend.h"

namespace onefold {
namespace {

std::function<Region(int64_t)> regions_of(const Parameter& parameter, const Mesh& mesh,
                                          int64_t first_rank = 0) {
  return [&, first_rank](int64_t rank) {
    const bool is_within = rank >= first_rank && rank < first_rank + mesh.layout().ranks;
    return is_within ? parameter.region(mesh.layout(), rank - first_rank)
                     : Region::nothing_of(parameter.shape);
  };
}

std::vector<const Parameter*> chosen(const Parameters& parameters, std::optional<ParameterKind> kind) {
  std::vector<const Parameter*> result;
  for (const Parameter& parameter : parameters) {
    if (parameter.kind == kind.value_or(parameter.kind)) result.push_back(&parameter);
  }
  return result;
}

std::vector<Transfer> transfers_of(const PlacedModel& from, const PlacedModel& to,
                                   std::optional<ParameterKind> kind) {
  const auto targets = chosen(to.parameters, kind);
  std::vector<Transfer> transfers;
  for (auto next = targets.begin(); const Parameter* source : chosen(from.parameters, kind)) {
    if (next == targets.end() || (*next)->name != source->name)
      fail("the two models differ at {}", source->name);
    transfers.push_back({regions_of(*source, from.parameters.mesh(), from.first_rank),
                         regions_of(**next++, to.parameters.mesh(), to.first_rank),
                         source->dtype_in(backend().dtype())});
  }
  return transfers;
}

}  // namespace

Resharding::Resharding(const Group& group, const PlacedModel& from, const PlacedModel& to,
                       std::optional<ParameterKind> kind, int64_t bucket_bytes)
    : kind_(kind), plan_(group, transfers_of(from, to, kind), backend().device(), bucket_bytes) {}

void Resharding::run(const Parameters& from, const Parameters& to) const {
  const auto values_of = [&](const Parameters& parameters) {
    Tensors values;
    for (const Parameter* parameter : chosen(parameters, kind_)) values.push_back(parameter->weight.value);
    return values;
  };
  plan_.run(values_of(from), values_of(to));
}

WeightSource gathered_weights(const Parameters& parameters) {
  std::map<std::string, const Parameter*> by_name;
  for (const Parameter& parameter : parameters) by_name[parameter.name] = &parameter;
  return [by_name, &mesh = parameters.mesh()](const ParameterSpec& spec, const Region& region) {
    const Parameter& parameter = *by_name.at(spec.name);
    const DType dtype = parameter.dtype_in(backend().dtype());
    Tensor result =
        mesh.world().leads() ? at::empty(region.shape(), backend().options().dtype(dtype)) : Tensor();
    const auto wanted = [&](int64_t rank) { return rank == 0 ? region : Region::nothing_of(spec.shape); };
    Redistribution(mesh.all(), {{regions_of(parameter, mesh), wanted, dtype}}, backend().device())
        .run({parameter.weight.value}, {result});
    return result;
  };
}

}  // namespace onefold
