#include "model/reshard.h"

#include <map>

#include "device/backend.h"

namespace onefold {
namespace {

std::function<Region(int64_t)> regions_of(const Parameter& parameter, const Mesh& mesh) {
  return [&](int64_t rank) { return parameter.region(mesh.layout(), rank); };
}

}  // namespace

void reshard(const Parameters& from, const Parameters& to, int64_t bucket_bytes) {
  std::vector<Transfer> transfers;
  auto target = to.begin();
  for (const Parameter& source : from) {
    if (target == to.end() || target->name != source.name) fail("the two models differ at {}", source.name);
    transfers.push_back({regions_of(source, from.mesh()), regions_of(*target, to.mesh()),
                         source.dtype_in(backend().dtype()), source.weight.value, target->weight.value});
    ++target;
  }
  redistribute(from.mesh().all(), transfers, backend().device(), bucket_bytes);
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
