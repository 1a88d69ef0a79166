#include "report/health.h"

#include <algorithm>
#include <cmath>

#include "report/concerns.h"

namespace onefold {
namespace {

constexpr double kSuspectRise = 2;
constexpr double kDeadlyRise = 5;
// In nats: a loss near 0 doubles by chance.
constexpr double kNoise = 1;
constexpr double kNoSurprise = 0.01;
constexpr double kStepsThatShowASpread = 3;

bool is_of_rl(const Json& metrics) { return metrics.contains("rollout/round"); }

double surprise_of(const Json& metrics) {
  if (is_of_rl(metrics)) return number_of(metrics, "train/entropy");
  return number_of(metrics, metrics.contains("train/chosen_nll") ? "train/chosen_nll" : "train/loss");
}

// Although there was something to learn.
bool lacks_a_gradient(const Json& metrics) {
  if (number_of(metrics, "train/grad_norm") != 0) return false;
  if (!is_of_rl(metrics)) return number_of(metrics, "train/loss") > kNoSurprise;
  if (!metrics.contains("rollout/zero_std_ratio") || !metrics.contains("train/pg_clipfrac")) return false;
  if (number_of(metrics, "train/masked_ratio") > 0) return false;
  return number_of(metrics, "rollout/zero_std_ratio") == 0 && number_of(metrics, "train/pg_clipfrac") == 0;
}

}  // namespace

HealthRecord HealthRecord::from_json(const Json& saved) {
  return {saved.at("healthy_steps"),     saved.at("surprise_sum"),     saved.at("reward_sum"),
          saved.at("reward_squares"),    saved.at("unhealthy_streak"), saved.at("dead_streak"),
          saved.at("healthy_checkpoint")};
}

Json HealthRecord::to_json() const {
  return {{"healthy_steps", healthy_steps},
          {"surprise_sum", surprise_sum},
          {"reward_sum", reward_sum},
          {"reward_squares", reward_squares},
          {"unhealthy_streak", unhealthy_streak},
          {"dead_streak", dead_streak},
          {"healthy_checkpoint", healthy_checkpoint}};
}

HealthJudge::HealthJudge(HealthRecord& record, int64_t vocabulary)
    : record_(record), blind_guess_(std::log(static_cast<double>(vocabulary))) {}

double HealthJudge::usual_surprise() const {
  return record_.healthy_steps == 0 ? blind_guess_ : record_.surprise_sum / record_.healthy_steps;
}

Health HealthJudge::of_surprise(double surprise, double least_suspect) const {
  if (!std::isfinite(surprise) || surprise > kDeadlyRise * std::max(usual_surprise(), blind_guess_))
    return Health::kDead;
  return surprise > std::max(least_suspect, (kSuspectRise * usual_surprise()) + kNoise) ? Health::kSuspect
                                                                                        : Health::kHealthy;
}

bool HealthJudge::has_reward_collapsed(const Json& metrics) const {
  if (number_of(metrics, "rollout/zero_std_ratio") < 1 || record_.healthy_steps < kStepsThatShowASpread)
    return false;
  const double mean = record_.reward_sum / record_.healthy_steps;
  const double deviation =
      std::sqrt(std::max(0.0, (record_.reward_squares / record_.healthy_steps) - (mean * mean)));
  return number_of(metrics, "rollout/raw_reward") < mean - (2 * deviation) - 1e-6;
}

Health HealthJudge::of_step(const Json& metrics) const {
  if (lacks_a_gradient(metrics)) return Health::kDead;
  const Health health = of_surprise(surprise_of(metrics), 0);
  return has_reward_collapsed(metrics) ? std::max(health, Health::kSuspect) : health;
}

bool HealthJudge::is_too_sure(const Json& metrics) {
  return is_of_rl(metrics) && surprise_of(metrics) < kNoSurprise;
}

// One sample is noisier than a step.
Health HealthJudge::of_weights(double surprise) const { return of_surprise(surprise, blind_guess_); }

void HealthJudge::record(const Json& metrics, Health health) {
  record_.dead_streak = health == Health::kDead ? record_.dead_streak + 1 : 0;
  record_.unhealthy_streak = health == Health::kHealthy ? 0 : record_.unhealthy_streak + 1;
  if (health != Health::kHealthy) return;
  const double reward = number_of(metrics, "rollout/raw_reward");
  ++record_.healthy_steps;
  record_.surprise_sum += surprise_of(metrics);
  record_.reward_sum += reward;
  record_.reward_squares += reward * reward;
}

}  // namespace onefold
