#include "data/order.h"
#include "data/packing.h"
#include "support.h"
#include "take_step.h"
#include "train/peak_rate.h"
#include "train/schedule.h"

namespace onefold::testing {
namespace {

using TrainTest = CpuTest;

void expect_the_gradient_of_single_samples(Samples samples, const Json& config, int64_t pass_tokens,
                                           bool recompute) {
  const auto gradients_with = [&](const TrainerConfig& settings) {
    const auto model = tiny_model(Trainable::kBase, config);
    CrossEntropy objective(count_targets(samples));
    Trainer trainer(*model, settings);
    Tensors gradients{at::empty({}).fill_(take_step(trainer, samples, objective, 0, {}).loss)};
    for (const Parameter& parameter : model->parameters()) gradients.push_back(parameter.weight.gradient);
    return gradients;
  };
  const Tensors alone = gradients_with({.adamw = {.clip_norm = 0}, .limit = {.tokens = 1}});
  const Tensors together =
      gradients_with({.adamw = {.clip_norm = 0}, .limit = {.tokens = pass_tokens}, .recompute = recompute});
  for (size_t i = 0; i < alone.size(); ++i) EXPECT_LT(error_of(together[i], alone[i]), 1e-5);
}

TEST_F(TrainTest, NeitherMicroBatchesNorSharedPrefixesNorRecomputeChangeTheGradient) {
  for (int trial = 0; trial < 8; ++trial) {
    std::deque<TokenIds> tokens{random_tokens(30, 53)};
    std::deque<std::vector<uint8_t>> masks;
    std::vector<Sample> samples;
    for (int i = 0; i < 7; ++i) {
      TokenIds next(tokens.back().begin(), tokens.back().begin() + between(0, std::ssize(tokens.back())));
      std::ranges::copy(random_tokens(between(2, 15), 53), std::back_inserter(next));
      std::vector<uint8_t>& mask = masks.emplace_back(next.size());
      for (int target = 0; target < 3; ++target)
        mask[between(std::ssize(next) / 2, std::ssize(next) - 1)] = 1;
      samples.push_back({tokens.emplace_back(next), mask});
    }
    expect_the_gradient_of_single_samples(samples, trial < 6 ? tiny_config() : hybrid_config(),
                                          between(60, 400), /*recompute=*/trial % 2 == 0);
  }
}

TEST_F(TrainTest, RecurrentLayersShareEachPromptAmongItsAnswers) {
  std::deque<TokenIds> tokens;
  std::deque<std::vector<uint8_t>> masks;
  std::vector<Sample> samples;
  int64_t needed = 0;
  for (const auto& [prompt_length, answers] :
       {std::pair{12, Shape{1, 70, 2}}, {30, {9}}, {131, {5, 1}}, {65, {3, 3, 66}}}) {
    const TokenIds prompt = random_tokens(prompt_length, 53);
    needed += prompt_length - 1;
    for (const int64_t length : answers) {
      std::ranges::copy(random_tokens(length, 53), std::back_inserter(tokens.emplace_back(prompt)));
      masks.emplace_back(prompt_length).resize(prompt_length + length, 1);
      samples.push_back({tokens.back(), masks.back()});
      needed += length;
    }
  }
  EXPECT_EQ(MicroBatch(ModelSpec::from_config(hybrid_config(), ""), {samples}).batch().size(), needed);
  for (const bool recompute : {false, true})
    expect_the_gradient_of_single_samples(samples, hybrid_config(), 2000, recompute);

  // The first of the last group's three answers would fit too.
  EXPECT_EQ(deal(samples, {.tokens = 500}, 1).front().pass_sizes.front(), 6);
}

TEST_F(TrainTest, APromptIsComputedOnceForItsAnswers) {
  const TokenIds first = random_tokens(25, 53);
  TokenIds second = first;
  second[20] = (second[20] + 1) % 53;
  std::vector<uint8_t> mask(25, 1);
  std::fill_n(mask.begin(), 20, 0);
  EXPECT_EQ(MicroBatch(ModelSpec::from_config(tiny_config(), ""),
                       {std::vector<Sample>{{first, mask}, {second, mask}}})
                .batch()
                .size(),
            24 + 5);
}

TEST_F(TrainTest, ANonFiniteStepChangesNothing) {
  const auto model = tiny_model(Trainable::kBase);
  const Tensor before = model->head().value.clone();
  const TokenIds tokens{1, 2, 3};
  const std::vector<uint8_t> mask{0, 1, 1};
  const std::vector<Sample> samples{{tokens, mask}};
  Trainer trainer(*model, {.limit = {.tokens = 9}});
  CrossEntropy divides_by_zero(0);
  EXPECT_FALSE(take_step(trainer, samples, divides_by_zero, 0.1, {}).applied);
  EXPECT_TRUE(model->head().value.equal(before));
  CrossEntropy sound(2);
  EXPECT_TRUE(take_step(trainer, samples, sound, 0.1, {}).applied);
  EXPECT_EQ(trainer.optimizer().updates(), 1);
}

TEST(ScheduleTest, WarmsUpAndDecaysFromThePeak) {
  Schedule schedule{.peak = 1, .minimum = 0.2, .decay = Decay::kCosine, .warmup_steps = 2, .total_steps = 10};
  EXPECT_DOUBLE_EQ(schedule.lr_at(1), 0.5);
  EXPECT_DOUBLE_EQ(schedule.lr_at(2), 1);
  EXPECT_DOUBLE_EQ(schedule.lr_at(3), 1);
  EXPECT_NEAR(schedule.lr_at(5), 0.882843, 1e-6);
  schedule.decay = Decay::kLinear;
  EXPECT_DOUBLE_EQ(schedule.lr_at(5), 0.8);
  EXPECT_DOUBLE_EQ(schedule.lr_at(10), 0.3);
}

TEST_F(TrainTest, NoStepIsFasterThanThePeak) {
  PeakRate peak(/*ranks=*/1);
  EXPECT_EQ(peak.share_of(4e18), 1);
  EXPECT_EQ(peak.share_of(1e18), 0.25);
}

TEST(DataOrderTest, EachEpochHasEveryRowOnceInANewOrder) {
  DataOrder order(23, /*shuffle=*/true, /*seed=*/1);
  std::vector<std::vector<int64_t>> epochs(2);
  for (int64_t step = 1; step <= 10; ++step)
    std::ranges::copy(order.batch(step, 5), std::back_inserter(epochs[(step - 1) / 5]));
  EXPECT_NE(epochs[0], epochs[1]);
  for (const auto& epoch : epochs) EXPECT_TRUE(std::ranges::is_permutation(epoch, identity_permutation(23)));
  EXPECT_EQ(DataOrder(23, true, 1).batch(7, 5), order.batch(7, 5));
}

TEST_F(TrainTest, PacksHoldEveryRowOnceAndAreNearlyFull) {
  std::vector<int64_t> lengths(500);
  for (int64_t& length : lengths) length = between(1, 60);
  const std::vector<Pack> packs = pack_by_best_fit(lengths, 128);
  std::vector<int64_t> seen;
  for (const Pack& pack : packs) {
    int64_t total = 0;
    for (const int64_t item : pack) total += lengths[seen.emplace_back(item)];
    EXPECT_LE(total, 128);
  }
  EXPECT_TRUE(std::ranges::is_permutation(seen, identity_permutation(500)));
  EXPECT_GT(ratio(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}), 128 * packs.size()), 0.95);
}

}  // namespace
}  // namespace onefold::testing
