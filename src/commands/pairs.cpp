#include "commands/commands.h"
#include "commands/offline_job.h"
#include "commands/options/pair_options.h"
#include "preference/pair_loop.h"

namespace onefold {
namespace {

// The most tokens in both sides of a pair.
int64_t longest_pair(const Splits<Pair>& data, const ModelSpec& spec) {
  const int64_t unit = token_unit(spec);
  int64_t longest = 0;
  int64_t longest_side = 0;
  int64_t lost_reasoning = 0;
  data.training.each([&](const Pair& pair) {
    longest = std::max(longest, (ceil_div(pair.chosen.length(), unit) * unit) + pair.rejected.length());
    longest_side = std::max(longest_side, pair.length());
    lost_reasoning += pair.chosen.lost_reasoning || pair.rejected.lost_reasoning ? 1 : 0;
  });
  warn_if_beyond_context(longest_side, spec.max_positions);
  if (lost_reasoning > 0)
    warn("in {} the chat template leaves out an answer's reasoning", counted(lost_reasoning, "pair"));
  note("data     {}{}", counted(data.training.size(), "pair"),
       data.validation ? formatted("; {} for validation", data.validation->size()) : "");
  return longest;
}

void train_on_pairs(const PairOptions& options, const OfflineJob& job, Host& host) {
  const TrainingOptions& training = options.training;
  ModelSource& source = job.source;
  const Encoder encoder =
      source.make_encoder(training.text, options.data.max_length.value_or(kDefaultMaxLength));
  if (source.spec().is_reward_model && !training.text.apply_chat_template && encoder.has_tokenizer() &&
      encoder.tokenizer().has_chat_template())
    warn(
        "grpo will read this reward model's conversations through its chat template, which training leaves "
        "out");
  const DataLoader loader(source, training.text, encoder, host.files, job.rank.world());
  const PairRules rules{source.spec().is_reward_model, source.pretrained().padding_token()};
  const Splits<Pair> data(
      options.data, training.model.seed,
      [&](const std::vector<std::string>& specs, RowUse use) { return loader.pairs(specs, use, rules); });

  const int64_t pairs = data.training.size();
  const JobPlan plan = job.plan(longest_pair(data, source.spec()), pairs, data.largest_image());
  if (encoder.has_tokenizer() && !rules.scores_whole) {
    note("sample   the first pair prefers {} to {}", trained_text(data.training[0].chosen, encoder),
         trained_text(data.training[0].rejected, encoder));
  }
  const std::string training_fingerprint = fingerprint(data.training);
  RunConfig config = options.run_config(plan.workload(), ceil_div(pairs, job.batch_size),
                                        training_fingerprint, data.validation.has_value());
  config.stop_tokens = encoder.stop_tokens();
  if (data.validation) config.comparable_metrics.emplace_back("eval/reward_accuracy");
  TrainingRun run(plan, config, job.rank.line(), job.folder, source, host);
  PairLoop loop(run, data,
                {options.loss(),
                 {pairs, options.shuffle, training.model.seed},
                 job.batch_size,
                 config.total_steps(),
                 training_fingerprint});
  loop.score_reference(source, host.console);
  run.train(loop);
}

void run_pair_job(const PairOptions& options, const CommandLine& line, Host& host) {
  run_offline_job(options, line, {{"beta", options.loss().beta}}, host,
                  [&](const OfflineJob& job) { train_on_pairs(options, job, host); });
}

}  // namespace

void run_dpo(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<DpoOptions>(
      {"dpo", "--model runs/sft/final --dataset pairs.jsonl --output-dir runs/dpo"}, arguments, host.files);
  run_pair_job(options, line, host);
}

void run_rm(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<RmOptions>(
      {"rm", "--model runs/sft/final --dataset pairs.jsonl --output-dir runs/rm"}, arguments, host.files);
  run_pair_job(options, line, host);
}

}  // namespace onefold
