#include "commands/support/rank.h"

#include <ATen/Parallel.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/stop_signal.h"

namespace onefold {
namespace {

std::unique_ptr<Backend> open_device(const DeviceOptions& settings, const ModelSpec& spec, Host& host) {
  const BackendRequest request = settings.request(spec);
  if (!settings.awaits_ray()) check_devices(request);
  if (settings.needs_launcher()) {
    throw_if_stop_requested();
    if (!RankPlace::from_environment()) throw LaunchRequested(settings.launch_request());
    only_record_signals();
    host.join_ranks(60 * settings.timeout_minutes);
  }
  if (settings.threads) at::set_num_threads(static_cast<int>(*settings.threads));
  return select_backend(request);
}

World connect(Host& host) {
  const auto place = RankPlace::from_environment();
  if (!place) return {};
  return {place->rank, place->ranks, [&host](const Shape& ranks, Traffic traffic) {
            return host.connect(formatted("{}-{:x}", static_cast<int>(traffic), hash_of(bytes_of(ranks))),
                                ranks, traffic <= Traffic::kMessages ? "cpu" : backend().profile().kind);
          }};
}

void check_same_job(const World& world, const Options& options, const ModelSource& source) {
  const Json own = options.values_for_all_hosts();
  const Json leaders = world.from_leader([&] { return Json(own); });
  for (const auto& [name, value] : own.items()) {
    if (value == member(leaders, name)) continue;
    refuse("--{} is {} here and {} on rank 0; run the same command on every host", name, to_text(value),
           to_text(member(leaders, name)));
  }
  const std::string files = source.fingerprint();
  if (files != world.from_leader([&] { return std::string(files); })) {
    refuse("--model or --adapter holds other files here than on rank 0; give every host the same ones");
  }
  world.barrier();
}

}  // namespace

Rank::Rank(DeviceOptions& settings, const ModelSource& source, const Options& options, Host& host)
    : backend_(open_device(settings, source.spec(), host)),
      world_(connect(host)),
      device_(backend().profile()) {
  settings.dtype = dtype_name(backend().dtype());
  if (world_.size() > 1) check_same_job(world_, options, source);
  device_.memory = -world_.max(-device_.memory);
  device_.runtime_bytes = world_.max(device_.runtime_bytes);
  note("device   {}, {}", backend().description(), settings.dtype);
  note("kernels  {}", backend().kernel_summary());
}

}  // namespace onefold
