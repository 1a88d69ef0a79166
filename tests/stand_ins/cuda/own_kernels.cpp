// A fault is planted as KIND:KERNEL, as in wrong:AddNorm. The kinds are crash, hang, wrong and overrun.

#include "cuda/own_kernels.h"

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <map>

#include "cuda/own_training_traffic.h"
#include "driver/memory.h"

namespace stand_in::cuda {
namespace {

using Words = std::vector<void*>;

struct Launched {
  // Of onefold_KERNEL_VARIANT.
  bool has_fault(const std::string& kind) const {
    const size_t start = name.find('_') + 1;
    return stand_in::has_fault(kind + ":" + name.substr(start, name.find('_', start) - start));
  }

  std::string name;
  Words parameter;
  int64_t blocks;
  int64_t shared_bytes;
};

// Padding may look like an address too. One that is stale is left as it is, and crashes where it is followed.
Words with_host_addresses(Words words) {
  for (void*& word : words)
    if (is_on_device(word) && is_allocated(word, 1)) word = on_host(word);
  return words;
}

std::string listed(const std::vector<int64_t>& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += std::to_string(size) + ",";
  return text;
}

void spoil(const Launched& launch, const Traffic& traffic) {
  if (traffic.output == nullptr) return;
  const std::span bytes(static_cast<uint8_t*>(traffic.output), traffic.written[0]);
  if (launch.has_fault("overrun")) std::memset(bytes.data() + bytes.size(), 0, 4);
  // The sign of every float, or of every other bf16.
  if (launch.has_fault("wrong"))
    for (size_t sign = 3; sign < bytes.size(); sign += 4) bytes[sign] ^= 0x80U;
}

template <typename Kernel>
void run(const Launched& launch) {
  if (launch.has_fault("crash")) std::raise(SIGSEGV);
  if (launch.has_fault("hang")) sleep(setting("STAND_IN_SECONDS", 120));
  const Words parameter = with_host_addresses(launch.parameter);
  const auto& kernel = *reinterpret_cast<const Kernel*>(parameter.data());
  try {
    if (has_values() || steers(kernel))
      own::emulate(launch.name, &kernel, launch.blocks, launch.shared_bytes);
  } catch (const std::runtime_error& error) {
    throw Misuse(error.what());
  }
  if (setting("STAND_IN_TRACE").empty() && setting("STAND_IN_FAULTS").empty()) return;
  const Traffic traffic = traffic_of(kernel, launch.blocks);
  spoil(launch, traffic);
  log({"kernel", launch.name, 0, "read=" + listed(traffic.read) + " written=" + listed(traffic.written)});
}

}  // namespace

Task own_kernel_task(const std::string& name, const void* parameter, int64_t blocks, int64_t shared_bytes) {
#define STAND_IN_RUNNER(symbol, ...) {#symbol, run<__VA_ARGS__>},
  using namespace own;
  static const std::map<std::string, void (*)(const Launched&)> runners{
      ONEFOLD_CUDA_KERNEL_LIST(STAND_IN_RUNNER)};
  if (!runners.contains(name)) throw Misuse("the sources have no kernel " + name + "; rebuild Onefold");
  Launched launch{name, Words((parameter_bytes(name) + 7) / 8), blocks, shared_bytes};
  std::memcpy(static_cast<void*>(launch.parameter.data()), parameter, parameter_bytes(name));
  return {{}, [launch, runner = runners.at(name)] { runner(launch); }};
}

}  // namespace stand_in::cuda
