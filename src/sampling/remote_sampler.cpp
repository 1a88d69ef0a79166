#include "sampling/remote_sampler.h"

#include "base/log.h"
#include "base/stopwatch.h"

namespace onefold {

void RemoteSampler::start(std::span<const Draw> draws, const RolloutConfig& config) {
  if (queue_) queue_->add(draws, config);
}

Rollout RemoteSampler::take(std::span<const Draw> draws, const RolloutConfig& config,
                            int64_t /*weight_version*/, int64_t count) {
  Rollout rollout = with_outlines(trainers_, [&] { return queue_->take(draws, config, count); });
  // A stop cuts the wait and the rewards short.
  trainers_.stop_together_if_requested();
  return rollout;
}

Json RemoteSampler::publish(int64_t version) {
  const Stopwatch watch;
  if (queue_) queue_->order_all({.kind = Order::Kind::kTakeWeights, .version = version});
  publisher_.publish(version);
  if (publications_++ == 0)
    detail("weights  version {} published and verified in {:.2f} s", version, watch.seconds());
  return {{"perf/update_weights_time", watch.seconds()},
          {"perf/rollout_time", queue_ ? queue_->take_busy_seconds() : 0}};
}

// A publication that fails its check ends the job.
void RemoteSampler::close() {
  if (queue_) queue_->close();
  note("{0} of {0} publications verified", publications_);
}

}  // namespace onefold
