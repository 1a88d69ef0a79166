#pragma once

#include <optional>

#include "device/backend.h"

namespace onefold {

struct BackendRequest {
  std::string device = "auto";
  std::optional<DType> dtype;
  KernelSizes sizes;
  int64_t index = 0;  // among the visible devices
  int64_t ranks_on_host = 1;
  std::optional<int64_t> threads;  // of a rank
  bool leaves_closed = false;      // as a launcher must, so as to hold no memory that a rank will need
};

// How many accelerators of this kind the process sees; 0 for "cpu".
int64_t accelerator_count(const std::string& device);
// Why `auto` finds no accelerator on a host that seems to have one. Otherwise empty.
std::string passed_over_accelerator(const std::string& device);
int64_t host_memory();

// The device need not be present.
DeviceProfile describe_device(const BackendRequest& request);
// Refuses unless this host has a device for each of its ranks.
void check_devices(const BackendRequest& request);
std::unique_ptr<Backend> select_backend(const BackendRequest& request);

}  // namespace onefold
