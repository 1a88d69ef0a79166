// Which replica gets which samples, and how much is sent for that.

#include "rl/round.h"
#include "support.h"
#include "thread_ranks.h"

namespace onefold::testing {
namespace {

class DealingTest : public CpuTest {
 protected:
  std::vector<Sample> samples_of(const Shape& lengths) const {
    std::vector<Sample> samples;
    for (const int64_t length : lengths)
      samples.push_back({std::span(tokens_).first(length), std::span(mask_).first(length)});
    return samples;
  }

  // Tokens, by replica and pass.
  std::vector<Shape> loads_of(const Shape& lengths, const MicroBatchLimit& limit, int64_t replicas) const {
    const std::vector<Sample> samples = samples_of(lengths);
    std::vector<Shape> loads;
    for (const Hand& hand : deal(samples, limit, replicas)) {
      const Passes passes = Passes::of(samples, hand);
      loads.emplace_back();
      for (const Share& share : passes.shares()) loads.back().push_back(count_tokens(share.samples));
    }
    return loads;
  }

  AnswerGroup group_of(int64_t group, const std::vector<double>& advantages) {
    AnswerGroup answers;
    for (const double advantage : advantages) {
      answers.push_back({.group = group,
                         .sample = std::ssize(answers),
                         .prompt_length = 1,
                         .tokens = random_tokens(1001, 53),
                         .loss_mask = std::vector<uint8_t>(1001, 1),
                         .routes = std::vector<uint16_t>(20'000),
                         .logprobs = std::vector<float>(1000, -0.5),
                         .raw_reward = 0,
                         .advantage = advantage});
    }
    return answers;
  }

 private:
  TokenIds tokens_ = TokenIds(10'000);
  std::vector<uint8_t> mask_ = std::vector<uint8_t>(10'000, 1);
};

TEST_F(DealingTest, HandWorkedCases) {
  using Loads = std::vector<Shape>;
  EXPECT_EQ(loads_of({60}, {.tokens = 64}, 2), (Loads{{60}, {0}}));
  EXPECT_EQ(loads_of({30, 30, 30, 30, 30, 30}, {.tokens = 150}, 1), (Loads{{90, 90}}));
  EXPECT_EQ(loads_of({3, 3, 3, 3}, {.tokens = 128, .unit = 64}, 1), (Loads{{6, 6}}));
  // In order, one replica would get both long ones.
  EXPECT_EQ(loads_of({50, 50, 10, 10}, {.tokens = 64}, 2), (Loads{{60}, {60}}));
  // Long passes run beside long ones.
  EXPECT_EQ(loads_of({50, 5, 48, 6}, {.tokens = 64, .samples = 1}, 2), (Loads{{50, 5}, {48, 6}}));
}

TEST_F(DealingTest, EverySampleComesOnceWithinTheLimitAndReplicasHaveEqualNumbersOfPasses) {
  for (int trial = 0; trial < 200; ++trial) {
    Shape lengths(between(1, 40));
    for (int64_t& length : lengths) length = between(2, 100);
    const MicroBatchLimit limit{between(1, 400),
                                trial % 3 == 0 ? std::optional(between(1, 4)) : std::nullopt};
    const std::vector<Sample> samples = samples_of(lengths);
    const std::vector<Hand> hands = deal(samples, limit, between(1, 6));
    Shape all;
    for (const Hand& hand : hands) {
      EXPECT_EQ(hand.pass_sizes.size(), hands[0].pass_sizes.size());
      const Passes passes = Passes::of(samples, hand);
      for (const Share& share : passes.shares()) {
        EXPECT_TRUE(share.samples.size() <= 1 || count_tokens(share.samples) <= limit.tokens);
        EXPECT_LE(share.samples.size(), limit.samples.value_or(40));
      }
      all.insert(all.end(), hand.samples.begin(), hand.samples.end());
    }
    if (hands.size() > 1) std::ranges::sort(all);
    EXPECT_EQ(all, identity_permutation(std::ssize(lengths)));
  }
}

TEST_F(DealingTest, WithLongAnswersSixteenReplicasAreBusyNineTenthsOfTheTime) {
  Shape lengths(256);
  for (int64_t& length : lengths) length = between(500, 9000);
  const std::vector<Shape> loads = loads_of(lengths, {.tokens = 10'240}, 16);
  int64_t duration = 0;
  for (size_t pass = 0; pass < loads[0].size(); ++pass)
    duration += std::ranges::max(loads, {}, [&](const Shape& own) { return own[pass]; })[pass];
  EXPECT_GT(ratio(std::reduce(lengths.begin(), lengths.end()), 16 * duration), 0.9);
}

TEST_F(DealingTest, ARankReceivesOnlyItsReplicasSamplesAndNoneWithoutAdvantage) {
  const std::vector groups{group_of(0, {1, -1, 1, -1}), group_of(1, {0, 0, 0, 0}),
                           group_of(2, {1, -1, 2, -2})};
  ThreadRanks ranks;
  std::vector<std::set<int64_t>> received(16);
  ranks.run(16, [&](const World& world) {
    const Mesh mesh(world, {.ranks = 16, .tensor = 2, .pipeline = 2});
    Round round({.samples_per_step = 12, .advantage_only = true}, mesh, {.tokens = 5000});
    if (world.leads()) round.add(groups);
    const Round::Step step = round.step(0, /*needs_metrics=*/true);
    EXPECT_EQ(step.totals.targets, 12'000);
    EXPECT_EQ(step.totals.passed_targets, 8000);
    for (const Experience& own : step.own.experiences)
      received[world.rank()].insert((4 * own.trajectory.group) + own.trajectory.sample);
  });
  std::set<int64_t> all;
  for (int64_t rank = 0; rank < 16; ++rank) {
    EXPECT_EQ(received[rank].size(), 2);
    EXPECT_EQ(received[rank], received[rank % 8 / 2 * 2]);
    all.insert(received[rank].begin(), received[rank].end());
  }
  EXPECT_EQ(all, (std::set<int64_t>{0, 1, 2, 3, 8, 9, 10, 11}));
  EXPECT_LT(ranks.largest_message, 2.5 * static_cast<double>(to_wire(groups[0][0]).size()));
}

TEST_F(DealingTest, WithNoAdvantageAtAllOneGroupIsScoredForTheMetrics) {
  const Mesh mesh;
  Round round({.samples_per_step = 4, .advantage_only = true}, mesh, {.tokens = 5000});
  round.add({group_of(0, {0, 0}), group_of(1, {0, 0})});
  const Round::Step step = round.step(0, /*needs_metrics=*/true);
  EXPECT_EQ(step.own.experiences.size(), 2);
  EXPECT_FALSE(step.totals.has_gradient);
  EXPECT_EQ(step.totals.other_surprise, 2 * 1000 * 0.5);
  EXPECT_TRUE(round.step(0, /*needs_metrics=*/false).own.experiences.empty());
}

}  // namespace
}  // namespace onefold::testing
