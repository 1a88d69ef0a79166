#include "rl/remote_sampler.h"

#include "base/log.h"
#include "base/stopwatch.h"

namespace onefold {

void RemoteSampler::start(std::span<const Draw> draws, const RolloutConfig& config) {
  if (queue_) queue_->add(draws, config);
}

void RemoteSampler::stream(std::span<const Draw> draws, const RolloutConfig& config,
                           int64_t /*weight_version*/, const Streaming& streaming, const Consume& consume) {
  start(draws, config);
  const int64_t chunks = std::min(streaming.chunks, std::ssize(draws));
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t first = chunk * std::ssize(draws) / chunks;
    const int64_t count = ((chunk + 1) * std::ssize(draws) / chunks) - first;
    Rollout rollout = trainers_.from_leader([&] {
      return queue_->take(streaming.in_order ? draws.subspan(first, count) : draws, config, count);
    });
    // A stop cuts the wait and the rewards short.
    trainers_.stop_together_if_requested();
    consume(std::move(rollout), chunk + 1 == chunks);
  }
}

Json RemoteSampler::publish(int64_t version) {
  const Stopwatch watch;
  if (queue_) queue_->order_all({.kind = Order::Kind::kTakeWeights, .version = version});
  publisher_.publish(version);
  if (publications_++ == 0)
    note("weights  version {} published and verified in {:.2f} s", version, watch.seconds());
  return {{"sync/version", version},
          {"sync/verified", true},
          {"perf/update_weights_time", watch.seconds()},
          {"perf/rollout_time", queue_ ? queue_->take_busy_seconds() : 0}};
}

// A publication that fails its check ends the job.
void RemoteSampler::close() {
  if (queue_) queue_->close();
  note("{0} of {0} publications verified", publications_);
}

}  // namespace onefold
