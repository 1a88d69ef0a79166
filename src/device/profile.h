#pragma once

#include <string>

#include <c10/core/ScalarType.h>

namespace onefold {

// For estimates of time. Rates are per second, and of one device; all but a CPU's are assumed.
struct DeviceRates {
  double flops = 0;           // in one large product
  double bandwidth = 0;       // bytes read and written
  double link = 0;            // bytes sent to the other devices of its host
  double network = 0;         // and to other hosts
  double host_link = 0;       // bytes to or from host memory
  double host_bandwidth = 0;  // of host memory, which a host's devices share
  double launch_seconds = 0;
  double collective_seconds = 0;  // of one that carries little
};

// What a plan must know of a device. It need not be present.
struct DeviceProfile {
  bool is_host() const { return kind == "cpu"; }

  std::string kind;
  std::string ray_resource;
  at::ScalarType dtype = at::kFloat;  // of weights and activations
  int64_t memory = 0;                 // 0 where there is no such device to ask
  int64_t runtime_bytes = 0;          // taken before any tensor
  int64_t free_memory = 0;            // beyond that, when the device was opened; 0 if it was not
  int64_t kv_block_tokens = 0;
  int64_t batch_tokens = 0;       // more tokens in one forward pass gain nothing
  bool decodes_in_place = false;  // without gathering the KV pages
  bool replays_graphs = false;
  // Its attention wants a pool with as many blocks as a step's sequences list, although they share some.
  bool counts_shared_blocks = false;
  int64_t communicator_bytes = 0;  // that each group of ranks takes, beyond runtime_bytes
  bool fuses_delta_rule = false;
  bool fuses_logprobs = false;
  DeviceRates rates;
};

}  // namespace onefold
