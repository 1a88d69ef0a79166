#include "commands/options/reward_options.h"

#include "base/error.h"
#include "rewards/builtin_rewards.h"

namespace onefold {
namespace {

constexpr const char* kRemote = "remote_rm";

// slime writes package.module.function.
std::string with_named_function(std::string source) {
  if (source.find(':') != kNowhere) return source;
  const size_t dot = source.rfind('.');
  if (dot == kNowhere || source.ends_with(".py") || source.find('/') != kNowhere)
    refuse("--custom-rm-path {} names no function; write FILE.py:FUNCTION, or package.module.function",
           source);
  return source.replace(dot, 1, ":");
}

void check_url(const std::string& url) {
  if (url.find(kHidden) != kNowhere)
    refuse("--rm-url was saved without its credentials, as {}; pass the option again",
           without_credentials(url));
  const bool is_http = lowercased(url).starts_with("http://") || lowercased(url).starts_with("https://");
  if (!is_http || std::ranges::any_of(url, [](unsigned char letter) { return letter <= ' '; }))
    refuse("--rm-url is no address; it starts with http:// or https://, and has no spaces");
  const size_t start = url.find("://") + 3;
  const std::string authority = url.substr(start, url.find_first_of("/?#", start) - start);
  const size_t last_part = authority.find_last_of("@]:");
  const bool has_bad_port = last_part != kNowhere && authority[last_part] == ':' &&
                            authority.find_first_not_of("0123456789", last_part + 1) != kNowhere;
  if (has_bad_port)
    refuse("--rm-url has no valid port; in a password, write / as %2F, ? as %3F and # as %23");
}

}  // namespace

void RewardOptions::declare(Parser& parser) {
  std::vector<std::string> choices = builtin_reward_names();
  choices.emplace_back(kRemote);
  auto add = parser.section("Rewards");
  add("rm-type", types, "Built-in rewards").one_of(choices);
  add("custom-rm-path", custom, "Your own rewards, each as FILE.py:FUNCTION or package.module.function")
      .names_a_path();
  add("reward-weights", weights, "One weight per reward, with built-in rewards first (default: 1 each)");
  add("label-key", label_key, "The key of a row's label (default: detected)");
  add("rm-url", url, "Where remote_rm posts each sample. Its credentials and its query are never saved")
      .may_hold_credentials();
  add("reward-timeout", timeout_seconds, "Seconds that one call of your function may take")
      .above(0)
      .at_most(1e6);
  add("reward-workers", workers, "Maximum worker processes per reward function").at_least(1);
  add("debug-rewards", debugs,
      "Run your rewards in this process, with no time limit, and stop at the first exception; breakpoint() "
      "works");
}

void RewardOptions::declare_model(Parser& parser) {
  parser
      .section("Rewards")(
          "reward-model", model,
          "A sequence classifier, whose score is one more reward, and the last to have a weight")
      .names_a_path();
}

bool RewardOptions::has_builtin() const { return std::ranges::count(types, kRemote) < std::ssize(types); }

Rewards RewardOptions::build(const CommandLine& line, Files& files) const {
  std::vector<std::string> sources = types;
  const bool remote = std::ranges::count(types, kRemote) > 0;
  if (remote && url.empty()) refuse("--rm-type remote_rm needs a server; pass --rm-url");
  if (!remote && !url.empty() && custom.empty()) refuse("--rm-url is for remote_rm; add --rm-type remote_rm");
  if (remote) check_url(url);
  std::ranges::transform(custom, std::back_inserter(sources), with_named_function);
  const int64_t count = std::ssize(sources) + (model.empty() ? 0 : 1);
  if (!weights.empty() && std::ssize(weights) != count) {
    refuse("--reward-weights has {} for {}; give one for each", counted(std::ssize(weights), "weight"),
           counted(count, "reward"));
  }
  Json values = line.values;
  values["rm_url"] = url;
  Rewards rewards;
  if (has_builtin()) rewards.set_math_library(files.load_reward(kMathVerify, values));
  for (size_t i = 0; i < sources.size(); ++i) {
    const bool builtin = i < types.size() && sources[i] != kRemote;
    rewards.add(sources[i].substr(sources[i].rfind(':') + 1), weights.empty() ? 1 : weights[i],
                builtin ? nullptr : files.load_reward(sources[i], values));
  }
  return rewards;
}

}  // namespace onefold
