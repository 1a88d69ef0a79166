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
  assign_advantages({&group, 1}, {});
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

TEST(AdvantageTest, OtherBaselinesAndScalesByHand) {
  using Baseline = AdvantageRule::Baseline;
  using Scale = AdvantageRule::Scale;
  const auto first_under = [](const AdvantageRule& rule) {
    std::vector<AnswerGroup> groups{group_with({3, std::nullopt, 0, 0}), group_with({5, 5, 5})};
    assign_advantages(groups, rule);
    return groups[0][0].advantage;
  };
  EXPECT_EQ(first_under({Baseline::kOthersMean, Scale::kNone}), 3);
  EXPECT_EQ(first_under({Baseline::kGroupMean, Scale::kNone}), 2);
  EXPECT_NEAR(first_under({Baseline::kGroupMean, Scale::kRound}), 2 / std::sqrt(30.0 / 5), 1e-5);
  EXPECT_NEAR(first_under({Baseline::kGroupMean, Scale::kAdvantages}), 2 / std::sqrt(6.0 / 5), 1e-5);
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
                              {{stream::kOldLogprobs, {-1, -1, -1, -1}}}};
  const auto gradient = gradient_of(experience, {-1, -1, -0.9, -0.5}, {});
  EXPECT_NEAR(gradient[0], -2 * std::exp(0.5) / 4, 1e-6);
  EXPECT_NEAR(gradient[1], -2 * 2.0 / 4, 1e-6);
  EXPECT_NEAR(gradient[2], -2 * std::exp(-0.5) * std::exp(0.1) / 4, 1e-6);
  EXPECT_EQ(gradient[3], 0);
}

TEST_F(RlTest, MaskedImportanceWeightsAreZeroOutsideTheirBounds) {
  const Experience experience{{.logprobs = {-1.5, -2, 0, -1}, .advantage = 2}};
  const auto gradient_with = [&](const ImportanceRule& rule) {
    return gradient_of(experience, {-1, -1, -1, -1}, {.importance = rule});
  };
  const auto by_token = gradient_with({.floor = 0.5, .masks = true});
  EXPECT_NEAR(by_token[0], -2 * std::exp(0.5) / 4, 1e-6);
  EXPECT_EQ(by_token[1], 0);
  EXPECT_EQ(by_token[2], 0);
  EXPECT_NEAR(by_token[3], -2.0 / 4, 1e-6);
  EXPECT_NEAR(gradient_with({.floor = 0.5})[2], -2 * 0.5 / 4, 1e-6);
  constexpr auto kMean = ImportanceRule::Level::kMean;
  EXPECT_NEAR(gradient_with({.level = kMean})[1], -2 * std::exp(0.5 / 4) / 4, 1e-6);
  EXPECT_NEAR(gradient_with({.masks = true, .level = kMean})[1], -2 * std::exp(1) / 4, 1e-6);
  EXPECT_EQ(gradient_with({.ceiling = 1.1, .masks = true, .level = kMean})[3], 0);
  for (const float gradient : gradient_with({.masks = true, .level = ImportanceRule::Level::kProduct}))
    EXPECT_NEAR(gradient, -2 * std::exp(0.5) / 4, 1e-6);
  for (const float gradient :
       gradient_with({.ceiling = 1.5, .masks = true, .level = ImportanceRule::Level::kProduct}))
    EXPECT_EQ(gradient, 0);
}

TEST_F(RlTest, CispoKeepsTheGradientOfAClippedToken) {
  const Experience experience{{.logprobs = {-1, -1}, .advantage = 2}, {{stream::kOldLogprobs, {-1, -1}}}};
  const auto gradient = gradient_of(experience, {-0.1, -3}, {.surrogate = {Surrogate::Kind::kCispo}});
  EXPECT_NEAR(gradient[0], -2 * 1.28 / 2, 1e-6);
  EXPECT_NEAR(gradient[1], -2 * 0.8 / 2, 1e-6);
}

TEST(DealTest, APairIsNeverDivided) {
  for (int64_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
    const TokenIds tokens(100, 1);
    const std::vector<uint8_t> is_target(100, 1);
    std::vector<Sample> samples(2 * up_to(12));
    for (size_t i = 0; i < samples.size(); ++i) {
      const auto length = static_cast<size_t>(1 + up_to(99));
      samples[i] = {.tokens = {tokens.data(), length},
                    .is_target = {is_target.data(), length},
                    .completes_pair = i % 2 == 1};
    }
    const MicroBatchLimit limit{up_to(400), up_to(3)};
    Shape all;
    for (const Hand& hand : deal(samples, limit, up_to(4))) {
      for (const int64_t size : hand.pass_sizes)
        EXPECT_TRUE(size % 2 == 0 && size <= 2 * limit.samples.value_or(0));
      for (size_t i = 0; i < hand.samples.size(); i += 2)
        EXPECT_TRUE(hand.samples[i] % 2 == 0 && hand.samples[i + 1] == hand.samples[i] + 1);
      std::ranges::copy(hand.samples, std::back_inserter(all));
    }
    std::ranges::sort(all);
    EXPECT_EQ(all, identity_permutation(std::ssize(samples)));
  }
}

TEST_F(RlTest, AHugeLogRatioHasAFiniteGradient) {
  const Experience experience{{.logprobs = {-101, -1}, .advantage = 1},
                              {{stream::kOldLogprobs, {-101, -1}}, {stream::kReferenceLogprobs, {-101, -1}}}};
  for (const float gradient : gradient_of(experience, {-1, -101}, {.kl_coefficient = 0.1}))
    EXPECT_TRUE(std::isfinite(gradient));
}

TEST_F(RlTest, ARoundComesBackFromItsTensorsBitForBit) {
  std::vector<Experience> round(9);
  const auto floats = [&](int64_t count) { return to_vector<float>(normal({count})); };
  for (auto& [answer, streams, other_targets, teacher_prompt] : round) {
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
    for (const char* name : stream::kAll) streams[name] = floats(between(0, 1) * sampled);
    streams[stream::kReferenceLogprobs] = {-INFINITY};
    teacher_prompt.assign(between(0, 3), 7);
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
    for (const char* name : stream::kAll) EXPECT_EQ(read[i].stream(name), round[i].stream(name));
    EXPECT_EQ(read[i].teacher_prompt, round[i].teacher_prompt);
  }
}

}  // namespace
}  // namespace onefold::testing
