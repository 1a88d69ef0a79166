#include "sampling/engine_server.h"
#include "sampling/sample_queue.h"
#include "support.h"
#include "thread_ranks.h"

namespace onefold::testing {
namespace {

// Takes a time that depends on the group, so that groups overtake each other.
class UnevenReward final : public RewardFunction {
 public:
  std::string fingerprint() const override { return ""; }
  std::vector<Verdict> score(const Json& samples) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(samples[0]["group"].get<int64_t>() % 4));
    std::vector<Verdict> verdicts;
    for (const Json& sample : samples) verdicts.push_back({sample["label"].get<double>()});
    return verdicts;
  }
};

class QueueTest : public CpuTest {
 protected:
  static void on_each_rank(const std::function<void(const World&, const Decoder&, Publisher&)>& work) {
    ThreadRanks().run(3, [&](const World& job) {
      const Layout& layout = job.leads() ? kRoles.trainer : kRoles.sampler;
      const Decoder model(ModelSpec::from_config(tiny_config(), "the test's config"), std::nullopt,
                          Trainable::kNothing, {{job.subset(job.leads() ? 0 : 1, layout.ranks), layout}});
      model.parameters().load(random_weights(/*seed=*/1, /*normal_deviation=*/0.3));
      Publisher publisher(job, kRoles, model, {{5, 9, 2}, /*tolerance=*/1e-4});
      work(job, model, publisher);
    });
  }

  // Each round is started two ahead, and taken in two parts, while weights are published.
  void lead(const World& job, Publisher& publisher) {
    const Encoder encoder(nullptr, {});
    Rewards rewards;
    rewards.add("uneven", 1, std::make_unique<UnevenReward>());
    SampleQueue queue(job, kRoles, {.room = 5, .groups_in_reward = 3}, encoder, rewards, single_answers);
    const auto publish = [&](int64_t version) {
      queue.order_all({.kind = Order::Kind::kTakeWeights, .version = version});
      publisher.publish(version);
    };
    const std::span<const Draw> all = draws;
    publish(0);
    for (int64_t round = 0; round < kRounds; ++round) {
      queue.add(all.subspan(round * kGroups, std::min<int64_t>(3, kRounds - round) * kGroups), config);
      for (const int64_t count : {int64_t{1}, kGroups - 1})
        std::ranges::move(queue.take(all.subspan(round * kGroups, kGroups), config, count).groups,
                          std::back_inserter(taken));
      publish(round + 1);
      queue.take_busy_seconds();
    }
    queue.close();
  }

  static constexpr int64_t kRounds = 8;
  static constexpr int64_t kGroups = 4;
  static constexpr Roles kRoles{{.ranks = 1}, {.ranks = 2}};
  RolloutConfig config{.answers = 3, .max_new_tokens = 6};
  EpisodeSetup single_answers;
  std::vector<Draw> draws;
  std::vector<AnswerGroup> taken;
};

TEST_F(QueueTest, EveryGroupComesBackOnceWithItsOwnPromptAndReward) {
  config.sampling.stop_tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  std::vector<Prompt> prompts;
  prompts.reserve(kRounds * kGroups);
  for (int64_t index = 0; index < kRounds * kGroups; ++index)
    prompts.push_back({.index = index, .tokens = random_tokens(between(1, 9), 53), .label = index});
  draws = draw_each(prompts, RandomKey(1));
  on_each_rank([&](const World& job, const Decoder& model, Publisher& publisher) {
    if (job.leads()) {
      lead(job, publisher);
    } else {
      serve_engine(job, kRoles, model, publisher, config.sampling, limits_for(9, 4, config, {1000, 4, 8, 64}),
                   /*in_lockstep=*/false, [] {});
    }
  });

  std::set<int64_t> seen;
  for (int64_t i = 0; i < std::ssize(taken); ++i) {
    ASSERT_EQ(taken[i].size(), 3);
    const int64_t group = taken[i].front().group;
    seen.insert(group);
    EXPECT_EQ(group / kGroups, i / kGroups);
    for (const Trajectory& answer : taken[i]) {
      EXPECT_TRUE(std::ranges::equal(answer.prompt(), prompts[group].tokens));
      EXPECT_EQ(answer.raw_reward, group);
      EXPECT_GE(answer.versions.front(), (group / kGroups) - 2);
    }
  }
  EXPECT_EQ(seen.size(), prompts.size());
}

TEST_F(QueueTest, OneGroupKeepsBothEnginesBusyAndGivesTheSameAnswers) {
  const std::vector<Prompt> prompts{{.tokens = random_tokens(5, 53), .label = 0}};
  draws = draw_each(prompts, RandomKey(1));
  on_each_rank([&](const World& job, const Decoder& model, Publisher& publisher) {
    if (!job.leads()) {
      // The second engine never stops early, and the first does at once.
      SamplingConfig sampling = config.sampling;
      for (TokenId token = 0; token < 53 && job.rank() == 1; ++token) sampling.stop_tokens.insert(token);
      serve_engine(job, kRoles, model, publisher, sampling, limits_for(5, 1, config, {1000, 4, 8, 64}),
                   /*in_lockstep=*/false, [] {});
      return;
    }
    const Encoder encoder(nullptr, {});
    const Rewards none;
    SampleQueue queue(job, kRoles, {.room = 5, .groups_in_reward = 1}, encoder, none, single_answers);
    queue.order_all({.kind = Order::Kind::kTakeWeights});
    publisher.publish(0);
    queue.add(draws, config);
    taken = queue.take(draws, config, 1).groups;
    queue.close();

    RolloutEngine alone(model, config.sampling, limits_for(5, 1, config, {1000, 4, 8, 64}));
    alone.add({0, 0, prompts[0].tokens, 3, 6, draws[0].key});
    while (!alone.idle()) {
      for (const Trajectory& answer : alone.step(0)) {
        const auto expected = answer.response().first(answer.sample == 0 ? 1 : 6);
        EXPECT_TRUE(std::ranges::equal(taken.at(0).at(answer.sample).response(), expected)) << answer.sample;
      }
    }
  });
}

}  // namespace
}  // namespace onefold::testing
