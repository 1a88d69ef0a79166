#include "commands/planning/rewards.h"

#include "rewards/builtin_rewards.h"
#include "sampling/sample_line.h"

namespace onefold {
namespace {

// Why these may be the wrong column's. Empty if they look like labels.
std::string doubt_about_labels(const std::vector<Prompt>& prompts, bool are_for_maths) {
  constexpr size_t kFewestJudged = 4;
  constexpr size_t kLongestAnswer = 100;
  const auto most_are = [&](const auto& is_so) {
    return 2 * std::ranges::count_if(prompts, is_so) > std::ssize(prompts);
  };
  const auto is_the_prompt = [](const Prompt& prompt) {
    return prompt.label == (prompt.content.is_array() ? prompt.content.back()["content"] : prompt.content);
  };
  const auto is_no_number = [](const Prompt& prompt) {
    const std::string label = to_plain_text(prompt.label);
    const std::string answer = grade("math", label, {}).answer.value_or(label);
    return answer.size() > kLongestAnswer ||
           (answer.size() > 1 && answer.find_first_of("0123456789\\") == kNowhere);
  };
  if (most_are(is_the_prompt)) return "are the prompts themselves";
  if (most_are([](const Prompt& prompt) { return trimmed(to_plain_text(prompt.label)).empty(); }))
    return "are mostly empty";
  if (are_for_maths && most_are(is_no_number)) return "are mostly no numbers or formulas";
  const auto is_as_first = [&](const Prompt& prompt) { return prompt.label == prompts[0].label; };
  return prompts.size() >= kFewestJudged && std::ranges::all_of(prompts, is_as_first) ? "are all the same"
                                                                                      : "";
}

Json sample_for(const Prompt& prompt, const Encoder& encoder) {
  Trajectory answer{.prompt_index = prompt.index,
                    .prompt_length = std::ssize(prompt.tokens),
                    .tokens = prompt.tokens,
                    .finish_reason = FinishReason::kStop,
                    .images = prompt.images};
  std::ranges::copy(encoder.tokenizer().encode(to_plain_text(prompt.label), /*add_special_tokens=*/false).ids,
                    std::back_inserter(answer.tokens));
  answer.loss_mask.resize(answer.tokens.size());
  Json sample = sample_line(answer, prompt);
  sample["row"] = prompt.row;
  return sample;
}

void add_values(const Rewarded& result, const Prompt& prompt, Findings& findings) {
  for (const auto& [name, reward] : result.by_name) {
    if (findings.json["rewards"].contains(name)) continue;
    findings.json["rewards"][name] = reward;
    findings.add_line("reward", formatted("{} gives {:.4g} to {} row {}", name, reward,
                                          prompt.label.is_null() ? "a made-up answer for" : "the label of",
                                          prompt.index + 1));
    if (reward > 0 || prompt.label.is_null()) continue;
    findings.add_warning(
        formatted("the reward {} gives {:.4g} to an answer that is the label itself; unless it asks for a "
                  "format, check the function and --label-key",
                  name, reward));
  }
}

// A function may need what only an episode has, but no episode adds a column.
void add_fault(const RewardFault& fault, bool has_episodes, Findings& findings) {
  const auto lacks = [&](std::string_view column) {
    return fault.evidence.find(formatted("no column \"{}", column)) != kNowhere;
  };
  if (!LogSink::is_new(fault.kind)) return;
  if (!has_episodes || (lacks("") && !lacks("environments\"") && !lacks("messages\""))) {
    findings.problems.push_back(fault.evidence);
  } else {
    findings.add_warning("with a plain answer in place of an episode, " + fault.evidence);
  }
}

void try_on_labels(const Rewards& rewards, const std::vector<Prompt>& prompts, const Encoder& encoder,
                   bool has_episodes, Findings& findings) {
  constexpr size_t kMostKindsOfRow = 8;
  std::set<std::string> tried;
  findings.json["rewards"] = Json::object();
  for (const Prompt& prompt : prompts) {
    if (tried.size() == kMostKindsOfRow || !tried.insert(key_list(prompt.row)).second) continue;
    const Rewarded result = rewards.score_label(sample_for(prompt, encoder));
    add_values(result, prompt, findings);
    for (const RewardFault& fault : result.faults) add_fault(fault, has_episodes, findings);
  }
  for (const std::string& name : rewards.names()) {
    if (!findings.json["rewards"].contains(name))
      findings.unchecked.push_back(
          formatted("the reward {}, which gave no value for any row that was tried", name));
  }
}

}  // namespace

void check_labels(const std::vector<Prompt>& prompts, const GrpoOptions& job, const Encoder& encoder,
                  Findings& findings) {
  const Prompt& first = prompts[0];
  const std::string text = label_text(first, job.reward.label_key);
  findings.add_line("data", formatted("{}; the columns are {}", text, key_list(first.row)));
  if (first.label.is_null()) return;
  findings.json["label_key"] = label_key_of(first.row, job.reward.label_key);
  const auto is_for_maths = [](const std::string& type) {
    return Flag{type}.is_one_of("math dapo deepscaler");
  };
  if (const std::string doubt =
          doubt_about_labels(prompts, std::ranges::any_of(job.reward.types, is_for_maths));
      !doubt.empty()) {
    findings.add_warning(formatted("the {}, {}; if another of {} has them, name it with --label-key", text,
                                   doubt, key_list(first.row)));
  }
  const int64_t limit = job.rollout.max_response_length;
  const int64_t too_long = std::ranges::count_if(prompts, [&](const Prompt& prompt) {
    return prompt.label.is_string() &&
           std::ssize(encoder.tokenizer().encode(prompt.label, /*add_special_tokens=*/false).ids) >= limit;
  });
  if (too_long == 0) return;
  findings.add_warning(
      formatted("{} of {} fill --rollout-max-response-len {}, so answers as long will be cut off; raise it",
                too_long, counted(std::ssize(prompts), "label"), limit));
}

void check_rewards(const std::vector<Prompt>& prompts, const GrpoOptions& job, const CommandLine& line,
                   const Encoder& encoder, Files& files, Findings& findings) {
  RewardOptions options = job.reward;
  if (std::erase_if(options.custom,
                    [&](const std::string& source) { return findings.lacks_file_of(source); }) > 0)
    options.weights.clear();
  if (!options.model.empty()) findings.unchecked.emplace_back("the reward model's scores");
  if (options.types.empty() && options.custom.empty()) return;
  if (prompts.empty()) {
    findings.unchecked.emplace_back("the rewards, for lack of a row");
    return;
  }
  const bool has_episodes = job.rollout.episodes.kind() != EpisodeKind::kAnswer;
  findings.noting_refusal(
      [&] { try_on_labels(options.build(line, files), prompts, encoder, has_episodes, findings); });
}

}  // namespace onefold
