#include "commands/planning/inputs.h"

#include "rewards/builtin_rewards.h"
#include "run/data_loader.h"
#include "sampling/sample_line.h"

namespace onefold {
namespace {

constexpr int64_t kRowsSampled = 1000;

// A model may be a config file alone.
Encoder encoder_of(const ModelSource& source, const TextOptions& text,
                   std::optional<int64_t> most_tokens = {}) {
  return source.make_encoder(source.pretrained().has_tokenizer() ? text : TextOptions(), most_tokens);
}

// Those that can be read here and now.
std::vector<std::string> readable(const std::vector<std::string>& specs, const Encoder& encoder,
                                  Findings& findings) {
  std::vector<std::string> found;
  for (const std::string& spec : specs) {
    const std::string path = DataSpec::parse(spec).path;
    if (!fs::exists(path) && could_be_hub_id(path)) {
      findings.unchecked.push_back(spec + ", which is no file here and may be on a hub");
    } else if (!fs::exists(path)) {
      findings.add_warning(formatted("{} does not exist here, so its rows are not checked", path));
      findings.unchecked.push_back(spec + ", which does not exist here");
    } else if (fs::is_other(path) || !encoder.has_tokenizer()) {
      findings.unchecked.push_back(
          spec + (fs::is_other(path) ? ", which is a pipe" : ", since --model has no tokenizer"));
    } else {
      found.push_back(spec);
    }
  }
  return found;
}

void noting_refusal(Findings& findings, const std::function<void()>& check) {
  try {
    check();
  } catch (const Refusal& error) {
    findings.problems.emplace_back(error.what());
  }
}

void add_lengths(const std::string& name, Shape lengths, const std::string& option, int64_t limit,
                 Findings& findings) {
  if (lengths.empty()) return;
  std::ranges::sort(lengths);
  const int64_t over = lengths.end() - std::ranges::upper_bound(lengths, limit);
  const int64_t median = lengths[lengths.size() / 2];
  const int64_t most = lengths[lengths.size() * 95 / 100];
  findings.add_line(
      "data", formatted("{} {}: median {} tokens, 95% up to {}, longest {}; {} over {} {}", lengths.size(),
                        name, median, most, lengths.back(), over, option, limit));
  findings.json["lengths"][name] = {{"rows", lengths.size()},    {"median", median}, {"p95", most},
                                    {"longest", lengths.back()}, {"limit", limit},   {"over_limit", over}};
}

void note_the_rest(const RowCount& read, int64_t kept, Findings& findings) {
  if (read.rows >= kRowsSampled || (kept < read.rows && read.warnings.empty()))
    findings.unchecked.push_back(formatted("the rows after the first {}", kept));
}

template <typename T>
int64_t check_samples(Records<T> rows, const std::string& name, const DatasetOptions& data,
                      Findings& findings) {
  Shape lengths;
  rows.each([&](const T& row) { lengths.push_back(row.length()); });
  add_lengths(name, lengths, "--max-length", data.max_length.value_or(kDefaultMaxLength), findings);
  note_the_rest(rows.source(), rows.size(), findings);
  keep_trainable(rows, data.max_length);
  return rows.source().largest_image;
}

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

void try_on_a_label(const Rewards& rewards, const Prompt& prompt, const GrpoOptions& job,
                    const Encoder& encoder, Findings& findings) {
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
  const Rewarded result = rewards.score_label(sample);
  findings.json["rewards"] = result.by_name;
  for (const auto& [name, reward] : result.by_name) {
    findings.add_line("reward",
                      formatted("{} gives {:.4g} to the label of row {}", name, reward, prompt.index + 1));
    if (reward > 0 || prompt.label.is_null()) continue;
    findings.add_warning(
        formatted("the reward {} gives {:.4g} to an answer that is the label itself; unless it asks for a "
                  "format, check the function and --label-key",
                  name, reward));
  }
  for (const RewardFault& fault : result.faults) {
    if (job.rollout.episodes.kind() == EpisodeKind::kAnswer) {
      findings.problems.push_back(fault.evidence);
    } else {
      findings.unchecked.push_back(
          formatted("the reward {}, which fails without an episode", fault.function));
    }
  }
}

void check_rewards(const std::vector<Prompt>& prompts, const GrpoOptions& job, const CommandLine& line,
                   const Encoder& encoder, Files& files, Findings& findings) {
  RewardOptions options = job.reward;
  const auto is_missing = [&](const std::string& source) {
    const std::string file = source.substr(0, source.rfind(':'));
    if (!file.ends_with(".py") || fs::exists(file)) return false;
    findings.add_warning(formatted("{} does not exist here, so its reward is not checked", file));
    findings.unchecked.push_back(source + ", which does not exist here");
    return true;
  };
  if (std::erase_if(options.custom, is_missing) > 0) options.weights.clear();
  if (!options.model.empty()) findings.unchecked.emplace_back("the reward model's scores");
  if (options.types.empty() && options.custom.empty()) return;
  if (prompts.empty()) {
    findings.unchecked.emplace_back("the rewards, for lack of a row");
    return;
  }
  noting_refusal(findings,
                 [&] { try_on_a_label(options.build(line, files), prompts[0], job, encoder, findings); });
}

}  // namespace

SampledRows check_rows(const OfflineOptions& job, const ModelSource& source, Files& files,
                       Findings& findings) {
  const DatasetOptions& data = job.data;
  if (data.datasets.empty()) findings.unchecked.emplace_back("the data, since there is no --dataset");
  if (data.datasets.empty() && data.validation_sets.empty()) return {};
  const Encoder encoder = encoder_of(source, job.training.text, data.longest_text());
  DataLoader loader(source, job.training.text, encoder, files);
  loader.read_only_first(kRowsSampled);
  SampledRows sampled;
  for (const RowUse use : {RowUse::kTraining, RowUse::kHeldOut}) {
    const bool trains = use == RowUse::kTraining;
    const std::vector<std::string> specs =
        readable(trains ? data.datasets : data.validation_sets, encoder, findings);
    const std::string name = formatted("{}{}", trains ? "" : "held-out ", job.has_pairs ? "pairs" : "rows");
    if (specs.empty()) continue;
    noting_refusal(findings, [&] {
      const PairRules rules{source.spec().is_reward_model, source.pretrained().padding_token()};
      const int64_t largest =
          job.has_pairs ? check_samples(loader.pairs(specs, use, rules), name, data, findings)
                        : check_samples(loader.examples(specs, use, data.rules()), name, data, findings);
      sampled.largest_image = std::max(sampled.largest_image, largest);
    });
  }
  return sampled;
}

SampledRows check_prompts(const GrpoOptions& job, const CommandLine& line, const ModelSource& source,
                          Files& files, Findings& findings) {
  const RolloutOptions& rollout = job.rollout;
  if (rollout.episodes.kind() != EpisodeKind::kAnswer)
    findings.unchecked.emplace_back("the tools, the environment or the agent, and what they add to a prompt");
  if (rollout.prompt_data.empty()) {
    findings.unchecked.emplace_back("the data and the rewards, since there is no --prompt-data");
    return {};
  }
  const Encoder encoder = encoder_of(source, rollout.episodes.text_options(job.training.text));
  DataLoader loader(source, job.training.text, encoder, files);
  loader.read_only_first(kRowsSampled);
  PromptRules rules = rollout.prompt_rules(source.spec(), job.reward, {});
  const int64_t limit = std::exchange(rules.max_length, std::numeric_limits<int64_t>::max());
  SampledRows sampled;
  const auto read = [&](const std::string& name, const std::vector<std::string>& given, RowUse use) {
    std::vector<Prompt> prompts;
    const std::vector<std::string> specs = readable(given, encoder, findings);
    if (specs.empty()) return prompts;
    noting_refusal(findings, [&] {
      Records<Prompt> rows = loader.prompts(specs, use, rules);
      Shape lengths;
      rows.each([&](const Prompt& prompt) { lengths.push_back(std::ssize(prompt.tokens)); });
      add_lengths(name, lengths, "--rollout-max-prompt-len", limit, findings);
      note_the_rest(rows.source(), rows.size(), findings);
      keep_short(rows, limit);
      prompts = rows.all();
    });
    sampled = {std::max(sampled.longest_prompt, longest_of(prompts)),
               std::max(sampled.largest_image, largest_image_of(prompts))};
    return prompts;
  };
  const std::vector<Prompt> prompts = read("prompts", rollout.prompt_data, RowUse::kTraining);
  const std::vector<std::string> sets = job.evaluation.sources();
  for (size_t i = 0; i < sets.size(); i += 2) read("prompts of " + sets[i], {sets[i + 1]}, RowUse::kHeldOut);
  if (!prompts.empty() && !job.reward.is_empty()) check_labels(prompts, job, encoder, findings);
  check_rewards(prompts, job, line, encoder, files, findings);
  return sampled;
}

}  // namespace onefold
