#include "commands/support/rank.h"

#include <set>

#include <ATen/Parallel.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/stop_signal.h"
#include "commands/support/qualification.h"
#include "device/kernel_slots.h"

namespace onefold {
namespace {

std::unique_ptr<Backend> open_device(const DeviceOptions& settings, const ModelSpec& spec,
                                     const Options& options, Host& host) {
  const BackendRequest request = settings.request(spec);
  if (!settings.awaits_ray()) {
    check_devices(request);
    if (const std::string reason = passed_over_accelerator(request.device); !reason.empty())
      warn("running on the CPU, since {}, or say so with --device cpu", reason);
  }
  if (settings.needs_launcher()) {
    throw_if_stop_requested();
    if (!RankPlace::from_environment()) {
      throw LaunchRequested(
          {{"cluster", settings.launch_request()}, {"run_folder", member(options.values(), "output_dir")}});
    }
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
                                ranks, traffic < Traffic::kActivations ? "cpu" : backend().profile().kind);
          }};
}

void check_same_options(const World& world, const Options& options) {
  const Json own = options.values_for_all_hosts();
  const Json leaders = world.from_leader([&] { return Json(own); });
  for (const auto& [name, value] : own.items()) {
    if (value == member(leaders, name)) continue;
    refuse("--{} is {} here and {} on rank 0; run the same command on every host", name, to_text(value),
           to_text(member(leaders, name)));
  }
  // With --device auto, a host whose cards are out of order would otherwise go on with its CPU.
  const std::string kind = backend().profile().kind;
  if (const std::string theirs = world.from_leader([&] { return std::string(kind); }); kind != theirs)
    refuse("the device is {} here and {} on rank 0; run onefold doctor on both hosts", kind, theirs);
  world.barrier();
}

void check_same_files(const World& world, const ModelSource& source) {
  const std::string files = source.fingerprint();
  if (files != world.from_leader([&] { return std::string(files); })) {
    refuse("--model or --adapter holds other files here than on rank 0; give every host the same ones");
  }
  world.barrier();
}

// The CPU's kernels are our own, and the tests check them. What fails on one rank is off on all, since they
// replay their collectives together.
void qualify_accelerator(const World& world, const DeviceOptions& settings, const ModelSpec& spec,
                         Host& host) {
  if (backend().profile().is_host()) return;
  const Kernels offered = backend().kernels();
  Verdicts failures = qualify(offered, {settings.request(spec)}, host);
  std::erase_if(failures, [](const auto& verdict) { return verdict.second.passed(); });
  failures = world.to_leader(std::move(failures));
  failures = world.from_leader([&] { return std::move(failures); });
  backend().set_kernels(without(offered, failed_among(failures)));

  std::set<std::string> seen;
  std::vector<std::string> problems;
  for (const auto& [id, check] : failures) {
    if (!seen.insert(id).second) continue;
    const std::string problem = formatted("the fused kernel for {} {}", check.name, check.outcome());
    if (check.is_excused) {
      note("kernel   {} is refused by this release, and another runs; onefold doctor has the reason",
           check.name);
    } else if (settings.requires_fused_kernels) {
      problems.push_back(problem);
    } else {
      warn("{}; its slower reference runs instead{}", problem, id == "decode" ? ", and no graph" : "");
    }
  }
  if (!problems.empty()) {
    refuse("{}; run onefold doctor, or drop --require-fused-kernels to use the reference",
           joined(problems, ", and "));
  }
}

}  // namespace

Rank::Rank(DeviceOptions& settings, const ModelSpec& spec, const Options& options, Host& host)
    : backend_(open_device(settings, spec, options, host)),
      world_(connect(host)),
      device_(backend().profile()) {
  settings.dtype = dtype_name(backend().dtype());
  backend().set_kernels(without(backend().kernels(), settings.disabled_kernels));
  if (world_.size() > 1) check_same_options(world_, options);
  device_.memory = -world_.max(-device_.memory);
  device_.runtime_bytes = world_.max(device_.runtime_bytes);
  device_.free_memory = -world_.max(-backend().free_memory());
}

Rank::Rank(DeviceOptions& settings, const ModelSource& source, const Options& options, Host& host)
    : Rank(settings, source.spec(), options, host) {
  if (world_.size() > 1) check_same_files(world_, source);
  note("device   {}, {}", backend().description(), settings.dtype);
  qualify_accelerator(world_, settings, source.spec(), host);
  device_.decodes_in_place = !world_.any(!backend().kernels().paged_decode);
  device_.replays_graphs = static_cast<bool>(backend().kernels().graphs);
  note("kernels  {}", summary_of(backend().kernels()));
}

}  // namespace onefold
