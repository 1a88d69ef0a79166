#include "checks/graph_trial.h"
#include "device/kernel_slots.h"
#include "rollout/engine.h"
#include "support.h"
#include "train/scorer.h"

namespace onefold::testing {
namespace {

// By group id, and within a group by sample, in whatever order they have ended.
std::vector<AnswerGroup> group_by_id(std::vector<Trajectory> answers) {
  std::ranges::sort(answers, {}, [](const Trajectory& t) { return std::pair(t.group, t.sample); });
  std::vector<AnswerGroup> groups;
  for (Trajectory& answer : answers) {
    if (groups.empty() || groups.back().front().group != answer.group) groups.emplace_back();
    groups.back().push_back(std::move(answer));
  }
  return groups;
}

class RolloutTest : public CpuTest {
 protected:
  struct Outcome {
    std::vector<Trajectory> answers;
    int64_t preemptions;
    int64_t computed_tokens;
  };

  Outcome run(const std::vector<GroupRequest>& requests, const SchedulerLimits& limits,
              const SamplingConfig& sampling) {
    RolloutEngine engine(*model, sampling, limits);
    for (const GroupRequest& request : requests) engine.add(request);
    std::vector<Trajectory> finished;
    for (int steps = 0; !engine.idle() && steps < 100000; ++steps)
      std::ranges::move(engine.step(5), std::back_inserter(finished));
    EXPECT_TRUE(engine.idle());
    Outcome outcome{{}, engine.preemptions(), engine.computed_tokens()};
    for (AnswerGroup& group : group_by_id(finished))
      std::ranges::move(group, std::back_inserter(outcome.answers));
    return outcome;
  }

  std::vector<GroupRequest> random_requests(int64_t count) {
    std::vector<GroupRequest> requests;
    requests.reserve(count);
    for (int64_t i = 0; i < count; ++i)
      requests.push_back(
          {i, i, random_tokens(between(1, 25), 53), between(1, 5), between(1, 15), RandomKey(i)});
    return requests;
  }

  // It goes on from one of `pasts`. Now and then the oldest open answer is aborted.
  void add_random_request(RolloutEngine& engine, const std::vector<TokenIds>& pasts,
                          std::map<int64_t, GroupRequest>& open, int64_t id) {
    TokenIds prompt = pasts[between(0, std::ssize(pasts) - 1)];
    if (prompt.size() > 70 || between(0, 3) == 0)
      prompt.resize(between(1, std::min<int64_t>(70, std::ssize(prompt))));
    std::ranges::copy(random_tokens(between(0, 6), 53), std::back_inserter(prompt));
    const GroupRequest request{.prompt = prompt,
                               .answers = between(1, 3),
                               .max_new_tokens = between(1, 12),
                               .key = RandomKey(id),
                               .id = id,
                               .shared_tokens = between(0, std::ssize(prompt) - 1)};
    engine.add(request);
    for (int64_t answer = 0; answer < request.answers; ++answer) open[id + answer] = request;
    if (between(0, 5) == 0) engine.abort(open.extract(open.begin()).key());
  }

  // Up to `trials`, without and with recurrent states in turn. From then on, with each other kind of cache.
  static Json config_of(int trial, int trials) {
    if (trial < trials) return trial % 2 == 0 ? tiny_config() : hybrid_config();
    return trial % 3 == 0 ? latent_config() : sliding_config(/*everywhere=*/trial % 3 == 1);
  }

  static constexpr SchedulerLimits kRoomy{
      .blocks = 500, .block_tokens = 16, .running_sequences = 256, .prefill_tokens = 2048};
  std::unique_ptr<Decoder> model = tiny_model(Trainable::kNothing);
};

TEST_F(RolloutTest, NoPoolOrBatchLimitChangesTheAnswers) {
  const SamplingConfig sampling{{.temperature = 1.3, .top_p = 0.9}, {3, 11}};
  int64_t preemptions = 0;
  for (int trial = 0; trial < 49; ++trial) {
    model = tiny_model(Trainable::kNothing, config_of(trial, 25));
    const auto requests = random_requests(between(1, 6));
    const int64_t block = between(1, 9);
    const Outcome tight = run(requests,
                              {ceil_div(40, block) + (between(0, 1) * between(0, 12)), block, between(1, 12),
                               between(1, 30), /*largest_group=*/5},
                              sampling);
    const Outcome roomy = run(requests, kRoomy, sampling);
    ASSERT_EQ(tight.answers.size(), roomy.answers.size());
    for (size_t i = 0; i < roomy.answers.size(); ++i) {
      ASSERT_EQ(tight.answers[i].tokens, roomy.answers[i].tokens);
      EXPECT_LT(error_of(to_tensor(tight.answers[i].logprobs, at::kCPU),
                         to_tensor(roomy.answers[i].logprobs, at::kCPU)),
                1e-5);
    }
    preemptions += tight.preemptions;
    EXPECT_EQ(roomy.preemptions, 0);
  }
  EXPECT_GT(preemptions, 20);
}

// With graphs the engine pads its steps, and launches each before it has seen the tokens of the last.
TEST_F(RolloutTest, NeitherGraphsNorReferencesChangeTheAnswers) {
  const Kernels usual = backend().kernels();
  Kernels with_graphs = usual;
  with_graphs.graphs = {"rerun", rerunning_graph_pool};
  const std::array<ops::SamplingRule, 4> rules{
      {{}, {.temperature = 0}, {.top_p = 0.7}, {.temperature = 2, .top_k = 9}}};
  int64_t preemptions = 0;
  for (int trial = 0; trial < 32; ++trial) {
    model = tiny_model(Trainable::kNothing, config_of(trial, 20));
    const SamplingConfig sampling{{}, {3, 11, 20, 41}, /*records_routes=*/model->spec().experts.count > 0};
    auto requests = random_requests(between(1, 8));
    for (GroupRequest& request : requests) request.rule = rules.at(between(0, 3));
    backend().set_kernels(without(usual, {"decode", "kv-store", "residual-norm", "convolution-step",
                                          "delta-step", "gated-norm", "expert-step", "sampling"}));
    const Outcome expected = run(requests, kRoomy, sampling);
    backend().set_kernels(with_graphs);
    const Outcome actual =
        run(requests, {between(3, 8), 16, between(1, 12), between(1, 60), /*largest_group=*/5}, sampling);
    ASSERT_EQ(actual.answers.size(), expected.answers.size());
    for (size_t i = 0; i < expected.answers.size(); ++i) {
      const Trajectory& ours = actual.answers[i];
      const Trajectory& theirs = expected.answers[i];
      ASSERT_EQ(std::tie(ours.tokens, ours.loss_mask, ours.routes, ours.finish_reason),
                std::tie(theirs.tokens, theirs.loss_mask, theirs.routes, theirs.finish_reason));
      EXPECT_LT(error_of(to_tensor(ours.logprobs, at::kCPU), to_tensor(theirs.logprobs, at::kCPU)), 1e-5);
    }
    preemptions += actual.preemptions;
  }
  EXPECT_GT(preemptions, 10);
}

TEST_F(RolloutTest, AProbeDisturbsNoAnswer) {
  model = tiny_model(Trainable::kNothing, hybrid_config());
  const auto requests = random_requests(3);
  const Outcome undisturbed = run(requests, kRoomy, {});
  Kernels kernels = backend().kernels();
  kernels.graphs = {"rerun", rerunning_graph_pool};
  backend().set_kernels(kernels);
  RolloutEngine engine(*model, {}, kRoomy);
  for (const GroupRequest& request : requests) engine.add(request);
  std::vector<Trajectory> answers;
  while (!engine.idle()) {
    std::ranges::move(engine.step(0), std::back_inserter(answers));
    EXPECT_EQ(engine.probe(random_tokens(30, 53), 4, RandomKey(1)).logprobs.size(), 4);
  }
  auto expected = undisturbed.answers.begin();
  for (const AnswerGroup& group : group_by_id(answers)) {
    for (const Trajectory& answer : group) EXPECT_EQ(answer.tokens, (expected++)->tokens);
  }
  EXPECT_EQ(expected, undisturbed.answers.end());
}

TEST_F(RolloutTest, TheTrainerGivesTheSamplersLogProbs) {
  const Outcome outcome = run(random_requests(8), kRoomy, {{.temperature = 0.6, .top_p = 0.8, .top_k = 20}});
  std::vector<Sample> samples;
  std::vector<float> sampled;
  for (const Trajectory& answer : outcome.answers) {
    samples.push_back({answer.tokens, answer.loss_mask, answer.cutoffs});
    std::ranges::copy(answer.logprobs, std::back_inserter(sampled));
    EXPECT_EQ(answer.versions, std::vector<int64_t>(answer.response_length(), 5));
  }
  const ops::TokenScores scores = score_samples(*model, samples, {.tokens = 90}, {.temperature = 0.6});
  EXPECT_LT(error_of(scores.logprobs, to_tensor(sampled, at::kCPU)), 1e-5);
  EXPECT_GT(error_of(scores.full_logprobs, scores.logprobs), 0.01);
}

TEST_F(RolloutTest, APoolOfOneWindowServesSequencesOfAnyLength) {
  model = tiny_model(Trainable::kNothing, sliding_config(/*everywhere=*/true));
  const Outcome outcome = run(
      {{0, 0, random_tokens(50, 53), 3, 60, RandomKey(1)}, {1, 1, random_tokens(2, 53), 1, 30, RandomKey(2)}},
      {.blocks = 2, .block_tokens = 4, .running_sequences = 4, .prefill_tokens = 11}, {});
  ASSERT_EQ(outcome.answers.size(), 4);
  for (const Trajectory& answer : outcome.answers) {
    const Tensor expected =
        score_samples(*model, std::vector<Sample>{{answer.tokens, answer.loss_mask}}, {.tokens = 1}).logprobs;
    EXPECT_LT(error_of(to_tensor(answer.logprobs, at::kCPU), expected), 1e-5);
  }
}

TEST(SchedulerTest, BesideFullLayersAWindowKeepsOnlyItsRing) {
  Scheduler scheduler(
      {.blocks = 50, .block_tokens = 4, .running_sequences = 1, .prefill_tokens = 100, .window = 10});
  scheduler.add({.trajectory = {.tokens = TokenIds(100)}, .max_length = 200});
  const BlockTables tables = scheduler.plan().chunks.at(0).sequence->blocks;
  EXPECT_EQ(std::pair(tables.at(0).size(), tables.at(1).size()), (std::pair<size_t, size_t>(25, 3)));
}

TEST_F(RolloutTest, AGroupComputesItsPromptOnceAndItsAnswersDiffer) {
  const Outcome outcome =
      run({{0, 0, random_tokens(37, 53), 8, 16, RandomKey(1)}}, kRoomy, {{.temperature = 2}});
  EXPECT_EQ(outcome.computed_tokens, 37 + (8 * 15));
  std::set<TokenIds> distinct;
  for (const Trajectory& answer : outcome.answers) distinct.insert(answer.tokens);
  EXPECT_EQ(distinct.size(), 8);
}

TEST_F(RolloutTest, AStopTokenInTheLastPlaceIsNoTruncation) {
  const std::vector<GroupRequest> request{{0, 0, random_tokens(5, 53), 1, 1, RandomKey(1)}};
  const Trajectory cut_off = run(request, kRoomy, {}).answers.front();
  EXPECT_TRUE(cut_off.truncated());
  EXPECT_FALSE(run(request, kRoomy, {{}, {52, cut_off.tokens.back()}}).answers.front().truncated());
}

// A stop ends sampling at any point, and training then takes the memory. `make sanitize` watches this.
TEST_F(RolloutTest, AnEngineMayBeReleasedWithRequestsPending) {
  model = tiny_model(Trainable::kNothing, hybrid_config());
  const SchedulerLimits limits{
      .blocks = 12, .block_tokens = 4, .running_sequences = 6, .prefill_tokens = 9, .largest_group = 5};
  const auto requests = random_requests(4);
  const Outcome undisturbed = run(requests, limits, {});
  for (int trial = 0; trial < 200; ++trial) {
    RolloutEngine engine(*model, {}, limits);
    for (const GroupRequest& request : requests) engine.add(request);
    for (int64_t steps = between(0, 6); steps > 0; --steps) engine.step(0);
    if (trial % 2 == 0) engine.on_new_weights();
    ASSERT_FALSE(engine.idle());
  }
  const Outcome afterwards = run(requests, limits, {});
  ASSERT_EQ(afterwards.answers.size(), undisturbed.answers.size());
  for (size_t i = 0; i < afterwards.answers.size(); ++i)
    EXPECT_EQ(afterwards.answers[i].logprobs, undisturbed.answers[i].logprobs);
}

// Requests go on from each other's prompts and answers, or from any point within them, while others are
// aborted.
TEST_F(RolloutTest, ThePrefixCacheChangesNoAnswer) {
  const Kernels usual = backend().kernels();
  Kernels with_graphs = usual;
  with_graphs.graphs = {"rerun", rerunning_graph_pool};
  int64_t cached = 0;
  int64_t preemptions = 0;
  for (int trial = 0; trial < 42; ++trial) {
    model = tiny_model(Trainable::kNothing, config_of(trial, 24));
    backend().set_kernels(trial % 4 < 2 ? usual : with_graphs);
    const SamplingConfig sampling{{}, {3, 11, 20, 41}, /*records_routes=*/model->spec().experts.count > 0};
    const int64_t block = trial % 4 < 2 ? between(1, 9) : 16;
    RolloutEngine engine(*model, sampling,
                         {ceil_div(90, block) * between(1, 4), block, between(1, 8), between(3, 60), 3, 90,
                          /*caches_prefixes=*/true});
    std::vector<TokenIds> pasts{random_tokens(30, 53)};
    std::map<int64_t, GroupRequest> open;
    for (int64_t id = 0, steps = 0; (id < 90 || !engine.idle()) && steps < 10000; ++steps) {
      if (id < 90 && between(0, 2) == 0) add_random_request(engine, pasts, open, std::exchange(id, id + 3));
      for (const Trajectory& ours : engine.step(0)) {
        ASSERT_TRUE(open.contains(ours.request));
        const Trajectory fresh =
            run({open.extract(ours.request).mapped()}, kRoomy, sampling).answers[ours.sample];
        ASSERT_EQ(std::tie(ours.tokens, ours.routes), std::tie(fresh.tokens, fresh.routes));
        EXPECT_LT(error_of(to_tensor(ours.logprobs, at::kCPU), to_tensor(fresh.logprobs, at::kCPU)), 1e-5);
        pasts.push_back(ours.tokens);
        cached += ours.sample == 0 ? ours.cached_tokens : 0;
      }
    }
    EXPECT_TRUE(open.empty() && engine.idle());
    preemptions += engine.preemptions();
  }
  EXPECT_GT(cached, 3000);
  EXPECT_GT(preemptions, 5);
}

TEST_F(RolloutTest, NothingThatOlderWeightsComputedIsServedAsNew) {
  for (const Json& config : {tiny_config(), hybrid_config()}) {
    model = tiny_model(Trainable::kNothing, config);
    SchedulerLimits limits = kRoomy;
    limits.caches_prefixes = true;
    RolloutEngine engine(*model, {}, limits);
    const auto finish = [&] {
      std::vector<Trajectory> answers;
      while (answers.empty()) answers = engine.step(0);
      return answers.front();
    };
    GroupRequest request{.prompt = random_tokens(40, 53), .max_new_tokens = 6, .shared_tokens = 39};
    engine.add(request);
    request.prompt = finish().tokens;
    // This turn is under way when the weights change.
    engine.add(request);
    engine.step(0);
    model->parameters().load(random_weights(/*seed=*/2, /*normal_deviation=*/0.3));
    engine.on_new_weights();
    const Trajectory across = finish();
    EXPECT_EQ(across.cached_tokens, 45);
    request.prompt = across.tokens;
    engine.add(request);
    const Trajectory after = finish();
    EXPECT_EQ(after.cached_tokens, 0);
    EXPECT_LT(error_of(to_tensor(after.logprobs, at::kCPU),
                       to_tensor(run({request}, kRoomy, {}).answers.front().logprobs, at::kCPU)),
              1e-5);
  }
}

TEST(SchedulerTest, EveryBlockComesBackAndNoStepListsMoreThanItMay) {
  for (const bool counts_shared_blocks : {false, true}) {
    Scheduler scheduler({.blocks = 7, .block_tokens = 4, .running_sequences = 9, .prefill_tokens = 5},
                        counts_shared_blocks);
    for (const size_t length : {9, 4, 13})
      scheduler.add({.trajectory = {.tokens = TokenIds(length)}, .max_length = 20, .answers = 4});
    size_t finished = 0;
    size_t most_listed = 0;
    for (int steps = 0; !scheduler.idle() && steps < 10000; ++steps) {
      size_t listed = 0;
      for (const StepPlan::Chunk& chunk : scheduler.plan().chunks) {
        most_listed = std::max(most_listed, listed += chunk.sequence->blocks[0].size());
        for (Sequence* sequence : scheduler.advance(chunk)) {
          sequence->trajectory.tokens.push_back(0);
          sequence->finished = sequence->length() == sequence->max_length;
        }
      }
      finished += scheduler.take_finished().size();
    }
    EXPECT_EQ(finished, 12);
    EXPECT_EQ(scheduler.free_blocks(), 7);
    EXPECT_EQ(most_listed <= 7, counts_shared_blocks);
  }
}

}  // namespace
}  // namespace onefold::testing
