#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace onefold {

// An engine is the smallest block of ranks that is closed under tensor and expert parallelism.
enum class Axis : uint8_t { kData, kTensor, kPipeline, kExpert, kEngine };

// A rank's place among the ranks that differ from it along one axis.
struct Position {
  int64_t index = 0;
  int64_t size = 1;
};

// How a job's ranks divide a model. Ranks count along the tensor axis first, then data, then pipeline. The
// experts lie over the same ranks as tensor x data.
struct Layout {
  bool operator==(const Layout&) const = default;

  int64_t data() const { return ranks / (tensor * pipeline); }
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
  // 0 leaves the number open.
  int64_t first_stage_layers = 0;
  int64_t last_stage_layers = 0;
};

}  // namespace onefold
