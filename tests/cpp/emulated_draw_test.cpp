// Our CUDA kernel that draws tokens, in the emulator.

#include "emulated_cuda.h"
#include "ops/sample.h"

namespace onefold::testing {
namespace {

class CudaDrawTest : public CudaKernelTest {
 protected:
  using Rules = std::vector<ops::SamplingRule>;

  static Rules mixed_rules() {
    return {{0.7},     {0},       {1, 0.6},         {1.3, 1, 40},   {0.8, 0.8, 20}, {1, 1, 1},
            {1, 1e-9}, {2, 0.97}, {1, 0.3, 500000}, {1, 1, 500000}, {1, 0.9, 1500}, {0.01, 0.95}};
  }

  DrawRules on_device(const Rules& rules) {
    DrawRules all;
    const auto column = [&](DType dtype, const auto& of_rule) {
      std::vector<double> values;
      for (const ops::SamplingRule& rule : rules) values.push_back(static_cast<double>(of_rule(rule)));
      return guarded(to_tensor(values, at::kCPU).to(dtype));
    };
    for (const ops::SamplingRule& rule : rules) ops::include_rule(all.needs, rule);
    all.keys = column(at::kInt, [&](const auto& /*rule*/) { return between(INT32_MIN, INT32_MAX); });
    all.inverse_temperature =
        column(at::kFloat, [](const auto& rule) { return rule.is_greedy() ? 1 : 1 / rule.temperature; });
    all.top_p = column(at::kFloat, [](const auto& rule) { return rule.top_p; });
    all.top_k = column(at::kInt, [](const auto& rule) { return rule.top_k; });
    all.greedy = column(at::kInt, [](const auto& rule) { return rule.is_greedy(); });
    return all;
  }

  void expect_same_draws(const Tensor& logits, const Rules& rules) {
    const DrawRules all = on_device(rules);
    const Tensor actual = own.draw.run(typed(logits), all);
    const Tensor expected = ops::draw_reference(logits.to(GetParam()).to(at::kFloat), all);
    for (int64_t row = 0; row < logits.size(0); ++row) {
      SCOPED_TRACE(formatted("row {} of {} tokens", row, logits.size(1)));
      const auto got = to_vector<double>(actual[row]);
      const auto wanted = to_vector<double>(expected[row]);
      const auto expect_near = [&](int column) {
        EXPECT_NEAR(got[column], wanted[column], 1e-4 * std::max(1.0, std::abs(wanted[column]))) << column;
      };
      EXPECT_EQ(got[ops::kDrawnToken], wanted[ops::kDrawnToken]);
      expect_near(ops::kDrawnLogprob);
      if (rules[row].truncates()) expect_near(ops::kDrawnCutoff);
    }
  }
};

TEST_P(CudaDrawTest, PicksTheReferencesTokens) {
  const Rules rules = mixed_rules();
  for (const int64_t vocabulary : {1, 53, 128, 1000, 4099, 248320}) {
    expect_same_draws(normal({std::ssize(rules), vocabulary}) * 4, rules);
    EXPECT_EQ(launches(), Symbols{variant("Draw", vocabulary % 8 == 0, "bf16x8")});
  }
}

TEST_P(CudaDrawTest, ReadsLogitsInPartsAsTheyLie) {
  const Rules rules = mixed_rules();
  const DrawRules all = on_device(rules);
  for (const auto& [parts, vocabulary] : {std::pair{2, 5000}, {8, 72}, {3, 53}, {2, 4}}) {
    const Tensor logits = spaced(normal({parts, std::ssize(rules), vocabulary}) * 3).transpose(0, 1);
    const Tensor actual = own.draw.run(logits, all);
    EXPECT_EQ(launches(), Symbols{variant("Draw", vocabulary % 8 == 0, "bf16x8")});
    EXPECT_TRUE(actual.equal(own.draw.run(typed(logits.flatten(1)), all)));
    launches();
  }
}

TEST_P(CudaDrawTest, KeepsTiesWhateverTheMagnitudes) {
  const Rules rules = mixed_rules();
  const auto logits = [&] { return normal({std::ssize(rules), 2000}); };
  expect_same_draws((logits() * 2).round(), rules);
  expect_same_draws(logits().clamp_max(0), rules);
  expect_same_draws(logits() * 0, rules);
  expect_same_draws(logits().masked_fill(logits() < 2, -INFINITY), rules);
  // These are beyond the histogram of bf16's values.
  expect_same_draws((logits() * 2).round() * 0x1p-30, rules);
  expect_same_draws((logits() * 2).round() * 0x1p20, rules);
  expect_same_draws(((logits() * 2).round() - 20) * 0x1p10, rules);
}

TEST_P(CudaDrawTest, MakesTwoPassesOverBf16Logits) {
  if (!is_bf16()) return;
  const Rules rules = mixed_rules();
  const Tensor logits = typed(normal({std::ssize(rules), 32768}) * 3);
  logits.slice(1, 0, 5000).fill_(0);
  logits.slice(1, 5000, 6000).fill_(-INFINITY);
  own.draw.run(logits, on_device(rules));
  EXPECT_EQ(streamed_bytes(), 2 * byte_count(logits));
}

TEST_P(CudaDrawTest, ABrokenRowGetsAValidTokenAndNoLogprob) {
  const Rules rules = mixed_rules();
  for (const float broken : {NAN, -NAN, INFINITY}) {
    for (const int64_t count : {1, 300}) {
      const Tensor logits = typed(normal({std::ssize(rules), 300}));
      logits.slice(1, -count).fill_(broken);
      const Tensor result = own.draw.run(logits, on_device(rules));
      const Tensor tokens = result.select(1, ops::kDrawnToken);
      EXPECT_TRUE((tokens >= 0).logical_and(tokens < 300).all().item<bool>());
      EXPECT_FALSE(result.select(1, ops::kDrawnLogprob).isfinite().any().item<bool>());
    }
  }
}

INSTANTIATE_TEST_SUITE_P(BothDtypes, CudaDrawTest, emulated_dtypes());

}  // namespace
}  // namespace onefold::testing
