#include <span>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include "base/error.h"
#include "base/random.h"
#include "checks/check.h"
#include "checks/kernel_trials.h"
#include "device/backend.h"
#include "ops/attention.h"
#include "ops/rms_norm.h"
#include "ops/rotary.h"
#include "ops/sample.h"
#include "ops/step.h"

namespace onefold {
namespace {

constexpr int64_t kStepRows = 5;
constexpr int64_t kStepKvHeads = 2;
constexpr int64_t kDeltaHeads = 2 * kStepKvHeads;
constexpr double kLargeEpsilon = 0.25;
constexpr int64_t kPoolSlots = 7;

template <typename T>
Tensor host_tensor(const std::vector<T>& values) {
  return to_tensor(values, at::kCPU);
}

// Out of order, with the first and the last of the pool among them.
Tensor some_slots() { return host_tensor<int32_t>({3, kPoolSlots - 1, 0, 4, 1}); }

// Plain, greedy, top-p, top-k and both.
DrawRules mixed_rules(const Tensor& keys) {
  return {keys,
          host_tensor<float>({1.4F, 1, 1, 0.8F, 1.25F}),
          host_tensor<float>({1, 1, 0.6F, 1, 0.8F}),
          host_tensor<int32_t>({0, 0, 0, 40, 20}),
          host_tensor<int32_t>({0, 1, 0, 0, 0}),
          {.greedy = true, .truncates = true}};
}

}  // namespace

Tensor KernelTrials::strided(const Tensor& tensor) {
  const Tensor wider = at::cat({tensor.flatten(1), at::full({tensor.size(0), 8}, NAN, at::kFloat)}, 1);
  return on_device(wider).narrow(1, 0, tensor[0].numel()).unflatten(1, tensor.sizes().slice(1));
}

DrawRules KernelTrials::copy_of(const DrawRules& rules) {
  return {as_it_is(rules.keys),   as_it_is(rules.inverse_temperature),
          as_it_is(rules.top_p),  as_it_is(rules.top_k),
          as_it_is(rules.greedy), rules.needs};
}

// With the keys in scattered blocks, and huge values in the unused slots.
double KernelTrials::paged_decode() {
  constexpr double kInUnusedSlots = 8192;
  const Shape lengths{1, 511, 512, 513, 2049};
  const int64_t block_tokens = backend().profile().kv_block_tokens;
  const int64_t width = ceil_div(lengths.back(), block_tokens) + 1;
  int64_t blocks = 1;
  for (const int64_t length : lengths) blocks += ceil_div(length, block_tokens);
  const Shape order = random_permutation(blocks, RandomKey(1));
  auto next_block = order.begin();
  std::vector<int32_t> tables(lengths.size() * width);
  Shape slots;
  for (size_t row = 0; row < lengths.size(); ++row) {
    for (int64_t position = 0; position < lengths[row]; ++position) {
      int32_t& block = tables[(row * width) + (position / block_tokens)];
      if (position % block_tokens == 0) block = static_cast<int32_t>(*next_block++);
      slots.push_back((block * block_tokens) + (position % block_tokens));
    }
  }
  const bool is_latent = sizes_.latent > 0;
  const int64_t kv_heads = is_latent ? 1 : kStepKvHeads;
  const auto pool_of = [&](const Tensor& tokens) {
    const Tensor pool =
        at::full({blocks * block_tokens, kv_heads, tokens.size(2)}, kInUnusedSlots, at::kFloat);
    return on_device(pool.index_copy_(0, host_tensor(slots), tokens)).unflatten(0, {blocks, block_tokens});
  };

  const Tensor key = draw({std::ssize(slots), kv_heads, is_latent ? 2 * sizes_.rotary_pairs : sizes_.head});
  const Tensor value = draw({std::ssize(slots), kv_heads, is_latent ? sizes_.latent : sizes_.head});
  const Tensor whole_key = is_latent ? at::cat({key, value}, 2) : key;
  // Attention that is spread evenly would give nearly the same with any scale.
  const Tensor query = draw({std::ssize(lengths), sizes_.heads_per_kv * kv_heads, whole_key.size(2)}, 2);
  const PagedRows rows{as_it_is(host_tensor(tables).view({-1, width})),
                       copy_on_device(host_tensor(lengths), at::kInt), lengths};
  return row_error(
      kernels_.paged_decode.run(on_device(query), {pool_of(key), pool_of(value), is_latent}, rows),
      ops::attention_reference(query, whole_key, value,
                               {{Shape(lengths.size(), 1), at::kCPU}, {lengths, at::kCPU}}));
}

// With no norm, a plain one and a zero-centered one.
double KernelTrials::store_keys() {
  const int64_t block_tokens = backend().profile().kv_block_tokens;
  const Tensor slots = some_slots() * (((2 * block_tokens) - 1) / (kPoolSlots - 1));
  const auto [cos, sin] = ops::rotary_angles(at::arange(kStepRows), draw({sizes_.rotary_pairs}), at::kFloat);
  const auto heads = [&](int64_t count) { return draw({kStepRows, count, sizes_.head}, 2); };
  const auto pool = [&] { return draw({2, block_tokens, kStepKvHeads, sizes_.head}); };
  double error = 0;
  for (const int kind : {0, 1, 2}) {
    const auto norm = [&] {
      return NormWeight{kind == 0 ? Tensor() : draw({sizes_.head}), kLargeEpsilon, kind == 2};
    };
    const auto moved = [&](const NormWeight& own) {
      return NormWeight{kind == 0 ? Tensor() : on_device(own.weight), own.epsilon, own.zero_centered};
    };
    const AttentionInputs x{heads(sizes_.heads_per_kv * kStepKvHeads),
                            heads(kStepKvHeads),
                            heads(kStepKvHeads),
                            norm(),
                            norm(),
                            cos,
                            sin};
    const KvPages expected{pool(), pool()};
    const KvPages pages{on_device(expected.keys), on_device(expected.values)};
    // A gate may follow each head's query.
    const Tensor query = strided(at::cat({x.query, x.query * NAN}, 2)).narrow(2, 0, sizes_.head);
    const Tensor output =
        kernels_.store_keys.run({query, strided(x.key), strided(x.value), moved(x.query_norm),
                                 moved(x.key_norm), on_device(cos), on_device(sin)},
                                pages, as_it_is(slots));
    error = std::max(error, row_error(output, ops::store_keys_reference(x, expected, slots)));
    error = std::max({error, row_error(pages.keys, expected.keys), row_error(pages.values, expected.values)});
  }
  return error;
}

double KernelTrials::add_norm() {
  double error = 0;
  for (const bool zero_centered : {false, true}) {
    const Tensors x{draw({kStepRows, sizes_.hidden}), draw({kStepRows, sizes_.hidden}),
                    draw({sizes_.hidden})};
    const Tensors actual = kernels_.add_norm.run(on_device(x[0]), on_device(x[1]),
                                                 {on_device(x[2]), kLargeEpsilon, zero_centered});
    const Tensors expected = ops::add_norm_reference(x[0], x[1], {x[2], kLargeEpsilon, zero_centered});
    error = std::max({error, row_error(actual[0], expected[0]), row_error(actual[1], expected[1])});
  }
  return error;
}

double KernelTrials::conv_step() {
  const int64_t channels = 3 * ((2 * sizes_.delta_key) + sizes_.delta_value);
  const Tensor input = draw({kStepRows, channels});
  const Tensor weight = draw({channels, 1, sizes_.conv_width});
  const Tensor expected = draw({kPoolSlots, sizes_.conv_width - 1, channels});
  const Tensor windows = on_device(expected);
  const Tensor output =
      kernels_.conv_step.run(strided(input), on_device(weight), windows, as_it_is(some_slots()));
  const double error = row_error(output, ops::conv_step_reference(input, weight, expected, some_slots()));
  return std::max(error, row_error(windows, expected));
}

DeltaProjections KernelTrials::draw_projections() {
  const Shape key_shape{kStepRows, kStepKvHeads, sizes_.delta_key};
  const Shape by_head{kStepRows, kDeltaHeads};
  return {draw(key_shape),        draw(key_shape), draw({kStepRows, kDeltaHeads, sizes_.delta_value}),
          draw(by_head),          draw(by_head),   draw({kDeltaHeads}),
          draw({kDeltaHeads}) - 1};
}

DeltaProjections KernelTrials::copy_of(const DeltaProjections& x) {
  return {strided(x.query),          strided(x.key),       strided(x.value),
          strided(x.beta_logit),     strided(x.time_step), as_it_is(x.time_step_bias),
          as_it_is(x.log_decay_rate)};
}

double KernelTrials::delta_step() {
  const DeltaProjections x = draw_projections();
  const Tensor expected = draw({kPoolSlots, kDeltaHeads, sizes_.delta_value, sizes_.delta_key}, 0.2);
  const Tensor states = as_it_is(expected);
  const Tensor output = kernels_.delta_step.run(copy_of(x), states, as_it_is(some_slots()));
  const double error = row_error(output, ops::delta_step_reference(x, expected, some_slots()));
  const Tensor updated = states.cpu().index_select(0, some_slots());
  if (updated.equal(updated.to(at::kBFloat16).to(at::kFloat))) fail("it rounds the state to bfloat16");
  return std::max(error, row_error(states.flatten(2), expected.flatten(2)));
}

// In a pool that is mostly in use and in one that is mostly idle. In its second step nothing is written.
double KernelTrials::scaled_delta_step() {
  double error = 0;
  for (const int64_t slots : {kPoolSlots, 3 * kPoolSlots}) {
    const Tensor expected = draw({slots, kDeltaHeads, sizes_.delta_value, sizes_.delta_key}, 0.2);
    const Tensor states = as_it_is(expected);
    const Tensor scales = as_it_is(expected.new_ones(expected.sizes().slice(0, 3)));
    for (const double shift : {0, -200, 0}) {
      const DeltaProjections x = draw_projections();
      x.beta_logit.add_(shift);
      const Tensor output =
          kernels_.scaled_delta_step.run(copy_of(x), states, scales, as_it_is(some_slots()));
      error = std::max(error, row_error(output, ops::delta_step_reference(x, expected, some_slots())));
    }
    error = std::max(error,
                     row_error((states.cpu() * scales.cpu().unsqueeze(3)).flatten(2), expected.flatten(2)));
  }
  return error;
}

double KernelTrials::choose_experts() {
  const Tensor input = draw({kStepRows, sizes_.hidden});
  const Tensor router =
      draw({sizes_.experts, sizes_.hidden}, 1 / std::sqrt(static_cast<double>(sizes_.hidden)));
  double error = 0;
  for (const bool normalizes : {false, true}) {
    const ExpertChoice actual = kernels_.choose_experts.run(on_device(input), on_device(router),
                                                            sizes_.experts_per_token, normalizes);
    const ExpertChoice expected =
        ops::choose_experts_reference(input, router, sizes_.experts_per_token, normalizes);
    error = std::max(error, actual.experts.cpu().equal(expected.experts)
                                ? row_error(actual.weights, expected.weights)
                                : 1);
  }
  return error;
}

// A vendor's op may give a row's experts in any order.
double KernelTrials::choose_by_sigmoid() {
  const Tensor logits = draw({kStepRows, sizes_.experts});
  const Tensor bias = draw({sizes_.experts}, 0.3);
  const SigmoidRule rule{sizes_.expert_groups, sizes_.kept_expert_groups, /*scale=*/2.5};
  const auto by_expert = [&](const ExpertChoice& choice) {
    return logits.new_zeros(logits.sizes())
        .scatter_(1, choice.experts.cpu().to(at::kLong), choice.weights.cpu());
  };
  double error = 0;
  for (const bool normalizes : {false, true}) {
    const int64_t count = sizes_.experts_per_token;
    error = std::max(
        error, row_error(by_expert(kernels_.choose_by_sigmoid.run(as_it_is(logits), as_it_is(bias), count,
                                                                  normalizes, rule)),
                         by_expert(ops::choose_by_sigmoid_reference(logits, bias, count, normalizes, rule))));
  }
  return error;
}

// Some experts of a few, so that rows choose outside the range too; and one alone.
double KernelTrials::run_experts() {
  constexpr int64_t kRows = 37;
  const int64_t per_token = sizes_.experts_per_token;
  const int64_t experts = per_token + 4;
  std::vector<int32_t> chosen;
  for (int64_t row = 0; row < kRows; ++row) {
    // Nobody chooses expert 2.
    const Shape order = random_permutation(experts - 1, RandomKey(row));
    for (const int64_t expert : std::span(order).first(per_token))
      chosen.push_back(static_cast<int32_t>(expert < 2 ? expert : expert + 1));
  }
  const ExpertChoice choice{host_tensor(chosen).view({kRows, per_token}), draw({kRows, per_token}).abs()};
  const Tensor input = draw({kRows, sizes_.hidden});
  const Tensors weights{
      draw({3, 2 * sizes_.expert_width, sizes_.hidden}, 1 / std::sqrt(static_cast<double>(sizes_.hidden))),
      draw({3, sizes_.hidden, sizes_.expert_width})};
  const Tensors copies{on_device(weights[0]), on_device(weights[1])};
  double error = 0;
  for (const int64_t count : {3, 1}) {
    const auto range = [&](const Tensors& of) {
      return ExpertRange{of[0].narrow(0, 0, count), of[1].narrow(0, 0, count), /*first=*/1, experts};
    };
    error = std::max(
        error,
        row_error(kernels_.run_experts.run(
                      on_device(input), {as_it_is(choice.experts), as_it_is(choice.weights)}, range(copies)),
                  ops::run_experts_reference(input, choice, range(weights))));
  }
  return error;
}

double KernelTrials::draw_tokens() {
  const Tensor logits = draw({kStepRows, sizes_.vocabulary}, 4);
  const DrawRules rules = mixed_rules(draw({kStepRows}, 1e8).to(at::kInt));
  // As two ranks would bring them.
  const int64_t parts = sizes_.vocabulary % 2 == 0 ? 2 : 1;
  const Tensor by_part = on_device(logits.unflatten(1, {parts, -1}).transpose(0, 1)).transpose(0, 1);
  const Tensor actual = kernels_.draw.run(by_part, copy_of(rules)).cpu();
  const Tensor expected = ops::draw_reference(logits, rules);
  if (!actual.select(1, ops::kDrawnToken).equal(expected.select(1, ops::kDrawnToken))) return 1;
  const auto cutoffs = [](const Tensor& drawn) { return drawn.slice(0, 2).slice(1, ops::kDrawnCutoff); };
  return std::max(
      row_error(actual.narrow(1, ops::kDrawnLogprob, 1), expected.narrow(1, ops::kDrawnLogprob, 1)),
      row_error(cutoffs(actual), cutoffs(expected)));
}

double KernelTrials::last_kept() {
  const Tensor scores = draw({kStepRows, sizes_.vocabulary}, 4);
  const DrawRules rules = mixed_rules(draw({kStepRows}).to(at::kInt));
  return row_error(kernels_.last_kept.run(as_it_is(scores), copy_of(rules)),
                   ops::last_kept_reference(scores, rules));
}

}  // namespace onefold
