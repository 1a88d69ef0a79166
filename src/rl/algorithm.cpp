#include "rl/algorithm.h"

#include "train/scorer.h"

namespace onefold {
namespace {

void give_teacher_prompts(const std::vector<Experience*>& experiences, const TeacherText& text,
                          const std::function<Prompt(int64_t)>& prompt_of) {
  for (const Experience* last = nullptr; Experience* const experience : experiences) {
    const int64_t group = experience->trajectory.group;
    experience->teacher_prompt = last != nullptr && last->trajectory.group == group
                                     ? last->teacher_prompt
                                     : text.prompt_for(prompt_of(group));
    last = experience;
  }
}

void measure_frozen_models(Round& round, const Shape& numbers, const RoundModels& models,
                           double temperature) {
  if (models.reference != nullptr) {
    round.measure(numbers, {stream::kReferenceLogprobs}, /*with_routes=*/false, [&](const Dealt& own) {
      const auto [model, options] = models.reference->load();
      return score_passes(*model, own.passes(), {temperature}, options).narrow(0, 1, 1);
    });
  }
  if (models.teacher != nullptr) {
    round.measure(numbers, {stream::kTeacherLogprobs}, /*with_routes=*/false,
                  [&](const Dealt& own) { return models.teacher->logprobs(own, temperature).unsqueeze(0); });
  }
}

void measure_policy(Round& round, const Shape& numbers, bool with_full, const Decoder& policy,
                    double temperature) {
  std::vector<std::string> streams{stream::kOldLogprobs};
  if (with_full) streams.emplace_back(stream::kOldFullLogprobs);
  round.measure(numbers, streams, /*with_routes=*/true,
                [&](const Dealt& own) { return score_passes(policy, own.passes(), {temperature}); });
}

// By sample.
std::vector<double> kl_penalties(const Round& round, double coefficient) {
  std::vector<double> penalties(round.size());
  for (const int64_t i : round.rewarded(0, round.size())) {
    const auto sum = [&](const char* name) {
      const std::vector<float>& values = round.experiences()[i].stream(name);
      return std::accumulate(values.begin(), values.end(), 0.0);
    };
    penalties[round.sample_of(i)] +=
        coefficient * (sum(stream::kOldFullLogprobs) - sum(stream::kReferenceLogprobs));
  }
  return penalties;
}

}  // namespace

void add_to_round(Round& round, std::vector<AnswerGroup>& groups, bool completes_round,
                  const Algorithm& algorithm, const RoundModels& models,
                  const std::function<Prompt(int64_t group)>& prompt_of) {
  const double temperature = algorithm.loss.temperature;
  const int64_t first = round.size();
  round.add(groups);
  const Shape added = round.trained(first, round.size());
  if (models.teacher != nullptr) give_teacher_prompts(round.select(added), models.teacher->text(), prompt_of);
  if (algorithm.distillation_beta) return;

  const Shape measured = algorithm.answer_kl != 0 ? round.rewarded(first, round.size()) : added;
  measure_frozen_models(round, measured, models, temperature);
  if (algorithm.needs_old_logprobs()) {
    measure_policy(round, measured, /*with_full=*/true, models.policy, temperature);
    // With its own as the old ones, the first step's ratios are exactly 1.
    for (Experience* experience : round.select(round.trained(0, round.first_of_later_steps())))
      experience->streams.erase(stream::kOldLogprobs);
  }
  assign_advantages(
      groups, algorithm.advantages,
      algorithm.answer_kl == 0 ? std::vector<double>() : kl_penalties(round, algorithm.answer_kl));
  round.set_advantages(groups);
  if (algorithm.by_token) assign_token_advantages(round.select(added), *algorithm.by_token);
  if (completes_round && !algorithm.needs_old_logprobs())
    measure_policy(round, round.passed_in_later_steps(), /*with_full=*/models.teacher != nullptr,
                   models.policy, temperature);
}

}  // namespace onefold
