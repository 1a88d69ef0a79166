#include "commands/options/episode_options.h"

#include "base/error.h"
#include "base/log.h"

namespace onefold {

void EpisodeOptions::declare(Parser& parser) {
  auto add = parser.section("Episodes");
  add("tools", tools,
      "Functions that the model may call, as FILE.py:FUNCTION, or FILE.py for all its public ones")
      .alias("function-tool-path")
      .names_a_path();
  add("environment", environment, "A class with reset(), whose other methods are tools, as FILE.py:CLASS")
      .names_a_path();
  add("gym-env", gym, "A class with reset(), step() and close(), as FILE.py:CLASS").names_a_path();
  add("agent-command", agent_command, "A shell command that plays one episode, through OpenAI's API");
  add("agent-cwd", agent_folder, "The folder in which that command runs").names_a_path();
  add("agent-env", agent_variables, "Variables for that command, as NAME=VALUE. Only the names are saved")
      .is_secret();
  add("max-turns", rules.max_turns, "Maximum turns of the model per episode").at_least(1);
  add("rollout-max-turn-len", rules.max_turn_tokens,
      "Maximum tokens per turn (default: --rollout-max-response-len)")
      .at_least(1);
  add("max-tool-response-len", rules.max_observation_tokens,
      "Maximum tokens per result or observation; the middle of a longer one is cut")
      .within(1, 1e8);
  add("tool-timeout", tool_seconds, "Seconds that one call of a tool or an environment may take")
      .above(0)
      .at_most(1e6);
  add("agent-timeout", agent_seconds, "Seconds that an agent may take for an episode").above(0).at_most(1e6);
  add("episode-workers", workers,
      "Maximum episodes at once, each with a process (default: 256; 64 on a CPU; 32 with an agent)")
      .at_least(1);
}

EpisodeKind EpisodeOptions::kind() const {
  const bool has_tools = !tools.empty() || !environment.empty();
  if ((has_tools && !gym.empty()) || (!agent_command.empty() && (has_tools || !gym.empty())))
    refuse(
        "--gym-env and --agent-command each play an episode alone, with no --tools or --environment; keep "
        "one");
  if (!agent_command.empty()) return EpisodeKind::kAgent;
  if (!gym.empty()) return EpisodeKind::kGym;
  if (!environment.empty()) return EpisodeKind::kEnvironment;
  return has_tools ? EpisodeKind::kTools : EpisodeKind::kAnswer;
}

TextOptions EpisodeOptions::text_options(TextOptions text) const {
  text.apply_chat_template |= kind() == EpisodeKind::kAgent;
  return text;
}

EpisodeSetup EpisodeOptions::setup(const Encoder& encoder, const std::string& model_name,
                                   const RewardOptions& rewards, bool leads, Files& files) const {
  // On a CPU the tools share the cores with the model.
  const int64_t usual_workers = backend().profile().is_host() ? 64 : 256;
  constexpr int64_t kUsualAgents = 32;
  if (kind() == EpisodeKind::kAnswer) return {};
  if (encoder.chat_template() == nullptr)
    refuse("episodes need a chat template; use a model that has one, and leave --apply-chat-template on");
  EpisodeSetup setup{rules, std::make_unique<Dialogue>(encoder), nullptr, model_name};
  setup.rules.kind = kind();
  setup.rules.most_open = workers.value_or(kind() == EpisodeKind::kAgent ? kUsualAgents : usual_workers);
  setup.rules.needs_own_reward = rules.needs_own_reward && rewards.is_empty();
  if (!leads) return setup;
  setup.environment = files.load_environment({{"tools", tools},
                                              {"environment", environment},
                                              {"gym", gym},
                                              {"agent_command", agent_command},
                                              {"agent_folder", agent_folder},
                                              {"agent_variables", agent_variables},
                                              {"tool_seconds", tool_seconds},
                                              {"agent_seconds", agent_seconds},
                                              {"most_tokens", rules.max_observation_tokens},
                                              {"keeps_environments", !rewards.custom.empty()},
                                              {"model", model_name}});
  note("episodes up to {} at once (--episode-workers), of up to {}", setup.rules.most_open,
       counted(rules.max_turns, "turn"));
  if (setup.environment->describe()["loads_in_each"])
    note("workers  each loads your code, since it opens a connection or starts a thread at import");
  const std::vector<std::string> names = setup.environment->describe()["tool_names"];
  if (names.empty()) return setup;
  setup.dialogue->check_has_tools();
  note("tools    {}", joined(names, ", "));
  return setup;
}

void add_own_reward(const EpisodeSetup& setup, Rewards& rewards) {
  const Json described = setup.environment ? setup.environment->describe() : Json();
  if (member(described, "reward").is_string())
    rewards.add_episodes_own(described["reward"], described["fingerprint"]);
}

}  // namespace onefold
