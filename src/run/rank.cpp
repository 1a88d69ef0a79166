#include "run/rank.h"

#include <set>

#include <ATen/Parallel.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/stop_signal.h"
#include "checks/qualification.h"
#include "device/kernel_slots.h"
#include "plan/memory_advice.h"

namespace onefold {
namespace {

std::unique_ptr<Backend> open_device(const Ranks& ranks, const ModelSpec& spec, Cluster& cluster) {
  if (ranks.needs_launcher()) {
    only_record_signals();
    cluster.join(60 * ranks.options.timeout_minutes);
  }
  if (ranks.options.threads) at::set_num_threads(static_cast<int>(*ranks.options.threads));
  return select_backend(ranks.device_for(spec));
}

World connect(const std::optional<RankPlace>& place, Cluster& cluster) {
  if (!place) return {};
  return {place->rank, place->ranks, [&cluster](const Shape& ranks, Traffic traffic) {
            return cluster.connect(formatted("{}-{:x}", static_cast<int>(traffic), hash_of(bytes_of(ranks))),
                                   ranks, traffic < Traffic::kActivations ? "cpu" : backend().profile().kind);
          }};
}

void check_same_options(const World& world, const CommandLine& line) {
  const Json leaders = world.from_leader([&] { return Json(line.values); });
  for (const auto& [key, value] : line.values.items()) {
    if (line.per_host.contains(key) || value == member(leaders, key)) continue;
    refuse("--{} is {} here and {} on rank 0; run the same command on every host", replaced(key, "_", "-"),
           to_text(value), to_text(member(leaders, key)));
  }
  // With --device auto, a host whose cards are out of order would otherwise go on with its CPU.
  const std::string kind = backend().profile().kind;
  if (const std::string theirs = world.from_leader([&] { return std::string(kind); }); kind != theirs)
    refuse("the device is {} here and {} on rank 0; run onefold doctor on both hosts", kind, theirs);
  world.barrier();
}

// The CPU's kernels are our own, and the tests check them. What fails on one rank is off on all, since they
// replay their collectives together.
void qualify_accelerator(const World& world, const Ranks& ranks, const BackendRequest& device, Host& host,
                         const Kernels& offered = backend().kernels()) {
  if (backend().profile().is_host()) return;
  Verdicts failures = qualify(offered, {device}, host);
  std::erase_if(failures, [](const auto& verdict) { return verdict.second.passed(); });
  failures = world.to_leader(std::move(failures));
  failures = world.from_leader([&] { return std::move(failures); });
  backend().set_kernels(without(backend().kernels(), failed_among(failures)));

  std::set<std::string> seen;
  std::vector<std::string> problems;
  for (const auto& [id, check] : failures) {
    if (!seen.insert(id).second) continue;
    const std::string problem = formatted("the fused kernel for {} {}", check.name, check.outcome());
    if (check.is_excused) {
      note("kernel   {} is refused by this release, and another runs; onefold doctor has the reason",
           check.name);
    } else if (ranks.options.requires_fused_kernels) {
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

void check_fits(const JobRequest& request, const Ranks& ranks) {
  if (ranks.awaits_ray()) return;
  const BackendRequest device = ranks.device_for(request.workload.spec);
  check_devices(device);
  const MemoryPlan memory(request.workload, describe_device(device));
  // A launcher cannot ask every kind of device. Its ranks will.
  if (memory.device().memory > 0) {
    check_state_fits(memory);
    if (request.engines) check_state_fits({*request.engines, memory.device()});
  }
  if (const int64_t offloaded = memory.offloaded_bytes(ranks.per_host); offloaded > host_memory()) {
    refuse(
        "--optimizer-cpu-offload needs {} on the fullest host, and this one has {}; use more hosts, or "
        "--train-type lora",
        byte_size(offloaded), byte_size(host_memory()));
  }
  if (const int64_t frozen = memory.offloaded_frozen_bytes(ranks.per_host);
      frozen + memory.offloaded_bytes(ranks.per_host) > host_memory()) {
    refuse(
        "between uses the frozen models need {} on the fullest host, which has {} in all; use more hosts, or "
        "divide them by --tensor-model-parallel-size",
        byte_size(frozen), byte_size(host_memory()));
  }
}

void check_same_files(const World& world, const ModelSource& source) {
  if (world.size() == 1) return;
  const std::string files = source.fingerprint();
  if (files != world.from_leader([&] { return std::string(files); })) {
    const std::string& option = source.options().option;
    refuse("{} holds other files here than on rank 0; give every host the same ones",
           option == "--model" ? "--model or --adapter" : option);
  }
  world.barrier();
}

bool hand_over_to_launcher(const Ranks& ranks, const ModelSpec& spec, const CommandLine& line,
                           Cluster& cluster) {
  if (!ranks.awaits_ray()) {
    check_devices(ranks.device_for(spec));
    if (const std::string reason = passed_over_accelerator(ranks.options.device); !reason.empty())
      warn("running on the CPU, since {}, or say so with --device cpu", reason);
  }
  if (!ranks.needs_launcher()) return false;
  if (member(line.values, "debug_rewards") == true)
    refuse("--debug-rewards needs the job in one process, with the terminal; use one rank, or onefold grade");
  throw_if_stop_requested();
  if (ranks.place) return false;
  cluster.request_launch(
      {{"ranks", ranks.launch_request()}, {"run_folder", member(line.values, "output_dir")}});
  return true;
}

Rank::Rank(const Ranks& ranks, const ModelSpec& spec, const CommandLine& line, Cluster& cluster)
    : ranks_(ranks),
      backend_(open_device(ranks, spec, cluster)),
      world_(connect(ranks.place, cluster)),
      device_(backend().profile()),
      line_(line.with({{"dtype", dtype_name(backend().dtype())},
                       {"nnodes", ranks.hosts},
                       {"nproc_per_node", ranks.per_host}})) {
  if (ranks.samplers > 0) line_ = line_.with({{"rollout_num_gpus", ranks.samplers}});
  backend().set_kernels(without(backend().kernels(), ranks.options.disabled_kernels));
  if (world_.size() > 1) check_same_options(world_, line_);
  device_.memory = -world_.max(-device_.memory);
  device_.runtime_bytes = world_.max(device_.runtime_bytes);
  device_.free_memory = -world_.max(-backend().free_memory());
}

Rank::Rank(const Ranks& ranks, const ModelSource& source, const CommandLine& line, Host& host,
           std::span<const Workload::Frozen> frozen)
    : Rank(ranks, source.spec(), line, host.cluster) {
  check_same_files(world_, source);
  note("device   {}, {}", backend().description(), dtype_name(backend().dtype()));
  qualify_accelerator(world_, ranks, ranks.device_for(source.spec()), host);
  for (const Workload::Frozen& model : frozen) {
    if (model.spec == source.spec()) continue;
    BackendRequest device = ranks.device_for(model.spec);
    device.sizes.decodes = false;
    qualify_accelerator(world_, ranks, device, host);
  }
  device_.decodes_in_place = !world_.any(!backend().kernels().paged_decode);
  device_.fuses_delta_rule = !world_.any(!backend().kernels().delta_rule);
  device_.fuses_logprobs =
      !world_.any(!backend().kernels().token_scores || !backend().kernels().logits_gradient);
  device_.replays_graphs = static_cast<bool>(backend().kernels().graphs);
  detail("kernels  {}", summary_of(backend().kernels()));
}

void Rank::see_images(int64_t largest_image, ModelSource& source, Host& host) const {
  if (largest_image == 0 && source.options().images.trains_any())
    refuse(
        "no row has an image, so the vision tower cannot be trained; leave --freeze-vit and --freeze-aligner "
        "on");
  if (largest_image == 0) return;
  source.see_images();
  BackendRequest device = ranks_.device_for(source.spec());
  device.sizes.decodes = false;
  qualify_accelerator(world_, ranks_, device, host, {.image_attention = backend().kernels().image_attention});
}

}  // namespace onefold
