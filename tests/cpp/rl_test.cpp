#include "rl/advantages.h"
#include "rl/policy_objective.h"
#include "rl/round_tensors.h"
#include "sampling/sampler.h"
#include "support.h"

namespace onefold::testing {
namespace {

using RlTest = CpuTest;

AnswerGroup group_with(const std::vector<std::optional<double>>& rewards) {
  AnswerGroup group;
  for (const auto& reward : rewards) group.push_back({.raw_reward = reward});
  assign_advantages(group, /*divide_by_deviation=*/true);
  return group;
}

TEST(AdvantageTest, UsesTheSampleDeviation) {
  const AnswerGroup group = group_with({1, 0, 0, 0});
  EXPECT_NEAR(group[0].advantage, 1.499997, 1e-6);
  EXPECT_NEAR(group[3].advantage, -0.499999, 1e-6);
}

TEST(AdvantageTest, EqualRewardsGiveExactlyZero) {
  for (const double reward : {0.7, 0.1, 1e9 / 3}) {
    for (const Trajectory& answer : group_with(std::vector<std::optional<double>>(7, reward)))
      EXPECT_EQ(answer.advantage, 0);
  }
}

TEST(AdvantageTest, AFailureIsNoWrongAnswer) {
  EXPECT_EQ(group_with({1, std::nullopt, 1})[0].advantage, 0);
  const AnswerGroup group = group_with({1, std::nullopt, 0});
  EXPECT_NEAR(group[0].advantage, std::sqrt(0.5), 1e-5);
  EXPECT_EQ(group[1].advantage, 0);
}

TEST_F(RlTest, KlEstimatorsByHand) {
  const Tensor log_ratio = at::empty({1}).fill_(0.5);
  EXPECT_NEAR(estimate_kl(log_ratio, KlEstimator::kK1).item<double>(), 0.5, 1e-6);
  EXPECT_NEAR(estimate_kl(log_ratio, KlEstimator::kK2).item<double>(), 0.125, 1e-6);
  EXPECT_NEAR(estimate_kl(log_ratio, KlEstimator::kK3).item<double>(), 0.106531, 1e-6);
  EXPECT_NEAR(estimate_kl(-8 * log_ratio, KlEstimator::kK3).item<double>(), 49.59815, 1e-4);
  EXPECT_EQ(estimate_kl(-8 * log_ratio, KlEstimator::kLowVariance).item<double>(), 10);
}

// The gradient of the loss by the log-probs of one answer.
std::vector<float> gradient_of(const Experience& experience, const std::vector<float>& logprobs,
                               const PolicyLossConfig& config) {
  const Tensor leaf = to_tensor(logprobs, at::kCPU).requires_grad_();
  ops::backward(PolicyObjective({&experience, 1}, config).loss({leaf, leaf, leaf.detach()}, 0));
  return to_vector<float>(leaf.grad());
}

TEST_F(RlTest, ImportanceWeightsAreTruncatedAndClippedTokensAreSilent) {
  const Experience experience{{.logprobs = {-1.5, -4, -0.5, -1}, .advantage = 2},
                              /*old_logprobs=*/{-1, -1, -1, -1}};
  const auto gradient = gradient_of(experience, {-1, -1, -0.9, -0.5}, {});
  EXPECT_NEAR(gradient[0], -2 * std::exp(0.5) / 4, 1e-6);
  EXPECT_NEAR(gradient[1], -2 * 2.0 / 4, 1e-6);
  EXPECT_NEAR(gradient[2], -2 * std::exp(-0.5) * std::exp(0.1) / 4, 1e-6);
  EXPECT_EQ(gradient[3], 0);
}

TEST_F(RlTest, AHugeLogRatioHasAFiniteGradient) {
  const Experience experience{
      {.logprobs = {-101, -1}, .advantage = 1}, {-101, -1}, /*reference_logprobs=*/{-101, -1}};
  for (const float gradient : gradient_of(experience, {-1, -101}, {.kl_coefficient = 0.1}))
    EXPECT_TRUE(std::isfinite(gradient));
}

TEST_F(RlTest, ARoundComesBackFromItsTensorsBitForBit) {
  std::vector<Experience> round(9);
  const auto floats = [&](int64_t count) { return to_vector<float>(normal({count})); };
  for (auto& [answer, old_logprobs, reference_logprobs, other_targets] : round) {
    const int64_t sampled = between(1, 30);
    answer = {.group = between(0, int64_t{1} << 40U),
              .sample = between(0, 7),
              .tokens = random_tokens(sampled + 3, 250'000),
              .loss_mask = std::vector<uint8_t>(sampled + 3, 1),
              .routes = std::vector<uint16_t>(between(0, 1) * sampled, 40'000),
              .logprobs = floats(sampled),
              .finish_reason = between(0, 1) == 0 ? FinishReason::kStop : FinishReason::kLength,
              .raw_reward = between(0, 2) == 0 ? std::nullopt : std::optional(0.1),
              .advantage = 1.0 / 3};
    old_logprobs = floats(between(0, 1) * sampled);
    reference_logprobs = {-INFINITY};
  }
  write_checkpoint(folder / "step", {}, round_tensors(round),
                   [](const fs::path& /*staging*/) { return Json::object(); });
  const std::vector<Experience> read = saved_experiences(Checkpoint(folder / "step"), Json::object());
  ASSERT_EQ(read.size(), round.size());
  for (size_t i = 0; i < round.size(); ++i) {
    const auto saved = [](const Trajectory& t) {
      return std::tie(t.group, t.sample, t.tokens, t.loss_mask, t.routes, t.logprobs, t.cutoffs,
                      t.finish_reason, t.raw_reward, t.advantage);
    };
    EXPECT_EQ(saved(read[i].trajectory), saved(round[i].trajectory));
    EXPECT_EQ(read[i].old_logprobs, round[i].old_logprobs);
    EXPECT_EQ(read[i].reference_logprobs, round[i].reference_logprobs);
  }
}

}  // namespace
}  // namespace onefold::testing
