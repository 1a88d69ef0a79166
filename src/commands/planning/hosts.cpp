#include "commands/planning/hosts.h"

namespace onefold {
namespace {

// Python, torch and the device's libraries. It is an allowance, and was not measured on an accelerator.
constexpr int64_t kHostBytesPerRank = int64_t{4} << 30U;

bool spans_hosts(const Layout& layout, Axis axis, int64_t first_rank, int64_t per_host) {
  for (int64_t rank = 0; rank < layout.ranks; ++rank) {
    const Shape peers = layout.peers(axis, rank);
    if ((first_rank + peers.front()) / per_host != (first_rank + peers.back()) / per_host) return true;
  }
  return false;
}

std::string without_secrets(const std::string& option, const std::string& value) {
  if (option == "rm-url") return without_credentials(value);
  if (option == "agent-env") return value.substr(0, value.find('='));
  return option == "hub-token" ? std::string(kHidden) : value;
}

std::string command_of(const Arguments& arguments, std::string_view left_out) {
  std::string command;
  Flag option;
  for (const std::string& word : arguments) {
    const bool is_name = word.starts_with("--");
    const size_t value = is_name ? std::min(word.find('='), word.size() - 1) + 1 : 0;
    if (is_name) option.name = replaced(word.substr(2, word.find('=') - 2), "_", "-");
    if (!is_name && word.find('.') < word.find('=') && word.find('=') != kNowhere &&
        option.is_one_of(left_out))
      option = {};  // one of verl's
    if (option.is_one_of(left_out)) continue;
    const std::string rest = word.substr(value);
    command +=
        " " + shell_word(word.substr(0, value) + (rest.empty() ? "" : without_secrets(option.name, rest)));
  }
  return command;
}

}  // namespace

void check_host_memory(const JobPlan& plan, std::optional<int64_t> limit, Findings& findings) {
  const int64_t ranks = plan.request.ranks_per_host;
  const bool is_cpu = plan.memory.device().is_host();
  const Purposes purposes{{counted(ranks, "rank"), ranks * (is_cpu ? plan.peak_memory() : kHostBytesPerRank)},
                          {"optimizer state", plan.memory.offloaded_bytes(ranks)},
                          {"frozen models", plan.memory.offloaded_frozen_bytes(ranks)}};
  std::vector<std::string> parts;
  for (const auto& [purpose, bytes] : purposes) {
    if (bytes > 0) parts.push_back(formatted("{} for {}", byte_size(bytes), purpose));
  }
  const int64_t needed = total_of(purposes);
  findings.add_line("host", formatted("{}{} in all: {}", byte_size(needed),
                                      limit ? " of " + byte_size(*limit) : "", joined(parts, ", ")));
  findings.json.update({{"memory_per_host", needed}, {"fits_host", limit ? Json(needed <= *limit) : Json()}});
  if (!limit) findings.unchecked.emplace_back("the hosts' memory, since there is no --host-memory");
  if (!limit || needed <= *limit) return;
  findings.problems.push_back(formatted(
      "the fullest host needs {} of memory ({}), and --host-memory is {}; use more hosts with fewer ranks "
      "each{}",
      byte_size(needed), joined(parts, ", "), byte_size(*limit),
      plan.workload().offloads_optimizer ? ", --train-type lora, or no --optimizer-cpu-offload" : ""));
}

void check_groups(const JobPlan& plan, Findings& findings) {
  const int64_t per_host = plan.request.ranks_per_host;
  const Layout& trainer = plan.workload().layout;
  std::vector<std::string> groups;
  const auto check = [&](const char* name, const Layout& layout, Axis axis, int64_t first_rank) {
    if (!spans_hosts(layout, axis, first_rank, per_host)) return;
    groups.emplace_back(name);
    // These two exchange data once per pass or step.
    if (axis == Axis::kData || axis == Axis::kPipeline) return;
    findings.add_warning(
        formatted("{} groups span hosts, so every layer waits for the network; if memory allows, choose a "
                  "layout that keeps them within {}",
                  name, counted(per_host, "rank")));
  };
  for (const auto& [name, axis] : {std::pair{"tensor", Axis::kTensor},
                                   {"context", Axis::kContext},
                                   {"expert", Axis::kExpert},
                                   {"pipeline", Axis::kPipeline},
                                   {"data", Axis::kData}})
    check(name, trainer, axis, 0);
  if (const auto& sampling = plan.sampler().workload().sampling)
    check("engine", sampling->layout, Axis::kEngine, plan.engines ? trainer.ranks : 0);
  findings.json["groups_across_hosts"] = groups;
  if (plan.request.ranks() > per_host)
    findings.add_line("network",
                      groups.empty() ? "no group spans hosts" : joined(groups, ", ") + " groups span hosts");
}

void add_commands(const CommandLine& line, const Arguments& arguments, std::string_view own_options,
                  const Ranks& ranks, Findings& findings) {
  constexpr int64_t kMostShown = 4;
  const int64_t hosts = ranks.options.ray_address ? 1 : ranks.hosts;
  std::string command = "onefold " + split_words(line.command).back() +
                        command_of(arguments, formatted("{} node-rank", own_options));
  if (hosts > 1 && !line.was_given("nnodes")) command += formatted(" --nnodes {}", hosts);
  if (hosts > 1 && !line.was_given("nproc-per-node"))
    command += formatted(" --nproc-per-node {}", ranks.per_host);
  if (hosts > 1 && !line.was_given("master-addr")) command += " --master-addr ADDRESS_OF_HOST_0";
  for (int64_t host = 0; host < hosts; ++host) {
    const std::string own = hosts > 1 ? formatted("{} --node-rank {}", command, host) : command;
    findings.json["commands"].push_back(own);
    if (hosts <= kMostShown || host == 0 || host == hosts - 1)
      findings.add_line(hosts > 1 ? formatted("host {} ", host) : "run", own);
  }
}

}  // namespace onefold
