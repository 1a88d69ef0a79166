#include "rl/round.h"

#include <charconv>

#include "train/scorer.h"

namespace onefold {
namespace {

Sample sample_of(const Trajectory& trajectory) {
  return {.tokens = trajectory.tokens,
          .is_target = trajectory.loss_mask,
          .cutoffs = trajectory.cutoffs,
          .routes = trajectory.routes,
          .identity = (RandomKey(trajectory.group) / trajectory.sample).bits32()};
}

// A large round has hundreds of millions of routes, too many for a JSON value each. They are four hexadecimal
// digits each instead.
constexpr size_t kRouteDigits = 4;

std::string routes_text(const std::vector<uint16_t>& routes) {
  std::string text;
  for (const uint16_t expert : routes) text += formatted("{:0{}x}", expert, kRouteDigits);
  return text;
}

std::vector<uint16_t> routes_from(const std::string& text) {
  std::vector<uint16_t> routes(text.size() / kRouteDigits);
  for (size_t i = 0; i < routes.size(); ++i) {
    std::from_chars(text.data() + (i * kRouteDigits), text.data() + ((i + 1) * kRouteDigits), routes[i],
                    /*base=*/16);
  }
  return routes;
}

}  // namespace

void Round::add(const std::vector<AnswerGroup>& groups) {
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& trajectory : group) experiences_.push_back({trajectory});
  }
}

// Only what training reads.
Json Round::to_json() const {
  Json samples = Json::array();
  for (const auto& [trajectory, old_logprobs, reference_logprobs] : experiences_) {
    samples.push_back({{"group", trajectory.group},
                       {"sample", trajectory.sample},
                       {"tokens", trajectory.tokens},
                       {"loss_mask", trajectory.loss_mask},
                       {"logprobs", trajectory.logprobs},
                       {"cutoffs", trajectory.cutoffs},
                       {"truncated", trajectory.truncated()},
                       {"advantage", trajectory.advantage},
                       {"old_logprobs", old_logprobs},
                       {"reference_logprobs", reference_logprobs}});
    if (trajectory.raw_reward) samples.back()["raw_reward"] = *trajectory.raw_reward;
    if (!trajectory.routes.empty()) samples.back()["routes"] = routes_text(trajectory.routes);
  }
  return {{"samples", samples}, {"metrics", metrics_}};
}

Round Round::from_json(const Json& saved, const Rules& rules) {
  Round round(rules);
  round.metrics_ = saved.at("metrics");
  for (const Json& sample : saved.at("samples")) {
    auto& [trajectory, old_logprobs, reference_logprobs] = round.experiences_.emplace_back();
    trajectory.group = member_or<int64_t>(sample, "group", 0);
    trajectory.sample = member_or(sample, "sample", round.size());
    sample.at("tokens").get_to(trajectory.tokens);
    sample.at("loss_mask").get_to(trajectory.loss_mask);
    sample.at("logprobs").get_to(trajectory.logprobs);
    sample.at("cutoffs").get_to(trajectory.cutoffs);
    sample.at("advantage").get_to(trajectory.advantage);
    sample.at("old_logprobs").get_to(old_logprobs);
    sample.at("reference_logprobs").get_to(reference_logprobs);
    trajectory.finish_reason = sample.at("truncated") ? FinishReason::kLength : FinishReason::kStop;
    if (sample.contains("raw_reward")) trajectory.raw_reward = sample["raw_reward"].get<double>();
    trajectory.routes = routes_from(member_or<std::string>(sample, "routes", ""));
  }
  return round;
}

bool Round::is_trained(const Trajectory& trajectory) const {
  return trajectory.raw_reward && (!rules_.mask_truncated || !trajectory.truncated());
}

void Round::measure(int64_t first_sample, std::vector<float> Experience::* field,
                    const std::function<Tensor(Samples)>& score) {
  std::vector<Experience*> chosen;
  std::vector<Sample> samples;
  for (Experience& experience : std::span(experiences_).subspan(first_sample)) {
    if (!is_trained(experience.trajectory)) continue;
    chosen.push_back(&experience);
    samples.push_back(sample_of(experience.trajectory));
  }
  if (samples.empty()) return;
  const auto logprobs = to_vector<float>(score(samples));
  auto next = logprobs.begin();
  for (size_t i = 0; i < chosen.size(); ++i) {
    const auto end = next + samples[i].targets();
    (chosen[i]->*field).assign(std::exchange(next, end), end);
  }
}

void Round::measure_old_logprobs(const Decoder& policy, const MicroBatchLimit& limit, double temperature) {
  measure(rules_.samples_per_step, &Experience::old_logprobs,
          [&](Samples samples) { return score_samples(policy, samples, limit, {temperature}).logprobs; });
}

void Round::measure_reference_logprobs(int64_t first_sample, const Decoder& reference,
                                       const MicroBatchLimit& limit, double temperature) {
  measure(first_sample, &Experience::reference_logprobs, [&](Samples samples) {
    std::vector<Sample> unrouted(samples.begin(), samples.end());
    for (Sample& sample : unrouted) sample.routes = {};
    return score_samples(reference, unrouted, limit, {temperature}, {.use_adapters = false}).full_logprobs;
  });
}

Round::Step Round::step(int64_t index, int64_t first_sample) const {
  Step step;
  const int64_t end = std::min(size(), (index + 1) * rules_.samples_per_step);
  for (int64_t i = std::max(first_sample, index * rules_.samples_per_step); i < end; ++i) {
    if (is_trained(experiences_[i].trajectory)) step.experiences.push_back(&experiences_[i]);
  }
  const auto has_gradient = [&](const Experience* experience) {
    return !rules_.advantage_only || experience->trajectory.advantage != 0;
  };
  std::ranges::stable_partition(step.experiences, has_gradient);
  for (const Experience* experience : step.experiences) {
    step.samples.push_back(sample_of(experience->trajectory));
    step.samples.back().has_gradient = has_gradient(experience);
  }
  return step;
}

}  // namespace onefold
