#include "report/concerns.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"
#include "report/run_files.h"

namespace onefold {
namespace {

constexpr size_t kRoundsJudged = 3;
constexpr int64_t kStepsToWait = 5;
constexpr int64_t kUnhealthyStepsJudged = 3;
constexpr double kMost = 0.5;
constexpr double kRounding = 1e-9;
// Entropy has collapsed when it is below both: in nats, and as a share of the highest so far.
constexpr double kLowEntropy = 0.1;
constexpr double kLowShareOfEntropy = 0.2;
constexpr double kWideGap = 0.1;
constexpr double kRiseOfValidationLoss = 1.1;

}  // namespace

double number_of(const Json& metrics, const std::string& name) {
  const Json& value = member(metrics, name);
  return value.is_number() ? value.get<double>() : 0;
}

double waiting_seconds(const Json& metrics) {
  const double share = number_of(metrics, "perf/wait_time_ratio");
  if (share < 1) return number_of(metrics, "perf/train_time") * share / (1 - share);
  return number_of(metrics, "perf/step_time") - number_of(metrics, "perf/update_weights_time");
}

std::vector<Concern> Concerns::add(const Json& metrics, bool is_last) {
  const auto known = std::ssize(all_);
  step_ = static_cast<int64_t>(number_of(metrics, "step"));
  if (first_.is_null()) first_ = metrics;
  if (metrics.contains("train/reward_accuracy")) judge_pairs(metrics, is_last);
  if (metrics.contains("rollout/round")) add_to_rounds(metrics);
  if (rounds_.size() == kRoundsJudged || ((is_last || step_ >= kStepsToWait) && !rounds_.empty())) {
    judge_answers();
    judge_each_reward();
    judge_episodes();
    judge_policy();
    judge_judges(metrics);
    if (metrics.contains("sync/version")) judge_balance();
  }
  for (const Json& evaluated : {start_of(metrics), metrics}) {
    judge_validation(evaluated);
    judge_evaluation(evaluated);
  }
  judge_gradients(metrics, is_last);
  judge_health(metrics, is_last);
  if (metrics.contains("rollout/reward_changed")) {
    set("The reward has changed", true, [&] {
      return formatted("the reward was changed before step {}; compare rewards only on one side of that step",
                       step_);
    });
  }
  return {all_.begin() + known, all_.end()};
}

void Concerns::add_to_rounds(const Json& metrics) {
  if (rounds_.empty() || rounds_.back().metrics["rollout/round"] != metrics["rollout/round"]) {
    const char* const name = "rollout/raw_reward";
    if (!rounds_.empty())
      reward_jitter_.add(std::abs(number_of(metrics, name) - number_of(rounds_.back().metrics, name)));
    rounds_.emplace_back();
  }
  if (rounds_.size() > kRoundsJudged) rounds_.pop_front();
  RoundFigures& round = rounds_.back();
  round.metrics.update(metrics);
  highest_entropy_ = std::max(highest_entropy_, number_of(metrics, "train/entropy"));
  if (metrics.contains("rollout/reward_changed")) histories_.clear();
  for (const auto& [name, deviation] : metrics.items()) {
    constexpr std::string_view kPrefix = "rollout/reward_std/";
    if (!name.starts_with(kPrefix)) continue;
    const std::string reward = name.substr(kPrefix.size());
    const double mean = number_of(metrics, "rollout/reward/" + reward);
    const auto number = static_cast<int64_t>(number_of(metrics, "rollout/round"));
    RewardHistory& history = histories_.try_emplace(reward, RewardHistory{mean, mean}).first->second;
    if (deviation != 0 || std::abs(history.latest - mean) > kRounding) history.last_varied = number;
    history.latest = mean;
    history.lowest = std::min(history.lowest, mean);
  }
  // In the first round the trainer has nothing to do but wait.
  if (metrics["rollout/round"] == 1) return;
  round.seconds += number_of(metrics, "perf/step_time");
  round.waiting_seconds += waiting_seconds(metrics);
  round.sampling_seconds += number_of(metrics, "perf/rollout_time");
}

double Concerns::mean_of(const std::string& name) const {
  Mean mean;
  for (const RoundFigures& round : rounds_) {
    if (member(round.metrics, name).is_number()) mean.add(number_of(round.metrics, name));
  }
  return mean.value();
}

void Concerns::judge_answers() {
  const bool has_teacher = rounds_.back().metrics.contains("train/teacher_kl");
  set("Rewards are all equal", !has_teacher && mean_of("rollout/zero_std_ratio") == 1, [&] {
    return formatted(
        "for {} every group's rewards were equal, so there is no gradient and nothing is learnt (mean reward "
        "{:.2f}); look at rollouts/ to see whether the prompts are too easy or too hard, or the reward "
        "misreads the answers",
        counted(std::ssize(rounds_), "round"), mean_of("rollout/raw_reward"));
  });
  const double cut_off = mean_of("rollout/truncated_ratio");
  set("Most answers are cut off", !ignores_ends_ && cut_off > kMost, [&] {
    return formatted(
        "{:.0f}% of the answers are cut off; raise --rollout-max-response-len, or ask for shorter ones",
        100 * cut_off);
  });
  const double unanswered = mean_of("rollout/no_answer_ratio");
  set("No answer is found", unanswered > kMost, [&] {
    return formatted(
        "no answer found in {:.0f}% of the responses; have the prompt or --system ask for the form that the "
        R"(reward reads, such as \boxed{{}} or an "Answer:" line)",
        100 * unanswered);
  });
  const double failures = mean_of("rollout/reward_failures") - mean_of("rollout/episode_failures");
  set("Rewards fail", failures >= 1, [&] {
    return formatted(
        "the reward fails for {:.3g} samples per round, which are not trained on; logs/ has the reasons",
        failures);
  });
}

void Concerns::judge_each_reward() {
  const Json& metrics = rounds_.back().metrics;
  for (const auto& [name, history] : histories_) {
    const bool is_extra = name.find('/') != kNowhere;
    // One that has become constant at its best has merely been learnt. An extra key may be a fixed setting.
    const bool has_died =
        history.last_varied <= static_cast<int64_t>(number_of(rounds_.front().metrics, "rollout/round")) &&
        mean_of("rollout/reward_std/" + name) == 0 && history.latest <= history.lowest + kRounding;
    const bool is_stuck = (history.last_varied == 0 || has_died) && (!is_extra || history.latest <= 0);
    set(formatted("The reward {} never varies", name), is_stuck, [&, &name = name, &history = history] {
      return formatted(
          "the reward {} has been {:.4g} for every answer {}; {}check it and the labels' column "
          "(--label-key)",
          name, history.latest, history.last_varied == 0 ? "so far" : "of the last rounds",
          is_extra ? "if that key should vary, " : "it teaches nothing, so ");
    });
  }
  for (const auto& [metric, share] : metrics.items()) {
    constexpr std::string_view kPrefix = "rollout/reward_scored_ratio/";
    if (!metric.starts_with(kPrefix)) continue;
    const std::string name = metric.substr(kPrefix.size());
    // An agent need not give one.
    if (name == "agent") continue;
    set(formatted("The reward {} scores nothing", name), !histories_.contains(name), [&] {
      return formatted(
          "the reward {} has returned None or failed for every answer so far; check the columns that it "
          "reads",
          name);
    });
  }
}

void Concerns::judge_gradients(const Json& metrics, bool is_last) {
  constexpr int64_t kFewestSteps = 3;
  if (!member(metrics, "train/grad_norm").is_number()) return;
  lacked_gradient_.push_back(metrics["train/grad_norm"] == 0);
  if (std::ssize(lacked_gradient_) > kStepsToWait) lacked_gradient_.pop_front();
  const int64_t lacked = std::ranges::count(lacked_gradient_, true);
  // If it is every group, that is the concern.
  const bool is_explained = mean_of("rollout/zero_std_ratio") == 1;
  const int64_t enough = is_last ? std::min(kFewestSteps, std::ssize(lacked_gradient_)) : kFewestSteps;
  set("Steps have no gradient", lacked >= enough && !is_explained, [&] {
    return formatted(
        "{} of the last {} had no gradient; {}", lacked, counted(std::ssize(lacked_gradient_), "step"),
        rounds_.empty() ? "check what is trained with onefold inspect"
                        : "their answers were cut off, masked or rewarded alike, so look at rollouts/, "
                          "and raise --global-batch-size or pass --dynamic-sampling");
  });
}

// A fall counts from one standard error below the start, or two below the best, which had luck on its side.
void Concerns::judge_evaluation(const Json& metrics) {
  if (rounds_.empty()) return;
  const double reward = mean_of("rollout/raw_reward");
  // About a standard error of the difference between two such means.
  const double noise = 0.7 * reward_jitter_.value();
  std::optional<std::string> finding;
  bool is_evaluated = false;
  for (const auto& [name, value] : metrics.items()) {
    // An extra key, as in eval/SET/reward/FUNCTION/KEY, may be one that should fall.
    if (!name.starts_with("eval/") || !metrics.contains(name + "/ci_low") ||
        std::ranges::count(name, '/') > 3)
      continue;
    is_evaluated = true;
    const Evaluated now{number_of(metrics, name), static_cast<int64_t>(number_of(metrics, "step")), reward};
    auto& [first, best] = firsts_and_bests_.try_emplace(name, now, now).first->second;
    if (now.score > best.score) best = now;
    const double error = (number_of(metrics, name + "/ci_high") - number_of(metrics, name + "/ci_low")) / 4;
    for (const auto& [then, least_fall] : {std::pair{first, error}, {best, 2 * error}}) {
      if (finding || then.score - now.score <= least_fall || reward - then.reward <= noise) continue;
      finding = formatted(
          "since step {} the reward has risen from {:.3g} to {:.3g}, while {} has fallen from {:.3g} to "
          "{:.3g}; the model may be exploiting a reward, so read the lost prompts in report.html",
          then.step, then.reward, reward, name, then.score, now.score);
    }
  }
  if (is_evaluated)
    set("The reward rises as the evaluation falls", finding.has_value(),
        [&] { return finding.value_or(""); });
}

void Concerns::judge_episodes() {
  constexpr double kNotable = 0.1;
  const double forks = mean_of("rollout/forks");
  set("Episodes fork", forks > 0, [&] {
    return formatted(
        "episodes fork {:.3g} times each, so their pasts are computed again; unless the agent means to "
        "branch, have it send each reply back unchanged, with the same tools",
        forks);
  });
  const double errors = ratio(mean_of("rollout/tool_errors"), mean_of("rollout/tool_calls"));
  set("Tools give errors", errors > kNotable, [&] {
    return formatted(
        "{:.0f}% of the tool calls give an error; look at rollouts/ to see whether the model or the tool is "
        "at fault",
        100 * errors);
  });
  const double limited = mean_of("rollout/limit_ratio");
  set("Episodes hit a limit", !ignores_ends_ && limited > kNotable, [&] {
    return formatted(
        "{:.0f}% of the episodes end at a limit; raise --max-turns, --rollout-max-response-len or "
        "--rollout-max-turn-len",
        100 * limited);
  });
  const double failures = mean_of("rollout/episode_failures");
  set("Episodes fail", failures > 0, [&] {
    return formatted("{:.3g} episodes per round fail, and are not trained on; logs/ has the reasons",
                     failures);
  });
}

void Concerns::judge_policy() {
  const double entropy = mean_of("train/entropy");
  set("Entropy is collapsing",
      entropy > 0 && entropy < std::min(kLowEntropy, kLowShareOfEntropy * highest_entropy_), [&] {
        return formatted(
            "entropy is collapsing, from {:.3g} to {:.3g}, so the model has stopped exploring; unless the "
            "reward is where you want it, lower --lr or raise --entropy-coef",
            highest_entropy_, entropy);
      });
  const double masked = mean_of("train/masked_ratio");
  set("Most tokens are masked", masked > kMost, [&] {
    return formatted(
        "{:.0f}% of the tokens are masked as off-policy, and teach nothing; raise --opsm-delta, or widen "
        "--tis-clip-low and --tis-clip",
        100 * masked);
  });
  const double gap = mean_of("train/train_rollout_logprob_abs_diff");
  set("Sampler and trainer disagree", gap > kWideGap, [&] {
    return formatted(
        "the sampler's and the trainer's log-probs are {:.2f} apart; {}", gap,
        mean_of("rollout/staleness_max") > 0
            ? "lower --max-staleness or --lr"
            : "run onefold doctor, and for a model with experts pass --use-rollout-routing-replay");
  });
}

// A teacher, or a reward model.
void Concerns::judge_judges(const Json& metrics) {
  constexpr double kNotableRise = 2;
  constexpr double kLeastKl = 0.05;
  const bool has_teacher = metrics.contains("train/teacher_kl");
  const double first_kl = number_of(first_, "train/teacher_kl");
  const double kl = mean_of("train/teacher_kl");
  set("The student is leaving the teacher", kl > kLeastKl && kl > kNotableRise * first_kl, [&] {
    return formatted(
        "the KL from the teacher has risen from {:.3g} to {:.3g}; lower --lr, or beside rewards raise "
        "--opd-kl-coef",
        first_kl, kl);
  });
  const double first_length = number_of(first_, "rollout/response_len");
  const double length = mean_of("rollout/response_len");
  set("Answers are growing", (has_teacher || has_reward_model_) && length > kNotableRise * first_length, [&] {
    return formatted(
        "answers have grown from {:.0f} to {:.0f} tokens; look at rollouts/ to see whether {}", first_length,
        length,
        has_teacher ? "they still end, as the teacher's do" : "the reward model merely favours long ones");
  });
}

void Concerns::judge_pairs(const Json& metrics, bool is_last) {
  constexpr size_t kStepsJudged = 20;
  constexpr int64_t kStepsToLearn = 100;
  constexpr double kChance = 0.55;
  constexpr double kNatsLost = 1;
  steps_.push_back(metrics);
  if (steps_.size() > kStepsJudged) steps_.pop_front();
  const auto mean = [&](const char* name) {
    Mean values;
    for (const Json& step : steps_) values.add(number_of(step, name));
    return values.value();
  };
  const double accuracy = mean("train/reward_accuracy");
  const bool has_had_time = steps_.size() == kStepsJudged && (is_last || step_ >= kStepsToLearn);
  set("Pairs are not told apart", has_had_time && accuracy < kChance, [&] {
    return formatted(
        "the chosen answer wins only {:.0f}% of the pairs; check them with onefold inspect, or raise --lr",
        100 * accuracy);
  });
  const double before = number_of(first_, "train/chosen_nll");
  const double now = mean("train/chosen_nll");
  set("Chosen answers are becoming unlikely", now > before + kNatsLost, [&] {
    return formatted(
        "the loss per token of the chosen answers has risen from {:.3g} to {:.3g}, so the model is leaving "
        "both answers behind; pass --rpo-alpha 1, or lower --lr",
        before, now);
  });
}

void Concerns::judge_balance() {
  RoundFigures sum;
  for (const RoundFigures& round : rounds_) {
    sum.seconds += round.seconds;
    sum.waiting_seconds += round.waiting_seconds;
    sum.sampling_seconds += round.sampling_seconds;
  }
  if (sum.seconds == 0) return;
  const double trainer_idle = sum.waiting_seconds / sum.seconds;
  set("The trainer mostly waits", trainer_idle > kMost, [&] {
    return formatted(
        "the trainer waits for samples {:.0f}% of the time; raise --rollout-num-gpus or --max-staleness, or "
        "speed up the reward",
        100 * trainer_idle);
  });
  // Engines that have finished the last rounds ahead of the trainer have no time to report.
  const double engines_idle = 1 - (sum.sampling_seconds / sum.seconds);
  const bool still_sample = rounds_.back().sampling_seconds > 0;
  if (!still_sample) return;
  set("The engines mostly wait", engines_idle > kMost && trainer_idle <= kMost, [&] {
    return formatted(
        "the rollout engines wait for the trainer {:.0f}% of the time; lower --rollout-num-gpus, or drop "
        "--fully-async",
        100 * engines_idle);
  });
}

void Concerns::judge_health(const Json& metrics, bool is_last) {
  const auto streak = static_cast<int64_t>(number_of(metrics, "train/unhealthy_steps"));
  set("The run has diverged", streak >= (is_last ? 1 : kUnhealthyStepsJudged), [&] {
    const auto saved = static_cast<int64_t>(number_of(metrics, "train/healthy_checkpoint"));
    return formatted("the run has looked diverged since step {}, and {}; lower --lr", step_ - streak + 1,
                     saved == 0 ? "has no healthy checkpoint"
                                : formatted("its last healthy checkpoint is checkpoints/step-{:06}", saved));
  });
}

void Concerns::judge_validation(const Json& metrics) {
  if (!member(metrics, "eval/loss").is_number()) return;
  const double loss = metrics["eval/loss"];
  const std::pair<double, int64_t> now{loss, static_cast<int64_t>(number_of(metrics, "step"))};
  const auto lowest = std::min(lowest_validation_loss_.value_or(now), now);
  lowest_validation_loss_ = lowest;
  set("The validation loss is rising", loss > kRiseOfValidationLoss * lowest.first, [&] {
    return formatted(
        "the validation loss has risen from {:.4f} at step {} to {:.4f}; train for fewer steps, or pass "
        "--keep-best eval/loss",
        lowest.first, lowest.second, loss);
  });
}

void Concerns::set(const std::string& name, bool holds, const std::function<std::string()>& describe) {
  const auto known = std::ranges::find(all_, name, &Concern::name);
  if (known == all_.end()) {
    if (holds) all_.push_back({name, describe(), step_, step_});
  } else if (holds) {
    *known = {name, describe(), known->first_step, step_};
  } else {
    known->is_present = false;
  }
}

}  // namespace onefold
