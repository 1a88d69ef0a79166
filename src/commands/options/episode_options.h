#pragma once

#include "cli/parser.h"
#include "commands/options/reward_options.h"
#include "run/model_source.h"
#include "sampling/episode.h"

namespace onefold {

struct EpisodeOptions {
  void declare(Parser& parser);
  // Refuses options that contradict each other.
  EpisodeKind kind() const;
  // Whether prompts are known only once an episode has begun.
  bool makes_prompts() const { return kind() != EpisodeKind::kAnswer && kind() != EpisodeKind::kTools; }
  // An agent's messages get the chat template, whatever is done with the rows.
  TextOptions text_options(TextOptions text) const;

  // The leader starts the user's code, so that what does not load is refused now.
  EpisodeSetup setup(const Encoder& encoder, const std::string& model_name, const RewardOptions& rewards,
                     bool leads, Files& files) const;

  EpisodeRules rules;
  std::vector<std::string> tools;
  std::string environment;
  std::string gym;
  std::string agent_command;
  std::string agent_folder;
  std::vector<std::string> agent_variables;
  double tool_seconds = 60;
  double agent_seconds = 1800;
  std::optional<int64_t> workers;
};

// Adds the reward that the setup's environment or agent gives, if it does.
void add_own_reward(const EpisodeSetup& setup, Rewards& rewards);

}  // namespace onefold
