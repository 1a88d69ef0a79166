#pragma once

#include "host/host.h"
#include "parallel/world.h"
#include "plan/job_plan.h"
#include "run/model_source.h"
#include "run/ranks.h"

namespace onefold {

// Refuses a job whose state does not fit this host's devices or, if it is offloaded, the host's memory.
void check_fits(const JobRequest& request, const Ranks& ranks);

// Every rank makes the call.
void check_same_files(const World& world, const ModelSource& source);

// True if the job needs ranks and this process is none of them. The command must then return, and the host
// runs it again on each rank. Refuses a host that lacks the devices.
bool hand_over_to_launcher(const Ranks& ranks, const ModelSpec& spec, const CommandLine& line,
                           Cluster& cluster);

// This process as one of a job's ranks: its device, and its connections to the others.
class Rank {
 public:
  // Refuses ranks whose options or model files differ. Qualifies an accelerator's kernels, at each model's
  // sizes.
  Rank(const Ranks& ranks, const ModelSource& source, const CommandLine& line, Host& host,
       std::span<const Workload::Frozen> frozen = {});
  // For a command that loads no model, and qualifies the kernels itself.
  Rank(const Ranks& ranks, const ModelSpec& spec, const CommandLine& line, Cluster& cluster);

  // Once the data is read: gives the model its tower if there is any image, and qualifies the tower's kernel.
  // Every rank makes the call.
  void see_images(int64_t largest_image, ModelSource& source, Host& host) const;

  const World& world() const { return world_; }
  // The least memory of any rank, so that all choose the same sizes.
  const DeviceProfile& device() const { return device_; }
  // With the dtype and the numbers of ranks that were chosen.
  const CommandLine& line() const { return line_; }

 private:
  Ranks ranks_;
  BackendScope backend_;
  World world_;
  DeviceProfile device_;
  CommandLine line_;
};

}  // namespace onefold
