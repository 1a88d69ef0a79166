#pragma once

#include <deque>
#include <string>

#include "ops/autograd.h"
#include "parallel/shard_layout.h"

namespace onefold {

enum class ParameterKind : uint8_t { kBase, kAdapter };
enum class Initializer : uint8_t { kNormal, kUniformByInputs, kOnes, kZeros };

// One tensor of a Hugging Face checkpoint or PEFT adapter. Loading and saving derive from this alone.
struct ParameterSpec {
  std::string name;
  Shape shape;  // of the whole tensor
  ShardLayout layout;
  Initializer initializer = Initializer::kNormal;
  ParameterKind kind = ParameterKind::kBase;
  // Ranks along these axes each compute a part of the gradient.
  std::vector<Axis> gradient_sums_over{Axis::kData};
};

struct Parameter : ParameterSpec {
  bool trainable() const { return weight.trainable(); }
  // Copies in place: the storage never moves, so whatever holds its address stays valid.
  void assign(const Tensor& shard) const;
  // Rounds the master into the weight that ops read.
  void publish_master() const;

  ops::Weight weight;  // this rank's shard
  Tensor master;       // fp32 for a trainable parameter; else, and in fp32 training, weight.value itself
};

enum class Trainable : uint8_t { kNothing, kBase, kAdapters };

struct Placement {
  Mesh mesh;
  bool shapes_only = false;  // allocate nothing, for planning
};

// Allocates a model's parameters and lists them.
class Parameters {
 public:
  Parameters(const Placement& placement, Trainable trainable);

  // One tensor that stacks the rows of `parts`, so that a single product computes them all. Each part stays a
  // parameter of its own, a view of its rows: nothing else needs to know what was fused.
  ops::Weight add(const std::vector<ParameterSpec>& parts);
  ops::Weight add(const ParameterSpec& spec) { return add(std::vector{spec}); }

  const Mesh& mesh() const { return mesh_; }
  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }
  std::vector<const Parameter*> of_kind(ParameterKind kind) const;
  std::vector<const Parameter*> trainable() const;
  const Parameter& at(const std::string& name) const;

  // Gives the parameter this rank's shard of `whole`.
  void load(const Parameter& parameter, const Tensor& whole) const;
  // Draws whole tensors, by name, so the values do not depend on the layout.
  void initialize(ParameterKind kind, int64_t seed, double normal_deviation) const;

 private:
  Mesh mesh_;
  at::TensorOptions options_;
  Trainable trainable_;
  std::deque<Parameter> parameters_;
};

}  // namespace onefold
