// Our own CUDA kernels, in the emulator, against their references in fp32.

#include "emulated_cuda.h"

#include <numeric>
#include <set>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include "base/random.h"
#include "checks/probe.h"
#include "checks/trial_job.h"
#include "ops/attention.h"
#include "ops/rms_norm.h"
#include "ops/rotary.h"
#include "ops/step.h"

namespace onefold::testing {
namespace {

template <typename Run>
struct TwoWarps : Run {
  static constexpr int kThreads = 64;
  using Shared = cuda::Array<float, 8>;
};

// Of two blocks.
template <typename Run>
std::string emulation_error(Run run) {
  const TwoWarps<Run> kernel{run};
  const auto entry = cuda::emulation::entry_of<TwoWarps<Run>>("kernel");
  return message_of<std::runtime_error>([&] { cuda::emulation::run(entry, &kernel, 2, entry.shared_bytes); });
}

TEST(CudaEmulatorTest, ReportsWhatWouldFaultOrHang) {
  EXPECT_EQ(emulation_error([](const auto& block) {
              block.read(cuda::pack_at<8>(static_cast<cuda::Bf16*>(block.shared) + 4));
            }),
            "kernel: a misaligned access");
  EXPECT_EQ(emulation_error([](const auto& block) {
              if (block.lane() < 31) block.shuffle(0, 0);
            }),
            "kernel: the lanes of a warp wait at different places");
  EXPECT_EQ(emulation_error([](const auto& block) {
              if (block.warp() == 0) block.sync();
            }),
            "kernel: a warp left while others wait at a barrier");
  EXPECT_EQ(emulation_error([](const auto& block) { static_cast<float*>(block.shared)[8] = 0; }),
            "kernel: a write beyond its shared memory");
  EXPECT_EQ(emulation_error([](const auto& block) { block.sync(); }), "");
  EXPECT_FALSE(cuda::emulate("another_kernel", nullptr, 1, 0));
}

TEST(CudaEmulatorTest, AMissingBarrierShowsEitherWay) {
  for (const int writer : {0, 63}) {
    for (const bool syncs : {false, true}) {
      float sum = 0;
      emulation_error([&](const auto& block) {
        if (block.thread == writer) cuda::shared_as<float>(block) = 1;
        if (syncs) block.sync();
        sum += cuda::shared_as<float>(block);
      });
      EXPECT_EQ(sum == 128, syncs);
    }
  }
}

TEST_P(EmulatedCudaTest, EachKernelPassesItsQualification) {
  const KernelSizes sizes{.head = 64,
                          .heads_per_kv = 3,
                          .rotary_pairs = 16,
                          .hidden = 96,
                          .vocabulary = 1000,
                          .experts = 12,
                          .experts_per_token = 2,
                          .expert_width = 32,
                          .delta_key = 24,
                          .delta_value = 40,
                          .conv_width = 4,
                          .decodes = true};
  const auto checks = probe_kernels(own, sizes, /*thorough=*/true);
  EXPECT_EQ(checks.size(), is_bf16() ? 21 : 18);
  for (const Check& check : checks) {
    EXPECT_TRUE(check.passed()) << check.name << ' ' << check.outcome();
    EXPECT_LT(check.error, check.name == "delta rule (own)" ? kDeltaTolerance : tolerance()) << check.name;
  }
}

// GLM's heads fill no whole tile, and the last latent is of no size that has tiles.
TEST_P(EmulatedCudaTest, LatentsAndSigmoidRoutersPassTheirQualification) {
  for (const auto& [heads, pairs, latent, groups] :
       {std::tuple{20, 32, 512, 1}, {3, 32, 512, 8}, {5, 3, 22, 4}}) {
    const KernelSizes sizes{.heads_per_kv = heads,
                            .rotary_pairs = pairs,
                            .experts = 72,
                            .experts_per_token = 5,
                            .latent = latent,
                            .expert_groups = groups,
                            .kept_expert_groups = ceil_div(groups, 2)};
    for (const char* id : {"decode", "sigmoid-choice"}) {
      const Check check = probe_kernel(id, own, sizes, /*thorough=*/true);
      EXPECT_TRUE(check.passed() && check.error < tolerance()) << check.name << ' ' << check.outcome();
    }
    EXPECT_EQ(std::ranges::count(launches(), "AttendToLatents_bf16"), is_bf16() && latent == 512 ? 1 : 0);
  }
}

TEST_P(EmulatedCudaTest, AJobTrainsAndSamplesAsWithTheReferences) {
  backend().set_kernels(cuda::with_own_kernels(
      usual, GetParam(), kernel_sizes(trial_model(), /*samples=*/true), launch_in_emulator));
  const TrialJob job{Mesh()};
  backend().set_kernels(usual);
  for (const Check& check : job.check_against_active_backend())
    EXPECT_TRUE(check.passed()) << check.name << ' ' << check.outcome();
}

TEST_P(CudaKernelTest, AddsAndNorms) {
  for (const auto& [hidden, gap] : {std::pair{37, 8}, {2560, 8}, {2048, 3}}) {
    for (const bool zero_centered : {false, true}) {
      const Tensors x{drawn({3, hidden}), drawn({3, hidden}), drawn({hidden})};
      const Tensors actual =
          own.add_norm.run(spaced(x[0], gap), typed(x[1]), {typed(x[2]), 0.25, zero_centered});
      EXPECT_TRUE(actual[0].equal((x[0] + x[1]).to(GetParam())));
      expect_close(actual[1], ops::add_norm_reference(x[0], x[1], {x[2], 0.25, zero_centered})[1]);
      EXPECT_EQ(launches(), Symbols{variant("AddNorm", hidden == 2560, "bf16x8")});
    }
  }
}

TEST_P(CudaKernelTest, GatesANorm) {
  for (const int64_t size : {10, 128, 200}) {
    const Tensors x{drawn({3, 5, size}), drawn({3, 5, size}, 3), normal({size})};
    expect_close(own.gated_norm.run(typed(x[0]), spaced(x[1], 3), guarded(x[2]), 0.25),
                 ops::gated_rms_norm_reference(x[0], x[1], x[2], 0.25));
    EXPECT_EQ(launches().size(), 1);
  }
}

TEST_P(CudaKernelTest, StoresKeys) {
  const Tensor slots = ints({47, 0, 16, 15, 30});
  for (const auto& [size, pairs] : {std::pair{8, 1}, {64, 32}, {128, 64}, {256, 32}}) {
    for (const int kind : {0, 1, 2}) {  // no norm, a plain one, a zero-centered one
      const auto norm = [&](const Tensor& weight) {
        return NormWeight{kind > 0 ? weight : Tensor(), 0.25, kind == 2};
      };
      const auto [cos, sin] = ops::rotary_angles(at::arange(5), normal({pairs}), GetParam());
      const Tensors x{drawn({5, 6, size}), drawn({5, 2, size}), drawn({5, 2, size}), drawn({size}),
                      drawn({size})};
      const KvPages expected{drawn({3, 16, 2, size}), drawn({3, 16, 2, size})};
      const KvPages pages{typed(expected.keys), typed(expected.values)};
      const Tensor query = own.store_keys.run({spaced(x[0], size), spaced(x[1], 1), spaced(x[2]),
                                               norm(typed(x[3])), norm(typed(x[4])), typed(cos), typed(sin)},
                                              pages, slots);
      expect_close(query, ops::store_keys_reference({x[0], x[1], x[2], norm(x[3]), norm(x[4]),
                                                     cos.to(at::kFloat), sin.to(at::kFloat)},
                                                    expected, slots));
      expect_close(pages.keys, expected.keys);
      EXPECT_TRUE(pages.values.equal(expected.values.to(GetParam())));
      EXPECT_EQ(launches().size(), 1);
    }
  }
}

class CudaAttentionTest : public CudaKernelTest {
 protected:
  struct Problem {
    Tensor query;
    KvPages pages;
    PagedRows rows;
    Tensor expected;
  };

  // In scattered blocks, with NaN in every slot that is not used.
  Problem problem_of(const Shape& lengths, int64_t size, int64_t sharing, int64_t block_tokens,
                     int64_t kv_heads = 2) {
    const int64_t width = ceil_div(std::ranges::max(lengths), block_tokens) + 1;
    int64_t blocks = 1;
    for (const int64_t length : lengths) blocks += ceil_div(length, block_tokens);
    Shape free = random_permutation(blocks, RandomKey(1));
    Shape tables(lengths.size() * width, free.front());
    Shape slots;
    for (int64_t row = 0; row < std::ssize(lengths); ++row) {
      for (int64_t token = 0; token < lengths[row]; ++token) {
        int64_t& block = tables[(row * width) + (token / block_tokens)];
        if (token % block_tokens == 0) block = free[--blocks];
        slots.push_back((block * block_tokens) + (token % block_tokens));
      }
    }
    const auto pool_of = [&](const Tensor& tokens) {
      const Tensor pool = at::full({std::ssize(free) * block_tokens, kv_heads, size}, NAN, at::kFloat);
      return typed(pool.index_copy_(0, to_tensor(slots, at::kCPU), tokens)).unflatten(0, {-1, block_tokens});
    };
    const Tensor query = drawn({std::ssize(lengths), sharing * kv_heads, size}, 2);
    const Tensor key = drawn({std::ssize(slots), kv_heads, size});
    const Tensor value = drawn(key.sizes().vec());
    return {spaced(query),
            {pool_of(key), pool_of(value)},
            {ints(tables).view({-1, width}), ints(lengths)},
            ops::attention_reference(query, key, value,
                                     {{Shape(lengths.size(), 1), at::kCPU}, {lengths, at::kCPU}})};
  }

  Tensor attend(const Problem& problem) const {
    return own.paged_decode.run(problem.query, problem.pages, problem.rows);
  }
};

TEST_P(CudaAttentionTest, MatchesAtAwkwardLengths) {
  struct Case {
    int64_t size;
    int64_t sharing;
    int64_t block;
    const char* tiles = nullptr;
  };
  for (const auto& [size, sharing, block, tiles] :
       {Case{64, 7, 16, "64x8"}, Case{64, 9, 128, "64x16"}, Case{128, 1, 128, "128x8"},
        Case{128, 16, 16, "128x16"}, Case{256, 8, 128, "256x8"}, Case{256, 12, 16, "256x16"}, Case{8, 2, 16},
        Case{80, 3, 128}, Case{64, 2, 24}, Case{64, 17, 16}}) {
    SCOPED_TRACE(formatted("size {}, {} heads a KV head", size, sharing));
    const Problem problem =
        problem_of({1, block - 1, block, block + 1, 512, 513, 2049}, size, sharing, block);
    expect_close(attend(problem), problem.expected);
    const bool is_tiled = is_bf16() && tiles != nullptr;
    EXPECT_EQ(launches(), (Symbols{is_tiled ? formatted("AttendByTiles_{}", tiles) : variant("AttendPlainly"),
                                   variant("MergeSplits")}));
  }
}

TEST_P(CudaAttentionTest, ALongRowsStretchesShareItsSplits) {
  constexpr int64_t kRound = int64_t{cuda::kStretchTokens} * cuda::kMostSplits;
  const Problem problem = problem_of({kRound, kRound + 1, (2 * kRound) + 600}, 64, 4, 128, 1);
  expect_close(attend(problem), problem.expected);
}

TEST_P(CudaAttentionTest, ReadsEachKeyAndValueOnce) {
  if (!is_bf16()) return;
  attend(problem_of({16, 1024}, 128, 16, 128));
  EXPECT_EQ(streamed_bytes(), int64_t{2} * (16 + 1024) * 2 * 128 * 2);
}

// So many rows that blocks take turns at the splits.
TEST_P(CudaAttentionTest, ARowsBitsDependOnNothingElse) {
  const Problem alone = problem_of({1100}, 64, 2, 16, 8);
  Shape lengths(512, 1);
  lengths[5] = 1100;
  const Tensor tables = alone.rows.block_tables.repeat({512, is_bf16() ? 3 : 1});
  const Tensor together =
      own.paged_decode.run(alone.query.expand({512, -1, -1}), alone.pages, {tables, ints(lengths)});
  EXPECT_TRUE(together[5].equal(attend(alone)[0]));
}

// The last two rows pad the step, and share a slot.
Shape slots_with_padding() { return {3, 5, 0, 1, 1}; }

void expect_same_but_for_padding(const Tensor& actual, const Tensor& expected, double tolerance) {
  const Tensor kept = to_tensor(Shape{0, 2, 3, 4, 5}, at::kCPU);
  EXPECT_LE(row_error(actual.index_select(0, kept), expected.index_select(0, kept)), tolerance);
}

TEST_P(CudaKernelTest, StepsAConvolution) {
  const Tensor slots = ints(slots_with_padding());
  for (const auto& [channels, width] : {std::pair{1160, 4}, {22, 4}, {64, 2}, {64, 5}}) {
    const Tensors x{drawn({5, channels}), drawn({channels, 1, width}), drawn({6, width - 1, channels})};
    const Tensor windows = typed(x[2]);
    const Tensor output = own.conv_step.run(spaced(x[0]), typed(x[1]), windows, slots);
    expect_close(output.slice(0, 0, 3), ops::conv_step_reference(x[0], x[1], x[2], slots).slice(0, 0, 3));
    expect_same_but_for_padding(windows, x[2], 0);
    EXPECT_EQ(launches(), Symbols{variant("ConvStep", channels == 1160, "bf16x8")});
  }
}

TEST_P(CudaKernelTest, StepsTheDeltaRule) {
  const Tensor slots = ints(slots_with_padding());
  for (const auto& [key, value] : {std::pair{128, 128}, {6, 10}, {96, 33}, {257, 3}}) {
    // Time steps reach the linear part of softplus.
    const DeltaProjections x{drawn({5, 2, key}), drawn({5, 2, key}), drawn({5, 4, value}), drawn({5, 4}),
                             drawn({5, 4}, 20),  normal({4}),        normal({4}) - 3};
    const Tensor expected = normal({6, 4, value, key}) * 0.2;
    const Tensor states = guarded(expected);
    const Tensor output =
        own.delta_step.run({spaced(x.query), spaced(x.key), spaced(x.value, 1), spaced(x.beta_logit, 1),
                            spaced(x.time_step, 3), guarded(x.time_step_bias), guarded(x.log_decay_rate)},
                           states, slots);
    // The trainer rounds beta to the dtype, and nothing else on the way to the state.
    DeltaProjections rounding = x;
    rounding.beta_logit = x.beta_logit.to(GetParam());
    expect_close(output.slice(0, 0, 3), ops::delta_step_reference(rounding, expected, slots).slice(0, 0, 3));
    expect_same_but_for_padding(states, expected, 1e-5);
    EXPECT_EQ(launches(), Symbols{variant("DeltaStep", key % 4 == 0, "bf16x4")});
  }
}

TEST_P(CudaKernelTest, ChoosesExperts) {
  for (const auto& [rows, hidden, experts, per_token] :
       {std::array{19, 2048, 256, 8}, {1, 1184, 61, 40}, {33, 48, 7, 2}}) {
    const Tensor input = drawn({rows, hidden});
    const Tensor router = drawn({experts, hidden}, 1 / std::sqrt(hidden));
    for (const bool normalizes : {false, true}) {
      const ExpertChoice actual = own.choose_experts.run(spaced(input), typed(router), per_token, normalizes);
      const ExpertChoice expected = ops::choose_experts_reference(input, router, per_token, normalizes);
      EXPECT_TRUE(actual.experts.equal(expected.experts));
      EXPECT_LT(row_error(actual.weights, expected.weights), 1e-5);
      EXPECT_EQ(launches(), (Symbols{variant("RouterLogits", hidden != 48, "tiled"), "ChooseExperts_fp32"}));
    }
  }
}

TEST_P(CudaKernelTest, TiedExpertsGoInOrderAndANanStaysInItsRow) {
  const Tensor input = drawn({4, 64});
  input[1].fill_(0);
  input[2][5] = NAN;
  input[3][5] = INFINITY;
  const Tensor experts =
      own.choose_experts.run(typed(input), typed(drawn({20, 64}).repeat({2, 1})), 4, true).experts;
  EXPECT_EQ(experts[0][1].item<int>(), experts[0][0].item<int>() + 20);
  EXPECT_EQ(to_vector<int64_t>(experts[1]), (Shape{0, 1, 2, 3}));
  for (const int64_t row : {2, 3}) {
    const Shape chosen = to_vector<int64_t>(experts[row]);
    EXPECT_EQ(std::set(chosen.begin(), chosen.end()).size(), 4);
    EXPECT_TRUE(std::ranges::min(chosen) >= 0 && std::ranges::max(chosen) < 40);
  }
}

class CudaExpertsTest : public CudaKernelTest {
 protected:
  ExpertChoice choice_of(int64_t rows, int64_t per_token, int64_t experts) {
    const Tensor ranking = std::get<1>(normal({rows, experts}).topk(per_token, 1));
    return {guarded(ranking.to(at::kInt)), guarded(normal({rows, per_token}).softmax(1))};
  }
  ExpertRange range_of(int64_t first, int64_t count, int64_t hidden, int64_t width) {
    return {drawn({count, 2 * width, hidden}, 1 / std::sqrt(hidden)), drawn({count, hidden, width}), first};
  }
  ExpertRange in_dtype(const ExpertRange& range) {
    return {typed(range.gate_and_up), typed(range.down), range.first};
  }
};

TEST_P(CudaExpertsTest, MatchesOnAnyRangeOfExperts) {
  // The third has experts with several groups, and the fourth more experts than a block has threads.
  for (const auto& [rows, per_token, experts, first, count, hidden, width] :
       {std::array{1, 8, 256, 0, 256, 64, 32},
        {11, 2, 4, 1, 2, 2048, 512},
        {100, 3, 5, 0, 5, 160, 96},
        {256, 8, 600, 290, 300, 32, 32},
        {70, 2, 4, 1, 3, 48, 20},
        {9, 5, 8, 7, 1, 37, 11},
        {5, 2, 4, 0, 4, 64, 20}}) {
    SCOPED_TRACE(formatted("{} rows, hidden {}, width {}", rows, hidden, width));
    const Tensor input = drawn({rows, hidden});
    const ExpertChoice choice = choice_of(rows, per_token, experts);
    const ExpertRange range = range_of(first, count, hidden, width);
    expect_close(own.run_experts.run(spaced(input), choice, in_dtype(range)),
                 ops::run_experts_reference(input, choice, range));
    EXPECT_EQ(launches(),
              (Symbols{"GroupChoices_int32", variant("ExpertsGateAndUp", hidden % 32 == 0, "tiled"),
                       variant("ExpertsDown", width % 32 == 0, "tiled"),
                       variant("SumChoices", hidden % 8 == 0, "bf16x8")}));
  }
}

TEST_P(CudaExpertsTest, ReadsOnlyTheChosenAndKeepsRowsApart) {
  const Tensor input = typed(drawn({32, 128}));
  const ExpertChoice choice = choice_of(32, 2, 3);
  const ExpertRange range = in_dtype(range_of(0, 5, 128, 64));
  range.gate_and_up.slice(0, 3).fill_(NAN);
  range.down.slice(0, 3).fill_(NAN);
  input[8].fill_(NAN);
  const Tensor together = own.run_experts.run(input, choice, range);
  EXPECT_EQ(streamed_bytes(),
            is_bf16() ? 3 * (byte_count(range.gate_and_up[0]) + byte_count(range.down[0])) : 0);
  for (const int64_t row : {0, 9, 31}) {
    const auto one = [&](const Tensor& rows) { return rows.narrow(0, row, 1); };
    EXPECT_TRUE(own.run_experts.run(one(input), {one(choice.experts), one(choice.weights)}, range)
                    .equal(one(together)));
  }
  EXPECT_FALSE(own.run_experts.run(input, choice, {range.gate_and_up, range.down, 3}).any().item<bool>());
}

INSTANTIATE_TEST_SUITE_P(BothDtypes, EmulatedCudaTest, emulated_dtypes());
INSTANTIATE_TEST_SUITE_P(BothDtypes, CudaKernelTest, emulated_dtypes());
INSTANTIATE_TEST_SUITE_P(BothDtypes, CudaAttentionTest, emulated_dtypes());
INSTANTIATE_TEST_SUITE_P(BothDtypes, CudaExpertsTest, emulated_dtypes());

}  // namespace
}  // namespace onefold::testing
