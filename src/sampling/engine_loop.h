#pragma once

#include <algorithm>
#include <functional>

#include "sampling/engine_messages.h"

namespace onefold {

struct EngineLoop {
  // The leader's: is given every replica's report, and returns the next orders. It may wait if all are idle.
  std::function<Orders(std::vector<EngineReport> reports)> exchange;
  // Whether orders may come while the engines work. If not, the replicas meet again only when all are done.
  bool is_interactive = false;
  int64_t weight_version = 0;
  // Is told how many answers this replica has finished.
  std::function<void(int64_t)> progress;
};

// Steps the engines of all ranks, between the leader's orders and until it orders the end.
void run_engines(const Mesh& mesh, RolloutEngine& engine, const EngineLoop& loop);

inline bool are_all_idle(const std::vector<EngineReport>& reports) {
  return std::ranges::all_of(reports, &EngineReport::is_idle);
}

}  // namespace onefold
