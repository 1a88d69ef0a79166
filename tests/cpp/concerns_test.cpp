#include "report/concerns.h"

#include <gtest/gtest.h>

namespace onefold::testing {
namespace {

Json healthy_round(int64_t number) {
  return {{"step", number},
          {"rollout/round", number},
          {"rollout/zero_std_ratio", 0.4},
          {"rollout/truncated_ratio", 0.3},
          {"rollout/no_answer_ratio", 0.2},
          {"rollout/reward_failures", 0},
          {"train/entropy", 0.8},
          {"rollout/response_len", 100},
          {"train/train_rollout_logprob_abs_diff", 0.01},
          {"sync/version", number},
          {"perf/step_time", 10},
          {"perf/train_time", 8},
          {"perf/wait_time_ratio", 0.2},
          {"perf/rollout_time", 9}};
}

TEST(ConcernsTest, EachArisesOnceAndAloneAndPassesAgain) {
  for (const auto& [name, change] : std::vector<std::pair<std::string, Json>>{
           {"Rewards are all equal", {{"rollout/zero_std_ratio", 1}}},
           {"Most answers are cut off", {{"rollout/truncated_ratio", 0.6}}},
           {"No answer is found", {{"rollout/no_answer_ratio", 0.9}}},
           {"Rewards fail", {{"rollout/reward_failures", 2}}},
           {"Most tokens are masked", {{"train/masked_ratio", 0.7}}},
           {"The student is leaving the teacher", {{"train/teacher_kl", 0.5}}},
           {"Answers are growing", {{"train/teacher_kl", 0.01}, {"rollout/response_len", 300}}},
           {"Entropy is collapsing", {{"train/entropy", 0.05}}},
           {"Sampler and trainer disagree", {{"train/train_rollout_logprob_abs_diff", 0.2}}},
           {"The trainer mostly waits", {{"perf/train_time", 2}, {"perf/wait_time_ratio", 0.8}}},
           {"The engines mostly wait", {{"perf/rollout_time", 3}}}}) {
    Concerns concerns(Json::object());
    std::vector<std::string> arisen;
    for (int64_t round = 1; round <= 12; ++round) {
      Json metrics = healthy_round(round);
      if (round > 4 && round < 10) metrics.update(change);
      for (const Concern& concern : concerns.add(metrics, round == 12)) arisen.push_back(concern.name);
    }
    ASSERT_EQ(arisen, std::vector{name});
    EXPECT_GT(concerns.all()[0].first_step, 4);
    EXPECT_FALSE(concerns.all()[0].is_present) << name;
  }
}

TEST(ConcernsTest, PairsAreJudgedOverManySteps) {
  const auto arisen_with = [](double accuracy, double rise) {
    Concerns concerns(Json::object());
    for (int64_t step = 1; step <= 120; ++step) {
      const Json metrics{{"step", step},
                         {"train/reward_accuracy", step < 50 ? 0.5 : accuracy},
                         {"train/chosen_nll", step < 50 ? 1 : 1 + rise}};
      concerns.add(metrics, /*is_last=*/false);
    }
    return concerns.all().empty() ? "" : concerns.all().back().name;
  };
  EXPECT_EQ(arisen_with(0.8, 0.5), "");
  EXPECT_EQ(arisen_with(0.5, 0), "Pairs are not told apart");
  EXPECT_EQ(arisen_with(0.8, 2), "Chosen answers are becoming unlikely");
}

TEST(ConcernsTest, AShortRunIsJudgedAtItsEndAndIgnoredEndsAreNoConcern) {
  Json metrics = healthy_round(1);
  metrics["rollout/truncated_ratio"] = 1;
  EXPECT_TRUE(Concerns(Json::object()).add(metrics, /*is_last=*/false).empty());
  EXPECT_EQ(Concerns(Json::object()).add(metrics, /*is_last=*/true).size(), 1);
  EXPECT_TRUE(Concerns(Json{{"ignore_eos", true}}).add(metrics, /*is_last=*/true).empty());
}

}  // namespace
}  // namespace onefold::testing
