#pragma once

#include "rollout/engine.h"

namespace onefold {

// From the leader to the engines, which follow them in order.
struct Order {
  enum class Kind : uint8_t { kSample, kAbort, kGoOn, kTakeWeights, kEnd };

  static auto fields(auto& self) { return std::tie(self.kind, self.replica, self.request, self.version); }
  // For the first two kinds, on the ranks of that replica.
  void apply_to(RolloutEngine& engine) const {
    if (kind == Kind::kSample) engine.add(request);
    if (kind == Kind::kAbort) engine.abort(request.id);
  }

  Kind kind = Kind::kSample;
  int64_t replica = 0;  // among all that sample
  GroupRequest request;
  int64_t version = 0;
};

using Orders = std::vector<Order>;

// And back.
struct EngineReport {
  static auto fields(auto& self) {
    return std::tie(self.finished, self.tokens, self.busy_seconds, self.is_idle);
  }

  std::vector<Trajectory> finished;
  std::vector<DrawnToken> tokens;
  double busy_seconds = 0;  // since the last report
  bool is_idle = true;
};

}  // namespace onefold
