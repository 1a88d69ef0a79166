#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace onefold {

// An engine is the smallest block of ranks that is closed under tensor and expert parallelism.
enum class Axis : uint8_t { kData, kTensor, kPipeline, kExpert, kEngine, kContext };

// A rank's place among the ranks that differ from it along one axis.
struct Position {
  int64_t index = 0;
  int64_t size = 1;
};

// How a job's ranks divide a model. Ranks count along the tensor axis first, then context, data and pipeline.
// The experts lie over the same ranks as tensor x context x data.
struct Layout {
  bool operator==(const Layout&) const = default;

  // So many consecutive ranks share the tokens of a pass.
  int64_t token_ranks() const { return tensor * context; }
  int64_t data() const { return ranks / (token_ranks() * pipeline); }
  // Context ranks hold the same weights, as replicas do.
  bool has_shards_of(Layout other) const {
    other.context = context;
    return other == *this;
  }
  int64_t engine_ranks() const { return std::lcm(tensor, expert); }
  Position position(Axis axis, int64_t rank) const;
  // The ranks along `axis` through `rank`, ascending.
  std::vector<int64_t> peers(Axis axis, int64_t rank) const;
  // How many of `layers` each stage has. What does not divide goes to the earlier stages, since the last also
  // computes the head.
  std::vector<int64_t> stage_layers(int64_t layers) const;

  int64_t ranks = 1;
  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  int64_t context = 1;
  // 0 leaves the number open.
  int64_t first_stage_layers = 0;
  int64_t last_stage_layers = 0;
};

}  // namespace onefold
