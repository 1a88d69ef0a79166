#pragma once

#include <map>

#include "device/graph.h"
#include "model/decoder.h"
#include "rollout/step_buffers.h"

namespace onefold {

// What fixes the launches of a decode step. It is the same on every rank of an engine.
struct StepShape {
  auto operator<=>(const StepShape&) const = default;

  int64_t rows = 0;
  DrawNeeds needs;
};

// Runs steps on the device. Each call returns once its step is launched, and the tokens that it draws stay
// there for the next. At most two steps may be under way.
class Runner {
 public:
  Runner(const Decoder& model, const SchedulerLimits& limits, bool records_routes);

  // With graphs a step is padded to one of few sizes, each of which has its own graph.
  static int64_t padded_rows(int64_t rows, int64_t most_rows, int64_t tensor_ranks);

  const KvCache& cache() const { return cache_; }

  // When the tower's weights may have changed.
  void forget_images() { image_features_ = {}; }

  // -> the hidden states of the chunks' tokens. Without chunks it only lends its experts to other replicas.
  Tensor prefill(std::span<const StepPlan::Chunk> chunks);
  // The next token of each sequence, from its row of `hidden`.
  StepResults draw(std::span<Sequence* const> sequences, const Tensor& hidden, const DrawNeeds& needs);
  // Computes each sequence's last token and draws its next. The shape has at least as many rows.
  StepResults decode(std::span<Sequence* const> sequences, StepShape shape);

 private:
  void draw_rows(const Tensor& hidden, const DrawRules& rules) const;
  void run_decode(const StepShape& shape, const std::vector<PagedLayout>& gathered) const;
  std::vector<PagedLayout> gathered_layouts(std::span<Sequence* const> sequences, int64_t rows) const;
  std::vector<Shape> lengths_for_replay() const;
  void capture(const StepShape& shape);

  const Decoder& model_;
  bool records_routes_;
  int64_t most_rows_;
  KvCache cache_;
  bool decodes_in_place_;
  ops::EngineRows engine_rows_;
  FeatureCache image_features_;  // for an image that spans several chunks
  StepInputs inputs_;
  StepOutputs outputs_;
  std::unique_ptr<GraphPool> graph_pool_;  // none without graphs
  std::map<StepShape, std::unique_ptr<Graph>> graphs_;
};

}  // namespace onefold
