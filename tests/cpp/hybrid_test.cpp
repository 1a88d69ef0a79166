
#include <ATen/ops/cat.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/silu.h>

#include "checks/probe.h"
#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
#include "ops/rms_norm.h"
#include "ops/router.h"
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
    Tensors theirs;
    for (const Tensor& input : inputs) {
      ours.push_back(input.detach().requires_grad_());
      theirs.push_back(input.detach().requires_grad_());
    }
    const Tensor actual = op(ours);
    const Tensor expected = reference(theirs);
    EXPECT_LT(error_of(actual, expected), 1e-5);
    const Tensor gradient = normal(expected.sizes().vec());
    ops::backward(actual, gradient);
    ops::backward(expected, gradient);
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_LT(error_of(ours[i].grad(), theirs[i].grad()), 1e-5) << "input " << i;
  }

  Tensors delta_inputs(int64_t tokens, double decay) {
    return {normal({tokens, 2, 6}), normal({tokens, 2, 6}), normal({tokens, 4, 5}),
            normal({tokens, 4}).exp() * -decay, normal({tokens, 4}).sigmoid()};
  }
  static DeltaInputs named(const Tensors& x) { return {x[0], x[1], x[2], x[3], x[4]}; }

  void expect_chunks_follow_the_recurrence(const Tensors& inputs, const Offsets& offsets,
                                           const Shape& parents = {}) {
    for (const auto run : {ops::delta_rule, ops::delta_rule_by_chunks})
      expect_same_output_and_gradients(
          [&](const Tensors& x) { return run(named(x), ChunkLayout(offsets, parents), {}); },
          [&](const Tensors& x) { return ops::delta_rule_reference(named(x), offsets, parents); }, inputs);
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

TEST_F(HybridTest, BranchesGoOnFromTheirParentsState) {
  for (int trial = 0; trial < 6; ++trial) {
    Shape lengths;
    Shape parents;
    for (int64_t trunks = between(1, 3); trunks > 0; --trunks) {
      const int64_t trunk = std::ssize(lengths);
      for (int64_t i = 0, branches = between(0, 3); i <= branches; ++i) {
        lengths.push_back(between(1, 140));
        parents.push_back(i == 0 ? -1 : trunk);
      }
    }
    const Offsets offsets(lengths, at::kCPU);
    expect_chunks_follow_the_recurrence(delta_inputs(offsets.host.back(), trial % 2 == 0 ? 0.01 : 5), offsets,
                                        parents);
  }
}

TEST_F(HybridTest, ALongSequenceHasLargerChunks) {
  const Offsets offsets({5, 4200}, at::kCPU);
  EXPECT_EQ(ChunkLayout(offsets).by_number.chunk_tokens, 128);
  expect_chunks_follow_the_recurrence(delta_inputs(4205, 0.02), offsets);
}

TEST_F(HybridTest, TheBatchedDeltaRulePassesTheTrialOfItsKernel) {
  const Check check = probe_kernel("delta-rule", {.delta_rule = {"no kernel", ops::delta_rule_by_chunks}},
                                   {.delta_key = 12, .delta_value = 7}, /*thorough=*/false);
  EXPECT_LT(check.error, 1e-5) << check.outcome();
}

TEST_F(HybridTest, TheGatedNormsWrittenGradientIsAutograds) {
  const Tensor weight = normal({7}).requires_grad_();
  for (const Kernels& kernels : {Kernels(backend().kernels()), Kernels()}) {
    backend().set_kernels(kernels);
    const ops::Weight own{weight.detach(), weight.detach() * 0};
    weight.mutable_grad().reset();
    expect_same_output_and_gradients(
        [&](const Tensors& x) { return ops::gated_rms_norm(x[0], x[1], own, 0.1); },
        [&](const Tensors& x) {
          return x[0] / (x[0].square().mean(2, true) + 0.1).sqrt() * weight * at::silu(x[1]);
        },
        {normal({9, 3, 7}), normal({9, 3, 7})});
    EXPECT_LT(error_of(own.gradient, weight.grad()), 1e-5);
  }
}

TEST_F(HybridTest, TheWrittenGradientsOfDispatchAreAutograds) {
  const Tensor chosen = std::get<1>(normal({11, 5}).topk(3));
  const ops::ExpertDispatch dispatch(chosen, 5, Group());
  for (const Kernels& kernels : {Kernels(backend().kernels()), Kernels()}) {
    backend().set_kernels(kernels);
    // Each expert multiplies by its number.
    const Tensor factors = std::get<0>(chosen.flatten().sort()).unsqueeze(1);
    expect_same_output_and_gradients(
        [&](const Tensors& x) { return dispatch.combine(dispatch.to_experts(x[0]) * factors, x[1]); },
        [&](const Tensors& x) { return x[0] * (x[1] * chosen).sum(1, true); },
        {normal({11, 13}), normal({11, 3})});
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
  const ConvLayout layout(Offsets(lengths, at::kCPU), 4);
  expect_same_output_and_gradients([&](const Tensors& x) { return ops::causal_conv(x[0], x[1], layout); },
                                   reference, {normal({17, 7}), normal({7, 1, 4})});
}

// The second parent is shorter than a window.
TEST_F(HybridTest, TheConvolutionOfABranchIsThatOfItsParentAndItself) {
  const Shape lengths{6, 1, 4, 2, 5, 3};
  const Shape parents{-1, 0, 0, -1, 3, -1};
  const auto reference = [&](const Tensors& x) {
    const Tensors parts = x[0].split_with_sizes(lengths);
    Tensors outputs;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Tensor whole = parents[i] < 0 ? parts[i] : at::cat({parts[parents[i]], parts[i]});
      outputs.push_back(at::conv1d(whole.t(), x[1], {}, {1}, Shape{3}, {1}, 11)
                            .narrow(1, whole.size(0) - lengths[i], lengths[i])
                            .t());
    }
    return at::silu(at::cat(outputs));
  };
  const ConvLayout layout(Offsets(lengths, at::kCPU), 4, parents);
  for (const Kernels& kernels : {Kernels(backend().kernels()), Kernels()}) {
    backend().set_kernels(kernels);
    expect_same_output_and_gradients([&](const Tensors& x) { return ops::causal_conv(x[0], x[1], layout); },
                                     reference, {normal({21, 11}), normal({11, 1, 4})});
  }
}

TEST_F(HybridTest, OfEqualExpertsTheLowestWins) {
  const Tensor probabilities =
      to_tensor(std::vector<float>{0.1, 0.3, 0.1, 0.3, 0.1, 0.1}, at::kCPU).expand({8, 6});
  const Tensor chosen = ops::best_of(probabilities, 3);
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
