// Our CUDA kernels of a training pass, in the emulator, against references in fp32.

#include "checks/probe.h"
#include "emulated_cuda.h"
#include "ops/delta_rule.h"

namespace onefold::testing {
namespace {

class CudaTrainingTest : public CudaKernelTest {
 protected:
  // Against the recurrence, token by token.
  void expect_the_recurrence(const Tensors& inputs, const Shape& lengths, const Shape& parents = {}) {
    const auto named = [](const Tensors& x) { return DeltaInputs{x[0], x[1], x[2], x[3], x[4]}; };
    const Offsets offsets(lengths, at::kCPU);
    Tensors ours{spaced(inputs[0]), spaced(inputs[1]), spaced(inputs[2], 3), guarded(inputs[3]),
                 typed(inputs[4])};
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i].requires_grad_();
      ours[i] = ours[i].detach().requires_grad_();
    }
    const Tensor actual = own.delta_rule.run(named(ours), ChunkLayout(offsets, parents), {});
    const Tensor expected = ops::delta_rule_reference(named(inputs), offsets, parents);
    EXPECT_LT(row_error(actual, expected), kDeltaTolerance);
    const Tensor gradient = drawn(expected.sizes().vec());
    ops::backward(actual, typed(gradient));
    ops::backward(expected, gradient);
    // A gate's gradients are compared by head, since one number alone may be a difference of large ones.
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_LT(row_error(ours[i].grad().transpose(0, 1), inputs[i].grad().transpose(0, 1)), kDeltaTolerance)
          << "input " << i;
  }

  Tensors delta_inputs(int64_t tokens, int64_t key, int64_t value, double decay) {
    return {drawn({tokens, 2, key}), drawn({tokens, 2, key}), drawn({tokens, 4, value}),
            normal({tokens, 4}).exp() * -decay, drawn({tokens, 4}).sigmoid().to(GetParam()).to(at::kFloat)};
  }
};

TEST_P(CudaTrainingTest, TheDeltaRuleAtTheModelsSizesTakesSixLaunches) {
  if (!is_bf16()) return;
  expect_the_recurrence(delta_inputs(200, 128, 128, 0.01), {199, 1});
  EXPECT_EQ(launches(), (Symbols{"UnitVectors_bf16", "PrepareChunks_bf16", "DeltaForward_bf16",
                                 "DeltaBackward_bf16", "ChunkGradients_bf16", "UnitGradients_bf16"}));
}

TEST_P(CudaTrainingTest, TheDeltaRuleWithBranchesAndStrongDecays) {
  if (!is_bf16()) return;
  for (const double decay : {0.003, 1.0, 30.0}) {
    SCOPED_TRACE(decay);
    expect_the_recurrence(delta_inputs(333, 72, 24, decay), {64, 65, 3, 1, 63, 130, 7},
                          {-1, 0, 0, -1, -1, 4, 4});
  }
}

// The worst case for bf16: an output is then a sum of a chunk's corrections that all but cancel, and each has
// been rounded, as has its factor. A power series for the inverse would be off by orders of magnitude.
TEST_P(CudaTrainingTest, WithEqualKeysTheDeltaRulesErrorGrowsWithTheRootOfAChunk) {
  if (!is_bf16()) return;
  const c10::NoGradGuard no_graph;
  Tensors x = delta_inputs(128, 32, 32, 1e-3);
  x[1] = x[1][0].expand_as(x[1]).clone();
  x[4].fill_(63.0 / 64);
  const Offsets offsets({128}, at::kCPU);
  EXPECT_LT(row_error(own.delta_rule.run({typed(x[0]), typed(x[1]), typed(x[2]), x[3], typed(x[4])},
                                         ChunkLayout(offsets), {}),
                      ops::delta_rule_reference({x[0], x[1], x[2], x[3], x[4]}, offsets)),
            2 * 0x1p-8 * std::sqrt(kDeltaChunkTokens));
}

TEST_P(CudaTrainingTest, ANanStaysInItsSequence) {
  if (!is_bf16()) return;
  const c10::NoGradGuard no_graph;
  const Tensors x = delta_inputs(30, 16, 16, 0.1);
  for (const Tensor& input : x) input.slice(0, 10, 20).fill_(NAN);
  const Tensor output = own.delta_rule.run({typed(x[0]), typed(x[1]), typed(x[2]), x[3], typed(x[4])},
                                           ChunkLayout({{10, 10, 10}, at::kCPU}), {});
  EXPECT_EQ(to_vector<int64_t>(output.isnan().view({3, -1}).any(1)), (Shape{0, 1, 0}));
}

TEST_P(CudaTrainingTest, TheOtherKernelsPassTheirTrialsAtAwkwardSizes) {
  for (const auto& [hidden, width, per_token, value, taps] :
       {std::array{264, 136, 8, 128, 4}, {8, 8, 1, 7, 2}, {37, 11, 3, 33, 1}}) {
    const KernelSizes sizes{.hidden = hidden,
                            .experts_per_token = per_token,
                            .expert_width = width,
                            .delta_key = 6,
                            .delta_value = value,
                            .conv_width = taps};
    std::vector<std::string> ids{"expert-sums", "expert-sum-gradients", "convolution",
                                 "convolution-gradients", "gated-norm-gradients"};
    if (is_bf16() && hidden % 8 == 0) ids.insert(ids.end(), {"grouped-products", "grouped-gradients"});
    for (const std::string& id : ids) {
      const Check check = probe_kernel(id, own, sizes, /*thorough=*/false);
      EXPECT_LT(check.error, tolerance()) << id << " at " << hidden << ' ' << check.outcome();
      EXPECT_TRUE(check.passed());
    }
  }
}

INSTANTIATE_TEST_SUITE_P(BothDtypes, CudaTrainingTest, emulated_dtypes());

}  // namespace
}  // namespace onefold::testing
