#include "rl/builtin_rewards.h"
#include "rl/groups.h"
#include "rl/policy_objective.h"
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

TEST(AdvantageTest, GroupsAreFoundById) {
  const auto groups = group_by_id({{.group = 9, .raw_reward = 1},
                                   {.group = 4, .raw_reward = 0},
                                   {.group = 9, .sample = 1, .raw_reward = 1},
                                   {.group = 4, .sample = 1, .raw_reward = 0}});
  ASSERT_EQ(groups.size(), 2);
  EXPECT_TRUE(has_equal_rewards(groups[0]) && has_equal_rewards(groups[1]));
}

TEST(EvaluationTest, PassAtK) {
  const AnswerGroup group = group_with({1, -1, 0, 1, 0});
  EXPECT_DOUBLE_EQ(pass_at_k(group, 1), 0.4);
  EXPECT_DOUBLE_EQ(pass_at_k(group, 2), 0.7);
  EXPECT_DOUBLE_EQ(pass_at_k(group, 4), 1);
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
  ops::backward(PolicyObjective({&experience}, config).loss({leaf, leaf, leaf.detach()}, 0));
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

TEST(RewardTest, MathAcceptsEveryWayToWriteTheAnswer) {
  const std::vector<std::pair<std::string, Json>> cases{
      {R"(\boxed{7})", 7},
      {R"(\boxed{7})", 7.0},
      {R"(\boxed{0})", 0},
      {R"(\boxed{-0.0})", "0"},
      {R"(\boxed{\text{8}})", "8"},
      {R"(\boxed{8})" + std::string(1000, 'x'), "8"},
      {R"(\boxed{\frac{1}{4}})", "0.25"},
      {R"(\boxed{-\dfrac12})", "-.5"},
      {R"(\boxed{1,000})", "1000"},
      {R"(\boxed{\$1{,}000.50})", "2001/2"},
      {R"(\boxed{0.00001})", 1e-5},
      {R"(\boxed{1} no, \boxed{2})", "2"},
      {"so\n#### 18", "9 * 2 = 18\n#### 18"},
      {"Answer: 3\n**Final answer:** 4.", "4"},
      {"**Answer**: **4**", "4"},
      {"Answer:\n\n$12$\nbye", "12"},
      {R"(#### 1 \boxed{2} Answer: 3)", "2"},
      {R"(\boxed{x = 5})", "5"},
      {R"(\boxed{\left(1, \sqrt{2}\right)})", R"((1,\sqrt{2}))"},
      {R"(\boxed{\{1\}})", R"(\{1\})"},
      {R"(\boxed{5} and \boxed{)", "5"},
      {R"(\boxed{b})", Json::array({"a", "b"})}};
  for (const auto& [response, label] : cases) EXPECT_EQ(grade("math", response, label).reward, 1) << response;
}

TEST(RewardTest, MathPaysNothingForANearMiss) {
  const std::vector<std::pair<std::string, Json>> cases{
      {R"(\boxed{3^{-40}})", "3^{-41}"},
      {R"(\boxed{5})", "2,5"},
      {R"(\boxed{2, 100})", "2100"},
      {R"(\boxed{\leftarrow})", R"(\rightarrow)"},
      {R"(\boxed{0.333...})", "0.333"},
      {R"(\boxed{25})", "2,5"},
      {R"(\boxed{14})", "4"},
      {R"(\boxed{})", "4"},
      {R"(\boxed{})", ""},
      {"4", "4"},
      {R"(\boxed{0.3333333333333333})", "1/3"},
      {R"(\boxed{1/0})", "2/0"},
      {R"(\boxed{-4})", "4"},
      {R"(\boxed{1 2})", "12"},
      {R"(\boxed{x=5})", "y=5"},
      {R"(\boxed{12345678901234567891})", "12345678901234567890"},
      {R"(\boxed{7^{7^{7^{7}}}})", "1"},
      {R"(\boxed{1e999999999})", "1"},
      {"\\boxed" + std::string(10000, '{'), "1"},
      {R"(\boxed{4})", nullptr}};
  for (const auto& [response, label] : cases) EXPECT_EQ(grade("math", response, label).reward, 0) << response;
}

TEST(RewardTest, TheOtherBuiltIns) {
  EXPECT_EQ(grade("dapo", "Answer: \\boxed{34}", "34").reward, 1);
  EXPECT_EQ(grade("dapo", "\\boxed{34}", "34").reward, -1);
  EXPECT_EQ(grade("dapo", "Answer: 34", "").reward, 0);
  EXPECT_EQ(grade("deepscaler", "\\boxed{1}</think>\\boxed{2}", "2").reward, 1);
  EXPECT_EQ(grade("deepscaler", "\\boxed{2}</think>", "2").reward, 0);
  EXPECT_EQ(grade("deepscaler", "\\boxed{2}", "2").reward, 0);
  EXPECT_DOUBLE_EQ(grade("f1", "The big, red cat!", "a Red cat").reward, 0.8);
  EXPECT_EQ(grade("f1", "A", "A").reward, 1);
  EXPECT_EQ(grade("exact", " Paris\n", "Paris").reward, 1);
  EXPECT_EQ(grade("exact", "Paris, France", "Paris").reward, 0);
}

TEST_F(RlTest, FractionsCompareAsIntegerArithmeticDoes) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t scale = between(1, 100000);
    const std::array terms{between(-4, 4) * scale, between(1, 4) * scale, between(-4, 4), between(1, 4)};
    const Grade graded = grade("math", formatted("\\boxed{{\\frac{{{}}}{{{}}}}}", terms[0], terms[1]),
                               formatted("{}/{}", terms[2], terms[3]));
    EXPECT_EQ(graded.reward == 1, terms[0] * terms[3] == terms[2] * terms[1]);
  }
}

}  // namespace
}  // namespace onefold::testing
