#include "train/reference.h"

#include "device/backend.h"

namespace onefold {

Reference::Reference(ModelSpec spec, const WeightSource& weights, const Mesh& mesh, bool offloads,
                     ImageStores images)
    : spec_(std::move(spec)), mesh_(mesh), images_(std::move(images)) {
  const std::shared_ptr<Decoder> model = allocate();
  model->parameters().load(weights);
  if (!offloads) {
    resident_.model = model;
    return;
  }
  for (const Parameter& parameter : model->parameters()) {
    if (!parameter.is_held()) continue;
    const Tensor& shard = parameter.weight.value;
    offloaded_[parameter.name] =
        staging_for(backend().device(), shard.sizes(), shard.scalar_type()).copy_(shard);
  }
}

Reference::Reference(const Decoder& trained)
    : spec_(trained.spec()),
      mesh_(trained.mesh()),
      resident_{{std::shared_ptr<void>(), &trained}, {.use_adapters = false}} {}

std::shared_ptr<Decoder> Reference::allocate() const {
  return std::make_shared<Decoder>(spec_, std::nullopt, Trainable::kNothing, Placement{mesh_}, images_);
}

Reference::Loaded Reference::load() const {
  if (resident_.model) return resident_;
  backend().release_cached_memory();
  const std::shared_ptr<Decoder> model = allocate();
  for (const Parameter& parameter : model->parameters()) {
    if (parameter.is_held())
      parameter.weight.value.copy_(offloaded_.at(parameter.name), /*non_blocking=*/true);
  }
  return {model};
}

}  // namespace onefold
