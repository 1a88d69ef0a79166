#include "rewards/rewards.h"

#include "rewards/builtin_rewards.h"
#include "rewards/reward_figures.h"
#include "support.h"

namespace onefold::testing {
namespace {

using RewardTest = CpuTest;
using Cases = std::vector<std::pair<std::string, Json>>;

// tests/python/test_math.py has the answers that need Math-Verify.
TEST_F(RewardTest, MathAcceptsEveryWayToWriteAPlainNumber) {
  const Cases cases{{R"(\boxed{7})", 7},
                    {R"(\boxed{7})", 7.0},
                    {R"(\boxed{0})", 0},
                    {R"(\boxed{-0.0})", "0"},
                    {R"(\boxed{8})" + std::string(1000, 'x'), "8"},
                    {R"(\boxed{\frac{1}{4}})", "0.25"},
                    {R"(\boxed{1,000})", "1000"},
                    {R"(\boxed{1\,000})", "1 000"},
                    {R"(\boxed{12.5\%})", "12.5"},
                    {R"(\boxed{\$1{,}000.50})", "2001/2"},
                    {R"(\boxed{0.00001})", 1e-5},
                    {R"(\boxed{1} no, \boxed{2})", "2"},
                    {"so\n#### 18", "9 * 2 = 18\n#### 18"},
                    {"Answer: 3\n**Final answer:** 4.", "4"},
                    {"**Answer**: **4**", "4"},
                    {"Answer:\n\n$12$\nbye", "12"},
                    {R"(#### 1 \boxed{2} Answer: 3)", "2"},
                    {R"(\boxed{\{1\}})", R"(\{1\})"},
                    {R"(\boxed{5} and \boxed{)", "5"},
                    {R"(\boxed{b})", Json::array({"a", "b"})}};
  for (const auto& [response, label] : cases) EXPECT_EQ(grade("math", response, label).reward, 1) << response;
}

TEST_F(RewardTest, ANearMissOfAPlainNumberNeedsNoSecondOpinion) {
  const Cases cases{{R"(\boxed{14})", "4"},
                    {R"(\boxed{})", "4"},
                    {R"(\boxed{})", ""},
                    {"4", "4"},
                    {R"(\boxed{0.3333333333333333})", "1/3"},
                    {"Answer: $0.3333333$", "1/3"},
                    {R"(\boxed{-4})", "4"},
                    {R"(\boxed{12345678901234567891})", "12345678901234567890"},
                    {"\\boxed" + std::string(10000, '{'), "1"},
                    {R"(\boxed{4})", nullptr}};
  for (const auto& [response, label] : cases) {
    const Grade graded = grade("math", response, label);
    EXPECT_TRUE(graded.reward == 0 && graded.open_labels.empty()) << response;
  }
}

TEST_F(RewardTest, TheOtherBuiltIns) {
  EXPECT_EQ(grade("dapo", "Answer: 34", "34").reward, 1);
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

TEST_F(RewardTest, FractionsCompareAsIntegerArithmeticDoes) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t scale = between(1, 100000);
    const std::array terms{between(-4, 4) * scale, between(1, 4) * scale, between(-4, 4), between(1, 4)};
    const Grade graded = grade("math", formatted("\\boxed{{\\frac{{{}}}{{{}}}}}", terms[0], terms[1]),
                               formatted("{}/{}", terms[2], terms[3]));
    EXPECT_EQ(graded.reward == 1, terms[0] * terms[3] == terms[2] * terms[1]);
  }
}

// Takes "yes" for right, and hangs on "slow".
class CountingLibrary final : public RewardFunction {
 public:
  explicit CountingLibrary(int64_t& comparisons) : comparisons_(comparisons) {}

  std::vector<Verdict> score(const Json& samples) override {
    std::vector<Verdict> verdicts;
    for (const Json& sample : samples) {
      ++comparisons_;
      verdicts.push_back(sample["response"] == "slow" ? Verdict{{}, "late", true}
                                                      : Verdict{sample["response"] == "yes" ? 1 : 0});
    }
    return verdicts;
  }
  std::string fingerprint() const override { return ""; }

 private:
  int64_t& comparisons_;
};

TEST_F(RewardTest, EachOpenPairIsComparedOnceAndALateOneIsWrong) {
  int64_t comparisons = 0;
  Rewards rewards;
  rewards.set_math_library(std::make_unique<CountingLibrary>(comparisons));
  rewards.add("dapo", 1, nullptr);
  Json samples = Json::array();
  for (const std::string answer : {"yes", "no", "slow", "yes", "2", "3"})
    samples.push_back({{"response", "Answer: " + answer}, {"label", 2}});
  for (int round = 0; round < 2; ++round) {
    std::vector<double> scores;
    RewardTally tally;
    for (const Rewarded& result : rewards.score(samples)) {
      scores.push_back(result.reward.value_or(NAN));
      tally.add(result);
    }
    EXPECT_EQ(scores, (std::vector<double>{1, -1, -1, 1, 1, -1}));
    EXPECT_EQ(tally.timeouts(), 1);
    EXPECT_EQ(comparisons, 3);
  }
}

TEST_F(RewardTest, PassAtKByHand) {
  EXPECT_DOUBLE_EQ(pass_at_k(2, 5, 1), 0.4);
  EXPECT_DOUBLE_EQ(pass_at_k(2, 5, 2), 0.7);
  EXPECT_DOUBLE_EQ(pass_at_k(2, 5, 4), 1);
}

TEST_F(RewardTest, EachRewardHasItsOwnFiguresAndAFailureIsNoPass) {
  const auto answer = [](double right, double length) {
    return Trajectory{.raw_reward = right + length,
                      .rewards_by_name = {{"right", right}, {"length", length}}};
  };
  const std::vector<AnswerGroup> groups{{answer(1, 0.5), {}}, {answer(0, 1), answer(0, 1)}};
  const Json expected{{"e", 3.5 / 3},
                      {"e/scored_ratio", 0.75},
                      {"e/reward/length", 2.5 / 3},
                      {"e/reward/length/scored_ratio", 0.75},
                      {"e/reward/right", 1.0 / 3},
                      {"e/reward/right/scored_ratio", 0.75},
                      {"e/reward/right/pass@1", 0.25},
                      {"e/reward/right/pass@2", 0.5}};
  Json metrics = RewardFigures(groups, {"right", "length"}).metrics("e");
  // The two prompts are 1/3 above and below the mean, in a sum over three answers.
  EXPECT_NEAR(metrics["e/ci_high"].get<double>(), (3.5 / 3) + (12.706 * 2 / 9), 1e-9);
  for (const std::string name : {"e", "e/reward/length", "e/reward/right"})
    EXPECT_EQ(metrics.erase(name + "/ci_low") + metrics.erase(name + "/ci_high"), 2);
  EXPECT_EQ(metrics, expected);
}

}  // namespace
}  // namespace onefold::testing
