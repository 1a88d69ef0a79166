
#include <ATen/ops/cat.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/silu.h>

#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
#include "rollout/engine.h"
#include "support.h"
#include "train/scorer.h"

namespace onefold::testing {
namespace {

class HybridTest : public CpuTest {
 protected:
  using Function = std::function<Tensor(const Tensors&)>;

  void expect_same_output_and_gradients(const Function& op, const Function& reference,
                                        const Tensors& inputs) {
    Tensors ours;
    for (const Tensor& input : inputs) ours.push_back(input.requires_grad_().detach().requires_grad_());
    const Tensor actual = op(ours);
    const Tensor expected = reference(inputs);
    EXPECT_LT(error_of(actual, expected), 1e-5);
    const Tensor gradient = normal(expected.sizes().vec());
    ops::backward(actual, gradient);
    ops::backward(expected, gradient);
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_LT(error_of(ours[i].grad(), inputs[i].grad()), 1e-5) << "input " << i;
  }

  Tensors delta_inputs(int64_t tokens, double decay) {
    return {normal({tokens, 2, 6}), normal({tokens, 2, 6}), normal({tokens, 4, 5}),
            normal({tokens, 4}).exp() * -decay, normal({tokens, 4}).sigmoid()};
  }
  static ops::DeltaInputs named(const Tensors& x) { return {x[0], x[1], x[2], x[3], x[4]}; }

  void expect_chunks_follow_the_recurrence(const Tensors& inputs, const Offsets& offsets) {
    expect_same_output_and_gradients(
        [&](const Tensors& x) { return ops::delta_rule(named(x), ops::ChunkLayout(offsets)); },
        [&](const Tensors& x) { return ops::delta_rule_reference(named(x), offsets); }, inputs);
  }
};

TEST_F(HybridTest, TheChunkedDeltaRuleIsTheRecurrentOne) {
  for (const Shape& lengths : {Shape{1, 1}, Shape{3, 1, 7}, Shape{64, 65, 1, 200, 63}, Shape{129}}) {
    for (const double decay : {0.01, 30.0}) {
      const Offsets offsets(lengths, at::kCPU);
      expect_chunks_follow_the_recurrence(delta_inputs(offsets.host.back(), decay), offsets);
    }
  }
}

TEST_F(HybridTest, TheDeltaRuleStaysAccurateWhenEveryKeyIsTheSame) {
  Tensors inputs = delta_inputs(128, 1e-3);
  inputs[1] = inputs[1][0].expand_as(inputs[1]).clone();
  inputs[4].fill_(0.99);
  expect_chunks_follow_the_recurrence(inputs, Offsets({128}, at::kCPU));
}

TEST_F(HybridTest, TheConvolutionStartsAfreshWithEachSequence) {
  const Shape lengths{5, 1, 2, 9};
  const auto reference = [&](const Tensors& x) {
    Tensors outputs = x[0].split_with_sizes(lengths);
    for (Tensor& part : outputs)
      part = at::conv1d(part.t(), x[1], {}, {1}, Shape{3}, {1}, 7).narrow(1, 0, part.size(0)).t();
    return at::silu(at::cat(outputs));
  };
  const ops::ConvLayout layout(Offsets(lengths, at::kCPU), 4);
  expect_same_output_and_gradients([&](const Tensors& x) { return ops::causal_conv(x[0], x[1], layout); },
                                   reference, {normal({17, 7}), normal({7, 1, 4})});
}

TEST_F(HybridTest, OfEqualExpertsTheLowestWins) {
  const Tensor probabilities =
      to_tensor(std::vector<float>{0.1, 0.3, 0.1, 0.3, 0.1, 0.1}, at::kCPU).expand({8, 6});
  const Tensor chosen = Routing().choose(0, probabilities, 3, {{}, 8}).experts;
  EXPECT_TRUE(chosen.equal(to_tensor(Shape{1, 3, 0}, at::kCPU).expand({8, 3})));
}

TEST_F(HybridTest, TheTrainerReplaysTheSamplersRoutes) {
  Json config = hybrid_config();
  config["model_type"] = "qwen3_moe";
  const auto model = tiny_model(Trainable::kNothing, config);
  RolloutEngine engine(*model, {.records_routes = true},
                       {.blocks = 12, .block_tokens = 4, .running_sequences = 4, .prefill_tokens = 9});
  engine.add({0, 0, random_tokens(21, 53), 4, 16, RandomKey(1)});
  std::vector<Trajectory> answers;
  while (!engine.idle()) std::ranges::move(engine.step(0), std::back_inserter(answers));
  EXPECT_GT(engine.preemptions(), 0);

  const auto gap = [&] {
    std::vector<Sample> samples;
    std::vector<float> sampled;
    for (const Trajectory& answer : answers) {
      samples.push_back({.tokens = answer.tokens, .is_target = answer.loss_mask, .routes = answer.routes});
      sampled.insert(sampled.end(), answer.logprobs.begin(), answer.logprobs.end());
    }
    return error_of(score_samples(*model, samples, {.tokens = 200}).logprobs, to_tensor(sampled, at::kCPU));
  };
  EXPECT_LT(gap(), 1e-5);
  // In the prompt, which this answer would otherwise share with the one before it.
  ExpertId& route = answers.back().routes[model->spec().choices_per_token() * 15];
  route = (route + 1) % 8;
  EXPECT_GT(gap(), 1e-4);
}

}  // namespace
}  // namespace onefold::testing
