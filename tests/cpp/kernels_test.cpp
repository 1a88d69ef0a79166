// Every kernel of every backend that this machine has, against its reference in fp32 on the CPU.

#include <ATen/Parallel.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>

#include "backends/cuda/cuda_backend.h"
#include "checks/probe.h"
#include "checks/trial_job.h"
#include "device/guards.h"
#include "ops/adamw.h"
#include "ops/attention.h"
#include "ops/dropout.h"
#include "ops/grouped_linear.h"
#include "ops/product.h"
#include "ops/rms_norm.h"
#include "ops/router.h"
#include "ops/step.h"
#include "ops/swiglu.h"
#include "rollout/prefill_state.h"
#include "rollout/step_buffers.h"
#include "support.h"

namespace onefold::testing {
namespace {

constexpr int64_t kHeadSize = 24;

class KernelTest : public ::testing::WithParamInterface<BackendRequest>, public CpuTest {
 protected:
  KernelTest() : CpuTest(GetParam()) {}

  // bf16 keeps 8 bits.
  static double tolerance() { return backend().dtype() == at::kFloat ? 1e-5 : 2e-2; }
  static Tensor on_device(const Tensor& tensor) {
    return tensor.detach().to(backend().options(), false, /*copy=*/true);
  }
  // Values that the backend's dtype holds exactly.
  Tensor input(const Shape& shape) { return normal(shape).to(backend().dtype()).to(at::kFloat); }

  using Function = std::function<Tensor(const Tensors&)>;
  void expect_same_output_and_gradients(const Function& kernel, const Function& reference,
                                        const Tensors& inputs) {
    Tensors ours;
    for (const Tensor& tensor : inputs) ours.push_back(on_device(tensor.requires_grad_()).requires_grad_());
    const Tensor actual = kernel(ours);
    const Tensor expected = reference(inputs);
    EXPECT_LT(error_of(actual, expected), tolerance());
    const Tensor gradient = input(expected.sizes().vec());
    ops::backward(actual, on_device(gradient));
    ops::backward(expected, gradient);
    for (size_t i = 0; i < inputs.size(); ++i)
      EXPECT_LT(error_of(ours[i].grad(), inputs[i].grad()), tolerance()) << "input " << i;
  }
};

TEST_P(KernelTest, AttentionOnRaggedSequencesWithPrefixesAndWindows) {
  std::vector<std::pair<Shape, Shape>> cases{{{1, 511, 2, 513}, {1, 511, 600, 513}},
                                             {{1, 1, 1}, {5, 1, 700}}};
  for (int trial = 0; trial < 6; ++trial) {
    auto& [queries, keys] = cases.emplace_back();
    for (int64_t i = between(1, 20); i > 0; --i) {
      queries.push_back(between(1, trial % 2 == 0 ? 12 : 200));
      keys.push_back(queries.back() + (between(0, 1) * between(1, 40)));
    }
  }
  for (size_t i = 0; i < 2 * cases.size(); ++i) {
    const auto& [queries, keys] = cases[i / 2];
    const int64_t window = i % 2 == 0 ? 0 : std::array{97, 48, 1, 2, 5, 49, 9, 130}.at(i / 2);
    const AttentionLayout layout{{queries, backend().device()}, {keys, backend().device()}, window};
    const Shape key_shape{layout.keys.host.back(), 2, kHeadSize};
    expect_same_output_and_gradients(
        [&](const Tensors& x) { return ops::attention(x[0], x[1], x[2], layout); },
        [&](const Tensors& x) { return ops::attention_reference(x[0], x[1], x[2], layout); },
        {input({layout.queries.host.back(), 6, kHeadSize}), input(key_shape), input(key_shape)});
  }
}

TEST_P(KernelTest, PrefillAndDecodeReadOnlyTheirOwnSlots) {
  ModelSpec spec = ModelSpec::from_config(tiny_config(), "the test's config");
  for (LayerSpec& layer : spec.layers) layer.attention.head_size = kHeadSize;
  const int64_t block = backend().profile().kv_block_tokens;
  const KvCache cache(spec, /*tensor_ranks=*/1, {.blocks = 400, .block_tokens = block});
  const KvPages pages = cache.pages(spec.layers[1]);
  pages.keys.fill_(NAN);
  pages.values.fill_(NAN);

  const Shape lengths{1, block, block + 1, 511, 513, 2049};
  const auto free_blocks = random_permutation(400, RandomKey(1));
  auto next_block = free_blocks.begin();
  std::deque<Sequence> sequences;
  std::vector<Sequence*> rows;
  std::vector<const BlockTables*> tables;
  std::vector<Segment> segments;
  for (const int64_t length : lengths) {
    const auto end = next_block + ceil_div(length, block);
    rows.push_back(
        &sequences.emplace_back(Sequence{.trajectory = {.tokens = TokenIds(length)},
                                         .blocks = {BlockTable(std::exchange(next_block, end), end)}}));
    tables.push_back(&rows.back()->blocks);
    segments.push_back({rows.back()->trajectory.tokens});
  }
  const Batch whole(segments);
  const Tensor query = input({whole.size(), 6, kHeadSize});
  const Tensor key = input({whole.size(), 2, kHeadSize});
  const Tensor value = input({whole.size(), 2, kHeadSize});
  const Tensor expected = ops::attention_reference(query, key, value, whole.attention_layout());
  const Tensor no_turn = on_device(query.new_zeros({whole.size(), 1, 2}));
  const c10::NoGradGuard no_graph;
  EXPECT_LT(
      error_of(
          PrefillState(cache, whole, tables)
              .attend(spec.layers[1],
                      {on_device(query), on_device(key), on_device(value), {}, {}, no_turn + 1, no_turn}),
          expected),
      tolerance());

  const auto& kernel = backend().kernels().paged_decode;
  if (!kernel) return;
  StepInputs inputs(cache, std::ssize(rows), lengths.back());
  inputs.upload(rows, std::ssize(rows));
  const Tensor last_rows = to_tensor(lengths, at::kCPU).cumsum(0) - 1;
  EXPECT_LT(error_of(kernel.run(on_device(query.index_select(0, last_rows)), pages,
                                inputs.tensors(std::ssize(rows), {}).paged[0]),
                     expected.index_select(0, last_rows)),
            tolerance());
}

TEST_P(KernelTest, RmsNorm) {
  const auto& kernel = backend().kernels().rms_norm;
  const auto run = kernel ? kernel.run : ops::rms_norm_reference;
  const auto by_definition = [](const Tensors& x) {
    return x[0] / (x[0].pow(2).mean(-1, true) + 0.1).sqrt() * x[1];
  };
  for (const Shape& shape : {Shape{1, 7}, Shape{130, 576}, Shape{9, 5, 24}}) {
    expect_same_output_and_gradients([&](const Tensors& x) { return run(x[0], x[1], 0.1); }, by_definition,
                                     {input(shape), input({shape.back()})});
  }
}

TEST_P(KernelTest, ThinProductOfAnyShape) {
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t depth = between(1, 90);
    const Tensor x = input({depth, between(1, kThinRows)}).t();
    const Tensor weight = input({between(1, 130), depth});
    EXPECT_LT(error_of(ops::product(on_device(x), on_device(weight)), ops::product_reference(x, weight)),
              tolerance());
  }
}

TEST_P(KernelTest, LargeProductsAcrossBlockEdges) {
  for (const Shape& sides : {Shape{131, 49, 4500}, Shape{301, 610, 53},
                             Shape{between(129, 200), between(48, 99), between(48, 99)}}) {
    const Tensor x = input({sides[0], sides[1]});
    const Tensor weight = input({sides[2], sides[1]});
    const Tensor gradient = input({sides[0], sides[2] + 3}).narrow(1, 2, sides[2]);
    const Tensor sum = weight.to(backend().device(), at::kFloat, false, /*copy=*/true);
    ops::add_weight_gradient(sum, gradient.to(backend().options()), on_device(x));
    EXPECT_LT(error_of(sum, weight + gradient.t().mm(x)), tolerance());
    EXPECT_LT(error_of(ops::product(on_device(x), on_device(weight)), ops::product_reference(x, weight)),
              tolerance());
    EXPECT_LT(error_of(ops::multiply(on_device(gradient), on_device(weight)), gradient.mm(weight)),
              tolerance());
  }
}

// More threads than heads or than tiles of columns, so both are divided further.
TEST_P(KernelTest, ProductsAndAttentionOnManyThreads) {
  const int usual = at::get_num_threads();
  at::set_num_threads(13);
  const KernelSizes sizes{.head = kHeadSize, .hidden = 70, .experts = 1, .expert_width = 50};
  for (const std::string id : {"attention", "large-products", "grouped-products", "grouped-gradients"}) {
    if (std::ranges::count(kernels_in_use(backend().kernels(), sizes), id) == 0) continue;
    const Check check = probe_kernel(id, backend().kernels(), sizes, /*thorough=*/false);
    EXPECT_TRUE(check.passed() && check.error < 4 * tolerance()) << id << ' ' << check.outcome();
  }
  at::set_num_threads(usual);
}

TEST_P(KernelTest, DropoutDrawsTheSameMask) {
  const Tensor x = input({70, 333});
  const Tensor keys = (normal({70}) * 1e8).to(at::kInt);
  const Tensor actual = ops::dropout(on_device(x), keys.to(backend().device()), 0.3).cpu();
  const Tensor expected = ops::dropout_reference(x, keys, 0.3);
  EXPECT_TRUE((actual == 0).equal(expected == 0));
  EXPECT_LT(error_of(actual, expected), tolerance());
  const Tensor shard =
      ops::dropout(on_device(x.slice(1, 200)), keys.to(backend().device()), 0.3, /*first_feature=*/200);
  EXPECT_TRUE(shard.cpu().equal(actual.slice(1, 200)));
  EXPECT_NEAR((expected == 0).to(at::kFloat).mean().item<double>(), 0.3, 0.01);
}

TEST_P(KernelTest, GroupedProductsWithEmptyAndOddGroups) {
  const Tensor ends = to_tensor(std::vector<int32_t>{0, 3, 3, 140, 141, 141}, at::kCPU);
  const Tensor group_of_row = (at::arange(141).unsqueeze(1) >= ends).sum(1);
  const Tensor matrices = input({6, 16, 24}).requires_grad_();
  const ops::Weight weight{on_device(matrices), on_device(matrices).to(at::kFloat).zero_()};
  expect_same_output_and_gradients(
      [&](const Tensors& x) { return ops::grouped_linear(x[0], weight, ends.to(backend().device())); },
      [&](const Tensors& x) {
        return matrices.index_select(0, group_of_row).matmul(x[0].unsqueeze(2)).squeeze(2);
      },
      {input({141, 24})});
  EXPECT_LT(error_of(weight.gradient, matrices.grad()), tolerance());
  // LibTorch has a CPU version of the kernel that CUDA uses.
  const Tensor rows = input({141, 24});
  EXPECT_LT(error_of(at::_grouped_mm(rows, matrices.detach().mT(), ends),
                     (matrices.index_select(0, group_of_row) * rows.unsqueeze(1)).sum(2)),
            1e-5);
}

TEST_P(KernelTest, RouterLogits) {
  const Tensor weight = input({7, 50});
  const Tensor x = input({9, 50});
  EXPECT_LT(error_of(ops::router_logits(on_device(x), {on_device(weight)}),
                     ops::router_logits_reference(x, weight)),
            1e-5);
}

TEST_P(KernelTest, AdamW) {
  const auto copy = [](const Tensor& tensor) {
    return Tensors{tensor.to(backend().device(), at::kFloat, false, /*copy=*/true)};
  };
  AdamWTensors expected{{normal({9, 37})}, {}, {normal({9, 37})}, {normal({9, 37}).abs()}};
  AdamWTensors actual{
      copy(expected.weights[0]), {}, copy(expected.first_moments[0]), copy(expected.second_moments[0])};
  for (int64_t number = 1; number <= 3; ++number) {
    expected.gradients = {normal({9, 37})};
    actual.gradients = copy(expected.gradients[0]);
    const AdamWStep step{number,           /*lr=*/0.1,           /*beta1=*/0.8,         /*beta2=*/0.9,
                         /*epsilon=*/0.01, /*weight_decay=*/0.3, /*gradient_scale=*/0.4};
    ops::adamw(actual, step);
    ops::adamw_reference(expected, step);
  }
  EXPECT_LT(error_of(actual.weights[0], expected.weights[0]), 1e-6);
  EXPECT_LT(error_of(actual.second_moments[0], expected.second_moments[0]), 1e-6);
}

TEST_P(KernelTest, TheProbePassesRightKernelsAndFailsWrongOnes) {
  const KernelSizes sizes = kernel_sizes(trial_model(), /*samples=*/true);
  Kernels offered = backend().kernels();
  offered.swiglu = {"gate and up swapped",
                    [](const Tensor& x) { return ops::swiglu_reference(x.roll(x.size(1) / 2, 1)); }};
  offered.rotary = {"absent", [](const Tensor&, const Tensor&, const Tensor&) -> Tensor {
                      fail("no such op\nin this release\nException raised from somewhere");
                    }};
  offered.rms_norm = {"right", ops::rms_norm_reference};
  offered.add_norm = {"one value too many",
                      [](const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
                        const Tensor output = new_output(residual, residual.sizes());
                        output.as_strided({output.numel() + 1}, {1}).zero_();
                        return ops::add_norm_reference(residual, branch, norm);
                      }};

  std::map<std::string, std::string> failed;
  for (const Check& check : probe_kernels(offered, sizes, /*thorough=*/false)) {
    if (!check.passed()) failed[check.name] = check.outcome();
  }
  EXPECT_TRUE(failed["SwiGLU (gate and up swapped)"].starts_with("is wrong by"));
  EXPECT_EQ(failed["rotary (absent)"], "does not run: no such op in this release");
  EXPECT_EQ(failed["residual norm (one value too many)"], "does not run: it writes outside its tensors");
  EXPECT_EQ(failed.size(), 3);
}

TEST_P(KernelTest, ExpertsByGroupedProductsPassTheTrialOfTheirKernel) {
  const KernelSizes sizes = kernel_sizes(trial_model(), /*samples=*/true);
  const Check check = probe_kernel("expert-step", {.run_experts = {"no kernel", ops::run_experts}}, sizes,
                                   /*thorough=*/false);
  EXPECT_TRUE(check.passed()) << check.outcome();
}

TEST_P(KernelTest, EveryKernelPassesItsTrialAtOddSizes) {
  const KernelSizes sizes =
      kernel_sizes(ModelSpec::from_config(hybrid_config(), "the test's config"), /*samples=*/true);
  for (const Check& check : probe_kernels(backend().kernels(), sizes, /*thorough=*/false))
    EXPECT_TRUE(check.passed()) << check.name << ' ' << check.outcome();
}

std::vector<BackendRequest> backends_here() {
  std::vector<BackendRequest> requests{{"cpu", at::kFloat, {kHeadSize}}, {"cpu", at::kBFloat16, {kHeadSize}}};
  // Flash attention takes no fp32.
  if (cuda::device_count() > 0) requests.push_back({"cuda", at::kBFloat16, {kHeadSize}});
  return requests;
}

INSTANTIATE_TEST_SUITE_P(Backends, KernelTest, ::testing::ValuesIn(backends_here()), [](const auto& test) {
  return test.param.device + "_" + dtype_name(test.param.dtype.value_or(at::kFloat));
});

}  // namespace
}  // namespace onefold::testing
