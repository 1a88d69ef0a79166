#pragma once

#include <optional>

#include "model/lora.h"
#include "model/parameter.h"
#include "ops/linear.h"

namespace onefold {

// One nn.Linear of a Hugging Face model.
struct Projection {
  std::string module;
  int64_t outputs;
  int64_t inputs;
  ShardLayout layout;
  bool has_bias = false;
};

// How adapters take part in one forward pass.
struct AdapterUse {
  bool enabled = true;
  Tensor dropout_keys;
};

// Projections of one input, computed as one product, each with its own adapter if LoRA targets it.
class Linear {
 public:
  Linear(Parameters& parameters, const std::vector<Projection>& projections,
         const std::optional<LoraSpec>& lora);

  // [tokens, own inputs] -> [tokens, sum of the widths]. Where the inputs are divided, it is this rank's term
  // of a sum.
  Tensor operator()(const Tensor& input, const AdapterUse& use) const;

  // For a layer that applies the weight in another way.
  const Tensor& weight() const { return weight_.value; }
  std::vector<ops::LowRankUpdate> updates(const AdapterUse& use) const;

  // Of each projection's output, on this rank.
  const Shape& widths() const { return widths_; }

 private:
  struct Adapter {
    ops::LowRankUpdate update;
    int32_t dropout_stream;
  };

  ops::Weight weight_;
  ops::Weight bias_;
  Shape widths_;
  std::vector<Adapter> adapters_;
};

}  // namespace onefold
