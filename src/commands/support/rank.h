#pragma once

#include "commands/support/device_options.h"
#include "commands/support/model_source.h"
#include "parallel/world.h"

namespace onefold {

// The job needs several ranks and this process is none of them. It is to start them, with the same arguments.
struct LaunchRequested : std::runtime_error {
  explicit LaunchRequested(const Json& request) : std::runtime_error(to_text(request)) {}
};

// This process as one of a job's ranks: its device, and its connections to the others.
class Rank {
 public:
  // `settings` are settled, but for `dtype`. Throws LaunchRequested, or refuses ranks whose options or
  // model files differ. Qualifies an accelerator's kernels.
  Rank(DeviceOptions& settings, const ModelSource& source, const Options& options, Host& host);

  // For a command that loads no model, and qualifies the kernels itself.
  Rank(DeviceOptions& settings, const ModelSpec& spec, const Options& options, Host& host);

  const World& world() const { return world_; }
  // The least memory of any rank, so that all choose the same sizes.
  const DeviceProfile& device() const { return device_; }

 private:
  BackendScope backend_;
  World world_;
  DeviceProfile device_;
};

}  // namespace onefold
