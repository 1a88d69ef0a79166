#pragma once

#include <deque>
#include <string>

#include "ops/autograd.h"
#include "parallel/mesh.h"
#include "parallel/shard_layout.h"

namespace onefold {

// A buffer belongs to the base, and is never trained.
enum class ParameterKind : uint8_t { kBase, kAdapter, kBuffer };
enum class Initializer : uint8_t { kNormal, kUniformByInputs, kOnes, kZeros, kLogOfDecayRate };

// One tensor of a Hugging Face model or PEFT adapter. Loading, saving, resharding and the sum of gradients
// derive from this alone.
struct ParameterSpec {
  Region region(const Layout& ranks, int64_t rank) const { return layout.region(shape, ranks, rank); }
  DType dtype_in(DType of_model) const { return keeps_fp32 ? at::kFloat : of_model; }

  std::string name;
  Shape shape;  // of the whole tensor
  ShardLayout layout;
  Initializer initializer = Initializer::kNormal;
  ParameterKind kind = ParameterKind::kBase;
  bool keeps_fp32 = false;
  bool is_adaptable = false;  // by LoRA
};

// Ranks that hold the same shard apply it to different tokens or heads, so each finds a part of its gradient.
struct Parameter : ParameterSpec {
  bool is_held() const { return weight.value.defined(); }

  // -1 before the first layer, and the number of layers after the last.
  int64_t layer = 0;
  bool is_trained = false;
  // This rank's shard, if it has one. The storage never moves, so whatever holds its address stays valid.
  ops::Weight weight;
};

// Gives any region of any parameter, on any device and in any floating-point dtype.
using WeightSource = std::function<Tensor(const ParameterSpec&, const Region&)>;

// Reads a bounded part at a time.
void fill_from(const WeightSource& source, const ParameterSpec& parameter, const Region& region,
               const Tensor& destination);

// Draws whole tensors, by name, so the values do not depend on the layout.
WeightSource random_weights(int64_t seed, double normal_deviation);

enum class Trainable : uint8_t { kNothing, kBase, kAdapters };

class Parameters;

struct Placement {
  Mesh mesh;
  bool shapes_only = false;  // allocate nothing, and need no backend
  // The same model under a layout with the same shards, whose storage this one uses.
  const Parameters* lender = nullptr;
};

// Lists every parameter of a model, also those of other pipeline stages, and allocates this rank's shards.
class Parameters {
 public:
  Parameters(Placement placement, Trainable trainable)
      : placement_(std::move(placement)), trainable_(trainable) {}

  // What is added from now on belongs to this layer, on these pipeline stages.
  void begin_layer(int64_t layer, std::vector<int64_t> stages);
  // Until further notice, what is added to the base is a buffer.
  void freeze(bool is_frozen) { is_frozen_ = is_frozen; }
  // One tensor that stacks the rows of `parts`, so that a single product computes them all. Each part stays a
  // parameter of its own, a view of its rows: nothing else needs to know what was fused.
  ops::Weight add(const std::vector<ParameterSpec>& parts);
  ops::Weight add(const ParameterSpec& spec) { return add(std::vector{spec}); }

  const Mesh& mesh() const { return placement_.mesh; }
  // What this rank holds of the tensor, or would in the tensor's stage.
  Region shard_of(const ParameterSpec& spec) const;

  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }
  std::vector<const Parameter*> of_kind(ParameterKind kind) const;
  // Those of which this rank holds a shard.
  std::vector<const Parameter*> trained_here() const;

  void load(const WeightSource& source) const;

 private:
  Placement placement_;
  Trainable trainable_;
  bool is_frozen_ = false;
  int64_t layer_ = 0;
  std::vector<int64_t> stages_{0};
  std::deque<Parameter> parameters_;
  Tensors storage_;  // one for each call of add()
};

}  // namespace onefold
