#include "run/ranks.h"

#include "base/error.h"
#include "checks/probe.h"
#include "model/layout_rules.h"

namespace onefold {
namespace {

int64_t as_launched(std::optional<int64_t> option, std::string_view name, int64_t launched) {
  if (option.value_or(launched) == launched) return launched;
  refuse("--{} is {}, but the launcher started {}; make the two agree", name, option.value_or(0), launched);
}

}  // namespace

std::optional<DType> parse_dtype(const std::string& choice) {
  if (choice == "auto") return std::nullopt;
  return choice.starts_with('b') ? at::kBFloat16 : at::kFloat;
}

Ranks Ranks::count(const DeviceOptions& options, Cluster& cluster, std::optional<int64_t> required) {
  Ranks ranks{options, cluster.place()};
  const std::optional<RankPlace>& place = ranks.place;
  if (place && !options.ray_address) {
    ranks.per_host = as_launched(options.ranks_per_host, "nproc-per-node", place->ranks_on_host);
    ranks.hosts = as_launched(options.hosts, "nnodes", place->hosts);
    ranks.all = place->ranks;
  } else {
    // Ray chooses the hosts itself.
    const auto hosts = options.hosts || options.ray_address ? options.hosts : cluster.hosts();
    ranks.hosts = hosts.value_or(
        required && options.devices_per_host ? ceil_div(*required, *options.devices_per_host) : 1);
    auto per_host = options.ranks_per_host;
    if (!per_host) per_host = required ? ceil_div(*required, ranks.hosts) : cluster.ranks_per_host();
    if (!per_host)
      per_host = place ? place->ranks / ranks.hosts : std::max<int64_t>(1, accelerator_count(options.device));
    ranks.per_host = *per_host;
    ranks.all = ranks.per_host * ranks.hosts;
  }
  if (ranks.all > kMostRanks) refuse("{} ranks are too many; lower --nnodes", ranks.all);
  if (required.value_or(ranks.all) != ranks.all) {
    refuse("--resource asks for {} ranks, and --nnodes x --nproc-per-node gives {}; make the two agree",
           required.value_or(0), ranks.all);
  }
  return ranks;
}

Layout Ranks::layout_for(const ModelSpec& spec) const {
  Layout layout = options.layout;
  layout.ranks = all - samplers;
  check_layout(spec, layout);
  return layout;
}

BackendRequest Ranks::device_for(const ModelSpec& spec) const {
  return {.device = options.device,
          .dtype = parse_dtype(options.dtype),
          .sizes = kernel_sizes(spec, options.samples),
          .index = place ? place->device_index : 0,
          .ranks_on_host = place ? place->ranks_on_host : per_host,
          .threads = options.threads,
          .leaves_closed = needs_launcher() && !place};
}

Json Ranks::launch_request() const {
  Json request{{"ranks_per_host", per_host},
               {"hosts", hosts},
               {"seconds", 60 * options.timeout_minutes},
               {"restarts", options.max_restarts},
               {"host_index", or_null(options.host_index)},
               {"address", or_null(options.master_address)},
               {"port", or_null(options.master_port)}};
  if (!options.ray_address) return request;
  Json roles{{"trainer", all - samplers}};
  if (samplers > 0) roles["rollout"] = samplers;
  request["ray"] = {{"address", *options.ray_address}, {"device", options.device}, {"roles", roles}};
  return request;
}

}  // namespace onefold
