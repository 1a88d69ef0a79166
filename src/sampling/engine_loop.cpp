#include "sampling/engine_loop.h"

#include "base/stop_signal.h"

namespace onefold {
namespace {

// Few enough for no turn to wait long, and enough for one replica's prefill not to hold up the others.
constexpr int64_t kStepsBetweenExchanges = 4;

enum class EngineVote : uint8_t { kIdle, kBusy, kStop };

// The ranks of an engine step together while any of them has work.
EngineVote vote(const RolloutEngine& engine, const Group& ranks, bool may_stop) {
  throw_if_stop_requested();
  EngineVote own = engine.idle() ? EngineVote::kIdle : EngineVote::kBusy;
  if (may_stop && requested_stop() != 0) own = EngineVote::kStop;
  return static_cast<EngineVote>(
      ranks.max(to_tensor(Shape{static_cast<int64_t>(own)}, at::kCPU)).item<int64_t>());
}

}  // namespace

void run_engines(const Mesh& mesh, RolloutEngine& engine, const EngineLoop& loop) {
  const World& world = mesh.world();
  int64_t steps = world.size() > 1 ? kStepsBetweenExchanges : 1;
  if (!loop.is_interactive) steps = std::numeric_limits<int64_t>::max();
  int64_t finished = 0;
  for (EngineReport report;;) {
    report.tokens = engine.take_tokens();
    report.is_idle = engine.idle();
    std::vector<EngineReport> reports;
    if (mesh[Axis::kTensor].is_first()) reports.push_back(std::move(report));
    reports = world.to_leader(std::move(reports));
    for (const Order& order : world.from_leader([&] { return loop.exchange(std::move(reports)); })) {
      if (order.kind == Order::Kind::kEnd) return;
      if (order.replica == mesh[Axis::kData].rank()) order.apply_to(engine);
    }

    report = {};
    for (int64_t step = 0; step < steps; ++step) {
      if (vote(engine, mesh.engine_on_host(), /*may_stop=*/step > 0) != EngineVote::kBusy) break;
      for (Trajectory& answer : engine.step(loop.weight_version)) {
        report.finished.push_back(std::move(answer));
        if (loop.progress) loop.progress(++finished);
      }
    }
  }
}

}  // namespace onefold
