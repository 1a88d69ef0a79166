#include "commands/support/reward_options.h"

#include "base/error.h"
#include "rl/builtin_rewards.h"

namespace onefold {
namespace {

constexpr const char* kRemote = "remote_rm";

}  // namespace

void RewardOptions::declare(Options& options) {
  std::vector<std::string> choices = builtin_reward_names();
  choices.emplace_back(kRemote);
  options.section("Rewards");
  options.add("rm-type", types, "Built-in rewards").one_of(choices);
  options.add("custom-rm-path", custom, "Your own rewards, each as FILE.py:FUNCTION").names_a_path();
  options.add("reward-weights", weights, "One a reward, built-in ones first (default: 1 each)");
  options.add("label-key", label_key, "The key of a row's label (default: detected)");
  options.add("rm-url", url, "Where remote_rm posts each sample");
  options.add("reward-timeout", timeout_seconds, "Seconds that one call of your function may take")
      .above(0)
      .at_most(1e6);
  options.add("reward-workers", workers, "The most processes for each of your functions").at_least(1);
}

Rewards RewardOptions::build(const Options& options, Host& host) const {
  std::vector<std::string> sources = types;
  const bool remote = std::ranges::count(types, kRemote) > 0;
  if (remote && url.empty()) refuse("--rm-type remote_rm needs a server; pass --rm-url");
  if (!remote && !url.empty()) refuse("--rm-url is for remote_rm; add --rm-type remote_rm");
  for (const std::string& source : custom) {
    if (source.find(':') == std::string::npos)
      refuse("--custom-rm-path {} names no function; write FILE.py:FUNCTION", source);
    sources.push_back(source);
  }
  if (!weights.empty() && weights.size() != sources.size()) {
    refuse("--reward-weights has {} for {}; give one for each", counted(std::ssize(weights), "weight"),
           counted(std::ssize(sources), "reward"));
  }
  Rewards rewards;
  for (size_t i = 0; i < sources.size(); ++i) {
    const bool builtin = i < types.size() && sources[i] != kRemote;
    rewards.add(sources[i].substr(sources[i].rfind(':') + 1), weights.empty() ? 1 : weights[i],
                builtin ? nullptr : host.load_reward(sources[i], options.values()));
  }
  return rewards;
}

}  // namespace onefold
