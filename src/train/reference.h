#pragma once

#include "model/decoder.h"

namespace onefold {

// A frozen model on the trainer's ranks, sharded as the trainer is: the reference of a KL term, a
// teacher, or a reward model.
class Reference {
 public:
  // On the device for as long as this lives.
  struct Loaded {
    std::shared_ptr<const Decoder> model;
    ForwardOptions options;
  };

  // With weights of its own. If it `offloads`, they are in host memory between uses.
  Reference(ModelSpec spec, const WeightSource& weights, const Mesh& mesh, bool offloads,
            ImageStores images = {});
  // For LoRA, where the base without its adapter is frozen. Takes no memory.
  explicit Reference(const Decoder& trained);

  const ModelSpec& spec() const { return spec_; }
  const Mesh& mesh() const { return mesh_; }
  Loaded load() const;

 private:
  std::shared_ptr<Decoder> allocate() const;

  ModelSpec spec_;
  const Mesh& mesh_;
  ImageStores images_;
  Loaded resident_;
  std::map<std::string, Tensor> offloaded_;  // this rank's shards
};

}  // namespace onefold
