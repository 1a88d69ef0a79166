#pragma once

#include "backends/select.h"
#include "commands/support/options.h"
#include "model/spec.h"
#include "parallel/layout.h"

namespace onefold {

// The values of --dtype; "auto" parses as none.
std::vector<std::string> dtype_choices();
std::optional<DType> parse_dtype(const std::string& choice);

// What a launcher has told this process, through its environment.
struct RankPlace {
  // None in a process that no launcher started.
  static std::optional<RankPlace> from_environment();

  int64_t rank;
  int64_t ranks;
  int64_t device_index;  // among the visible ones
  int64_t ranks_on_host;
  int64_t hosts;
};

struct DeviceOptions {
  void declare(Options& options);
  // Settles `ranks` and the numbers of hosts and of ranks on each.
  void count_ranks();
  // Also that, and refuses a layout that the ranks or the model do not allow.
  void settle(const ModelSpec& spec);
  // Whether the ranks are to be started elsewhere, so that this host's devices say nothing.
  bool awaits_ray() const { return ray_address && !RankPlace::from_environment(); }
  bool needs_launcher() const { return ranks > 1 || max_restarts > 0 || ray_address; }
  // These need settle().
  BackendRequest request(const ModelSpec& spec) const;
  Json launch_request() const;

  std::string device = "auto";
  std::string dtype = "auto";
  std::optional<int64_t> threads;

  std::optional<int64_t> ranks_per_host;
  std::optional<int64_t> hosts;
  std::optional<int64_t> devices_per_host;
  bool requires_fused_kernels = false;
  std::vector<std::string> disabled_kernels;
  std::optional<int64_t> host_index;
  std::optional<std::string> master_address;
  std::optional<int64_t> master_port;
  double timeout_minutes = 10;
  int64_t max_restarts = 0;
  std::optional<std::string> ray_address;

  // These are no options. `layout` is of the ranks that do not only sample.
  std::optional<int64_t> required_ranks;
  int64_t ranks = 1;
  int64_t sampler_ranks = 0;
  bool samples = false;  // whether the job does at all

  Layout layout;
  bool sequence_parallel = false;
  bool offloads_optimizer = false;

  bool fully_async = false;  // outside `grpo`, only as false
};

}  // namespace onefold
