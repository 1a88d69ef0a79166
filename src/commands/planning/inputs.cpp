#include "commands/planning/inputs.h"

#include "commands/planning/rewards.h"
#include "run/data_loader.h"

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
    if (!fs::exists(path) && could_be_hub_id(path) && !fs::exists(fs::path(path).parent_path())) {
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

// The job's own check of the lengths. What it says of a part of the rows need not hold for all.
template <typename T>
void drop_as_the_job_would(Records<T>& rows, Findings& findings, const std::function<void()>& drop) {
  const RowCount& read = rows.source();
  const bool is_part = read.rows >= kRowsSampled || (rows.size() < read.rows && read.warnings.empty());
  if (is_part) findings.unchecked.push_back(formatted("the rows after the first {}", rows.size()));
  try {
    drop();
  } catch (const Refusal& error) {
    if (!is_part) throw;
    findings.add_warning(formatted("of the first rows alone, {}", error.what()));
  }
}

template <typename T>
int64_t check_samples(Records<T> rows, const std::string& name, const DatasetOptions& data,
                      Findings& findings) {
  Shape lengths;
  rows.each([&](const T& row) { lengths.push_back(row.length()); });
  add_lengths(name, lengths, "--max-length", data.max_length.value_or(kDefaultMaxLength), findings);
  drop_as_the_job_would(rows, findings, [&] { keep_trainable(rows, data.max_length); });
  return rows.source().largest_image;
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
    findings.noting_refusal([&] {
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
  for (const std::string& source : rollout.episodes.tools) findings.lacks_file_of(source);
  for (const std::string& source : {rollout.episodes.environment, rollout.episodes.gym})
    findings.lacks_file_of(source);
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
    findings.noting_refusal([&] {
      Records<Prompt> rows = loader.prompts(specs, use, rules);
      Shape lengths;
      rows.each([&](const Prompt& prompt) { lengths.push_back(std::ssize(prompt.tokens)); });
      add_lengths(name, lengths, "--rollout-max-prompt-len", limit, findings);
      drop_as_the_job_would(rows, findings, [&] { keep_short(rows, limit); });
      prompts = rows.all();
    });
    sampled = {std::max(sampled.longest_prompt, longest_of(prompts)),
               std::max(sampled.largest_image, largest_image_of(prompts))};
    return prompts;
  };
  std::vector<Prompt> prompts = read("prompts", rollout.prompt_data, RowUse::kTraining);
  if (!prompts.empty() && !job.reward.is_empty()) check_labels(prompts, job, encoder, findings);
  if (!prompts.empty()) findings.noting_refusal([&] { job.check_has_a_signal(); });
  const std::vector<std::string> sets = job.evaluation.sources();
  for (size_t i = 0; i < sets.size(); i += 2)
    std::ranges::move(read("prompts of " + sets[i], {sets[i + 1]}, RowUse::kHeldOut),
                      std::back_inserter(prompts));
  check_rewards(prompts, job, line, encoder, files, findings);
  return sampled;
}

void check_output(const OutputOptions& output, Host& host, Findings& findings) try {
  if (!output.keep_best.empty())
    findings.unchecked.emplace_back("--keep-best, which the job checks before it loads the weights");
  const RunFolder folder(output, host);
  host.observer.check_trackers(output.report_to);
} catch (const Refusal& error) {
  findings.add_warning(formatted("on this machine the job would be refused: {}", error.what()));
}

}  // namespace onefold
