#include "checks/kernel_trials.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "base/random.h"
#include "checks/check.h"
#include "device/backend.h"
#include "ops/adamw.h"
#include "ops/attention.h"
#include "ops/bit_sums.h"
#include "ops/choices.h"
#include "ops/dropout.h"
#include "ops/keyed_noise.h"
#include "ops/product.h"
#include "ops/rms_norm.h"
#include "ops/rotary.h"
#include "ops/router.h"
#include "ops/swiglu.h"
#include "ops/token_scores.h"

namespace onefold {
namespace {

constexpr int64_t kTokens = 37;
constexpr int64_t kKvHeads = 2;
// Attention that is spread evenly would give nearly the same with any scale.
constexpr double kQueryDeviation = 2;
constexpr int64_t kGroupedRows = 141;
constexpr int64_t kScoredRows = 7;
constexpr int64_t kVocabulary = 5003;
constexpr double kTemperature = 0.7;

// The first token and the last among them.
Tensor some_targets() { return (at::arange(kScoredRows) * (kVocabulary - 1)).div(kScoredRows - 1, "floor"); }

// With empty groups first, last and between.
Tensor group_ends(at::Device device) {
  return to_tensor(std::vector<int32_t>{0, 3, 3, kGroupedRows - 1, kGroupedRows, kGroupedRows}, device);
}

Tensor some_places(int64_t per_token) {
  return to_tensor(random_permutation(kTokens * per_token, RandomKey(1)), at::kCPU)
      .to(at::kInt)
      .view({kTokens, per_token});
}

Tensors by_group(const Tensor& rows) {
  const Shape ends = to_vector<int64_t>(group_ends(at::kCPU));
  return rows.tensor_split(at::IntArrayRef(ends).slice(0, ends.size() - 1));
}

}  // namespace

double KernelTrials::with_gradients(const Function& kernel, const Function& reference,
                                    const Tensors& inputs) {
  const c10::AutoGradMode with_graph(true);
  Tensors copies;
  for (const Tensor& input : inputs) copies.push_back(on_device(input.requires_grad_()).requires_grad_());
  const Tensor actual = kernel(copies);
  const Tensor expected = reference(inputs);
  double error = row_error(actual, expected);

  const Tensor gradient = draw(expected.sizes().vec());
  ops::backward(actual, copy_on_device(gradient, actual.scalar_type()));
  ops::backward(expected, gradient);
  for (size_t i = 0; i < inputs.size(); ++i)
    error = std::max(error, row_error(copies[i].grad(), inputs[i].grad()));
  return error;
}

// Kernels have been known to drop the mask beyond position 512, and one takes a mask of 2,048.
double KernelTrials::attention() {
  const Shape queries{1, 9, 600, 3, thorough_ ? 2100 : 5};
  const Shape keys{1, 511, 600, 513, thorough_ ? 2100 : 2049};
  AttentionLayout layout{{queries, backend().device()}, {keys, backend().device()}};
  const Shape key_shape{layout.keys.host.back(), kKvHeads, sizes_.head};
  const auto error = [&] {
    return with_gradients(
        [&](const Tensors& x) { return kernels_.attention.run(x[0], x[1], x[2], layout); },
        [&](const Tensors& x) { return ops::attention_reference(x[0], x[1], x[2], layout); },
        {draw({layout.queries.host.back(), 2 * kKvHeads, sizes_.head}, kQueryDeviation), draw(key_shape),
         draw(key_shape)});
  };
  double worst = error();
  if (sizes_.window == 0) return worst;
  // In the shorter window, one key too many or too few shows.
  for (const int64_t window : {5, 300}) {
    layout.window = window;
    worst = std::max(worst, error());
  }
  return worst;
}

double KernelTrials::image_attention() {
  const Offsets images({4, 600, 36, thorough_ ? 2100 : 8}, backend().device());
  const AttentionLayout layout{.queries = images, .keys = images, .is_causal = false};
  const Shape shape{images.host.back(), kKvHeads, sizes_.image_head};
  return with_gradients(
      [&](const Tensors& x) { return kernels_.image_attention.run(x[0], x[1], x[2], layout); },
      [&](const Tensors& x) { return ops::attention_reference(x[0], x[1], x[2], layout); },
      {draw(shape, kQueryDeviation), draw(shape), draw(shape)});
}

// Qwen3.5's norms are in fp32 whatever the model's dtype.
double KernelTrials::rms_norm() {
  constexpr double kEpsilon = 0.25;
  double error = 0;
  for (const Shape& shape : {Shape{kTokens, sizes_.hidden}, Shape{kTokens, 3, sizes_.head}}) {
    for (const DType dtype : {backend().dtype(), at::kFloat}) {
      error =
          std::max(error, with_gradients(
                              [&](const Tensors& x) {
                                return kernels_.rms_norm.run(x[0].to(dtype), x[1].to(dtype), kEpsilon);
                              },
                              [&](const Tensors& x) { return ops::rms_norm_reference(x[0], x[1], kEpsilon); },
                              {draw(shape), draw({shape.back()})}));
    }
  }
  return error;
}

double KernelTrials::swiglu() {
  return with_gradients([&](const Tensors& x) { return kernels_.swiglu.run(x[0]); },
                        [](const Tensors& x) { return ops::swiglu_reference(x[0]); },
                        {draw({kTokens, 2 * sizes_.hidden})});
}

// The backward pass is the same kernel, turning back.
double KernelTrials::rotary() {
  const Tensor input = draw({kTokens, 3, sizes_.head});
  const auto [cos, sin] = ops::rotary_angles(at::arange(kTokens), draw({sizes_.rotary_pairs}), at::kFloat);
  return row_error(kernels_.rotary.run(on_device(input), on_device(cos), on_device(sin)),
                   ops::rotary_reference(input, cos, sin));
}

double KernelTrials::router_logits() {
  return with_gradients([&](const Tensors& x) { return kernels_.router_logits.run(x[0], x[1]); },
                        [](const Tensors& x) { return ops::router_logits_reference(x[0], x[1]); },
                        {draw({kTokens, sizes_.hidden}), draw({sizes_.experts, sizes_.hidden})});
}

double KernelTrials::thin_product() {
  const Tensor input = draw({kTokens, sizes_.hidden});
  const Tensor weight = draw({131, sizes_.hidden});
  return row_error(kernels_.thin_product.run(on_device(input), on_device(weight)),
                   ops::product_reference(input, weight));
}

double KernelTrials::large_product() {
  const Tensor left = draw({301, sizes_.hidden});
  const Tensor right = draw({sizes_.hidden, 131});
  const Tensor start = draw({301, 131});
  const Tensor sum = on_device(start);
  kernels_.large_product.run(sum, on_device(left), on_device(right), /*accumulate=*/true);
  return row_error(sum, start + left.mm(right));
}

// LoRA's three kinds: to the rank, from it, and over the tokens.
double KernelTrials::narrow_product() {
  constexpr int64_t kRank = 11;
  const Tensor input = draw({kTokens, sizes_.hidden});
  const Tensor factor = draw({kRank, sizes_.hidden});
  const Tensor reduced = draw({kTokens, kRank});
  double error = 0;
  for (const auto& [left, right] : {std::pair{input, factor.t()}, {reduced, factor}, {reduced.t(), input}}) {
    const Tensor start = draw({left.size(0), right.size(1)});
    const Tensor sum = on_device(start);
    kernels_.narrow_product.run(sum, on_device(left), on_device(right), /*accumulate=*/true);
    error = std::max(error, row_error(sum, start + left.mm(right)));
  }
  return error;
}

// The forward pass transposes the matrices, and the backward pass does not.
double KernelTrials::grouped_product() {
  const Tensor ends = group_ends(backend().device());
  const Tensor weight = draw({ends.size(0), sizes_.expert_width, sizes_.hidden});
  double error = 0;
  for (const bool transposed : {true, false}) {
    const auto oriented = [&](const Tensor& matrices) { return transposed ? matrices.mT() : matrices; };
    const Tensor input = draw({kGroupedRows, oriented(weight).size(1)});
    Tensors products = by_group(input);
    for (int64_t group = 0; group < ends.size(0); ++group)
      products[group] = products[group].mm(oriented(weight[group]));
    error = std::max(
        error, row_error(kernels_.grouped_product.run(on_device(input), oriented(on_device(weight)), ends),
                         at::cat(products)));
  }
  return error;
}

double KernelTrials::grouped_gradient(const decltype(Kernels::grouped_weight_gradient)& kernel) {
  const Tensor gradient = draw({kGroupedRows, sizes_.expert_width});
  const Tensor input = draw({kGroupedRows, sizes_.hidden});
  const Tensors inputs = by_group(input);
  Tensors products = by_group(gradient);
  for (size_t group = 0; group < products.size(); ++group)
    products[group] = products[group].t().mm(inputs[group]);
  const Tensor start = draw({std::ssize(products), sizes_.expert_width, sizes_.hidden}, 4);
  const Tensor sums = as_it_is(start);
  kernel.run(sums, on_device(gradient), on_device(input), group_ends(backend().device()));
  return row_error(sums, start + at::stack(products));
}

// The gradient is a part of wider rows, as with LoRA.
double KernelTrials::weight_gradient() {
  const Tensor gradient = draw({kTokens, 24});
  const Tensor input = draw({kTokens, sizes_.hidden});
  const Tensor start = draw({24, sizes_.hidden}, 4);
  const Tensor sum = as_it_is(start);
  kernels_.weight_gradient.run(sum, strided(gradient), on_device(input));
  return row_error(sum, start + gradient.t().mm(input));
}

// With weights, and without.
double KernelTrials::sum_choices() {
  const Tensor places = some_places(sizes_.experts_per_token);
  const Tensor rows = draw({places.numel(), sizes_.hidden});
  const Tensor weights = draw(places.sizes().vec());
  const auto run = [&](const Tensor& factors) {
    return kernels_.sum_choices.run(on_device(rows), as_it_is(places), factors);
  };
  return std::max(row_error(run(as_it_is(weights)), ops::sum_choices_reference(rows, places, weights)),
                  row_error(run({}), ops::sum_choices_reference(rows, places, {})));
}

double KernelTrials::choice_gradients() {
  const Tensor places = some_places(sizes_.experts_per_token);
  const Tensor rows = draw({places.numel(), sizes_.hidden});
  const Tensor weights = draw(places.sizes().vec());
  const Tensor gradient = draw({kTokens, sizes_.hidden});
  return largest_row_error(kernels_.choice_gradients.run(on_device(rows), as_it_is(places), as_it_is(weights),
                                                         on_device(gradient)),
                           ops::choice_gradients_reference(rows, places, weights, gradient));
}

double KernelTrials::dropout() {
  const Tensor input = draw({kTokens, sizes_.hidden});
  const Tensor keys = draw({kTokens}, 1e8).to(at::kInt);
  return row_error(
      kernels_.dropout.run(on_device(input), keys.to(backend().device()), 0.3, /*first_feature=*/5),
      ops::dropout_reference(input, keys, 0.3, /*first_feature=*/5));
}

double KernelTrials::token_scores() {
  const Tensor logits = draw({kScoredRows, kVocabulary}, 4);
  const ops::TokenScorer expected(logits, some_targets(), {}, kTemperature, /*with_entropy=*/true);
  return row_error(
      kernels_.token_scores.run(on_device(logits), some_targets().to(backend().device()), kTemperature),
      at::stack({expected.scores().logprobs, expected.scores().entropy}));
}

double KernelTrials::logits_gradient() {
  const Tensor logits = draw({kScoredRows, kVocabulary}, 4);
  const Tensor gradients = draw({2, kScoredRows});
  ops::TokenScorer expected(logits, some_targets(), {}, kTemperature, /*with_entropy=*/true);
  const Tensor scores = at::stack({expected.scores().logprobs, expected.scores().entropy});
  const at::Device device = backend().device();
  return row_error(kernels_.logits_gradient.run(on_device(logits), some_targets().to(device), kTemperature,
                                                scores.to(device), gradients.to(device)),
                   std::move(expected).logits_gradient({.logprobs = gradients[0], .entropy = gradients[1]}));
}

// The share of the values that differ.
double KernelTrials::right_shift() {
  const Tensor bits = draw({1000}, 1e6).to(at::kInt) * 99'999'989 + at::arange(1000, at::kInt);
  Mean wrong;
  for (const uint32_t distance : {1, 15, 16}) {
    const Tensor actual = kernels_.right_shift.run(bits.to(backend().device()), distance).cpu();
    wrong.add((actual != ops::right_shift_reference(bits, distance)).to(at::kFloat).mean().item<double>());
  }
  return wrong.value();
}

double KernelTrials::bit_sums() {
  const Tensor bits = draw({3, 2, kTokens}).view(at::kInt);
  const Tensor weights = draw({2 * kTokens}).view(at::kLong);
  return kernels_.bit_sums.run(as_it_is(bits), as_it_is(weights))
                 .cpu()
                 .equal(ops::bit_sums_reference(bits, weights))
             ? 0
             : 1;
}

// Every setting is far enough from its usual value to show in the result.
double KernelTrials::adamw() {
  const Shape shape{9, kTokens};
  const AdamWStep step{.number = 3,
                       .lr = 0.5,
                       .beta1 = 0.8,
                       .beta2 = 0.9,
                       .epsilon = 0.1,
                       .weight_decay = 0.3,
                       .gradient_scale = 0.4};
  const AdamWTensors expected{{draw(shape)}, {draw(shape)}, {draw(shape)}, {draw(shape).abs()}};
  const auto copy = [&](const Tensors& one) { return Tensors{copy_on_device(one[0], at::kFloat)}; };
  const AdamWTensors actual{copy(expected.weights), copy(expected.gradients), copy(expected.first_moments),
                            copy(expected.second_moments)};
  kernels_.adamw.run(actual, step);
  ops::adamw_reference(expected, step);
  return std::max({row_error(actual.weights[0], expected.weights[0]),
                   row_error(actual.first_moments[0], expected.first_moments[0]),
                   row_error(actual.second_moments[0], expected.second_moments[0])});
}

}  // namespace onefold
