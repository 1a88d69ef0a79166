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
  int64_t rank_on_host;
  int64_t ranks_on_host;
  int64_t hosts;
};

struct DeviceOptions {
  void declare(Options& options);
  // Settles the numbers of ranks and hosts, and refuses a layout that they or the model do not allow.
  void settle(const ModelSpec& spec);
  // These need settle().
  BackendRequest request(const ModelSpec& spec) const;
  Json launch_request() const;

  std::string device = "auto";
  std::string dtype = "auto";
  std::optional<int64_t> threads;

  std::optional<int64_t> ranks_per_host;
  std::optional<int64_t> hosts;
  std::optional<int64_t> host_index;
  std::optional<std::string> master_address;
  std::optional<int64_t> master_port;
  double timeout_minutes = 10;

  Layout layout;
  bool sequence_parallel = false;
  bool offloads_optimizer = false;

  // The values of the options that have only one.
  int64_t max_restarts = 0;
  bool fully_async = false;
};

}  // namespace onefold
