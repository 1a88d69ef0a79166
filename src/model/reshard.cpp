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

}  // namespace

void reshard(const Group& group, const PlacedModel& from, const PlacedModel& to,
             std::optional<ParameterKind> kind, int64_t bucket_bytes) {
  std::vector<Transfer> transfers;
  auto next = to.parameters.begin();
  for (const Parameter& source : from.parameters) {
    if (next == to.parameters.end() || next->name != source.name)
      fail("the two models differ at {}", source.name);
    const Parameter& target = *next++;
    if (source.kind != kind.value_or(source.kind)) continue;
    transfers.push_back({regions_of(source, from.parameters.mesh(), from.first_rank),
                         regions_of(target, to.parameters.mesh(), to.first_rank),
                         source.dtype_in(backend().dtype()), source.weight.value, target.weight.value});
  }
  redistribute(group, transfers, backend().device(), bucket_bytes);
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
    redistribute(mesh.all(), {{regions_of(parameter, mesh), wanted, dtype, parameter.weight.value, result}},
                 backend().device());
    return result;
  };
}

}  // namespace onefold
