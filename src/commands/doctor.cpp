#include <algorithm>

#include "base/random.h"
#include "checks/arithmetic.h"
#include "checks/collectives.h"
#include "checks/probe.h"
#include "checks/qualification.h"
#include "checks/report.h"
#include "checks/trial_job.h"
#include "commands/commands.h"
#include "commands/options/shared_options.h"
#include "device/kernel_slots.h"
#include "run/rank.h"

namespace onefold {
namespace {

// Of SmolLM2, of Llama and Qwen up to 3, and of Qwen3.5.
constexpr std::array<int64_t, 3> kUsualHeadSizes{64, 128, 256};

struct DoctorOptions {
  void declare(Parser& parser) {
    auto add = parser.section("Doctor");
    add("model", model.model, "Check the kernels at this model's sizes (default: at the usual ones)")
        .names_a_path();
    add("json", json, "Print the report as JSON");
    declare_device(parser, device);
  }

  ModelOptions model;
  DeviceOptions device;
  bool json = false;
};

std::vector<KernelSizes> sizes_to_check(const DoctorOptions& options, Host& host) {
  constexpr int64_t kUsualImageHead = 72;
  if (!options.model.model.empty()) {
    ModelSource source(options.model, host.files, /*with_weights=*/false);
    if (source.image_rules().obstacle.empty()) source.see_images();
    return {kernel_sizes(source.spec(), /*samples=*/true)};
  }
  std::vector<KernelSizes> all(kUsualHeadSizes.size(), kernel_sizes(trial_model(), /*samples=*/true));
  for (size_t i = 0; i < all.size(); ++i) all[i].head = kUsualHeadSizes.at(i);
  all.front().image_head = kUsualImageHead;
  return all;
}

// Every rank calls it. The device is closed again by the time it returns.
TrialJob examine_devices(const std::vector<KernelSizes>& all_sizes, const Ranks& ranks,
                         const CommandLine& line, CheckReport& report, Host& host) {
  const Rank rank(ranks, trial_model(), line, host.cluster);
  const World& world = rank.world();
  const auto gather = [&](const std::string& section, std::vector<Check> checks) {
    report.add_checks(section, world.to_leader(std::move(checks)), world.size());
  };

  const Json device{{"rank", world.rank()},
                    {"name", backend().description()},
                    {"memory", backend().profile().memory},
                    {"dtype", dtype_name(backend().dtype())},
                    {"accelerators", accelerator_count(ranks.options.device)}};
  for (const std::string& text : world.to_leader(std::vector{to_text(device)}))
    report.add_device(Json::parse(text));

  const Kernels offered = backend().kernels();
  const auto verdicts_at = [&](const KernelSizes& sizes, bool is_thorough) {
    Qualification request{ranks.device_for(trial_model()), is_thorough};
    request.device.sizes = sizes;
    return qualify(offered, request, host);
  };
  for (const KernelSizes& sizes : all_sizes) {
    std::vector<Check> checks;
    if (backend().profile().is_host()) {
      checks = probe_kernels(offered, sizes, /*thorough=*/true);
    } else {
      const Verdicts verdicts = verdicts_at(sizes, /*is_thorough=*/true);
      for (const std::string& id : kernels_in_use(offered, sizes)) {
        const auto verdict = std::ranges::find(verdicts, id, &Verdicts::value_type::first);
        checks.push_back(verdict != verdicts.end()
                             ? verdict->second
                             : Check{.name = title_of(id, offered), .failure = "it needs the decode kernel"});
      }
    }
    gather(formatted("kernels, head size {}", sizes.head), checks);
  }
  // From here on, with the kernels that a job would keep.
  if (!backend().profile().is_host()) {
    std::vector<std::string> failed = world.to_leader(
        failed_among(verdicts_at(kernel_sizes(trial_model(), /*samples=*/true), /*is_thorough=*/false)));
    backend().set_kernels(without(offered, world.from_leader([&] { return std::move(failed); })));
  }
  if (!backend().profile().is_host()) gather("arithmetic", check_arithmetic());
  if (world.size() == 1)
    report.add_remark("collectives are checked on two ranks or more; pass --nproc-per-node");
  gather(formatted("collectives, {} ranks", world.size()),
         check_collectives(world.group(identity_permutation(world.size()), Traffic::kActivations)));

  const Mesh mesh(world, ranks.layout_for(trial_model()));
  return TrialJob(mesh);
}

}  // namespace

void run_doctor(const Arguments& arguments, Host& host) {
  const auto [options, line] =
      parse<DoctorOptions>({"doctor", "--model Qwen/Qwen3-4B"}, arguments, host.files);

  CheckReport report(host.cluster.describe_software());
  const auto show = [&] {
    host.console.emit(report.json(), options.json ? to_text(report.json()) : report.text());
  };
  // What is known by the time of an error is what a bug report needs most.
  const auto show_with = [&](std::string_view error) {
    report.add_problem(std::string(error.substr(0, error.find('\n'))));
    show();
  };
  try {
    const Ranks ranks = Ranks::count(options.device, host.cluster);
    ranks.layout_for(trial_model());  // refuses it before any rank is started
    const std::vector<KernelSizes> all_sizes = sizes_to_check(options, host);
    if (hand_over_to_launcher(ranks, trial_model(), line, host.cluster)) return;
    const TrialJob trial = examine_devices(all_sizes, ranks, line, report, host);
    if (ranks.place && ranks.place->rank > 0) return;
    const BackendScope on_cpu(select_backend({.device = "cpu"}));
    report.add_checks("steps, against one CPU in float32", trial.check_against_active_backend());
  } catch (const std::exception& error) {
    show_with(error.what());
    throw;
  }
  show();
  if (report.problems() > 0) host.console.set_exit_status(1);
}

}  // namespace onefold
