#include <numeric>

#include "checks/check.h"
#include "checks/kernel_trials.h"
#include "device/backend.h"
#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
#include "ops/rms_norm.h"

namespace onefold {
namespace {

constexpr double kNormEpsilon = 0.25;

// Sequences end inside a chunk and with one. Two branches share a parent, and one parent is shorter than a
// window.
struct Forks {
  Offsets on(at::Device device) const { return {lengths, device}; }
  int64_t tokens() const { return std::reduce(lengths.begin(), lengths.end()); }

  Shape lengths{70, 1, 66, 2, 5, 64};
  Shape parents{-1, 0, 0, -1, 3, -1};
};

int64_t some_channels(const KernelSizes& sizes) { return (2 * sizes.delta_key) + (3 * sizes.delta_value); }

}  // namespace

// With the windows of a prefill, and without.
double KernelTrials::convolve() {
  const Forks forks;
  const ConvLayout on_host(forks.on(at::kCPU), sizes_.conv_width, forks.parents);
  const ConvLayout layout(forks.on(backend().device()), sizes_.conv_width, forks.parents);
  const Tensor weight = draw({some_channels(sizes_), 1, sizes_.conv_width});
  double error = 0;
  for (const int64_t count : {layout.tokens, layout.sources.size(0)}) {
    const Tensor rows = draw({count, weight.size(0)});
    error = std::max(error, row_error(kernels_.convolve.run(strided(rows), on_device(weight), layout),
                                      ops::convolve_reference(rows, weight, on_host)));
  }
  return error;
}

double KernelTrials::conv_gradients() {
  const Forks forks;
  const Tensor weight = draw({some_channels(sizes_), 1, sizes_.conv_width});
  const Tensor input = draw({forks.tokens(), weight.size(0)});
  const Tensor gradient = draw(input.sizes().vec());
  return largest_row_error(
      kernels_.conv_gradients.run(strided(input), on_device(weight),
                                  {forks.on(backend().device()), sizes_.conv_width, forks.parents},
                                  on_device(gradient)),
      ops::conv_gradients_reference(input, weight, {forks.on(at::kCPU), sizes_.conv_width, forks.parents},
                                    gradient));
}

// Of two heads that share their keys, one remembers across chunks and the other soon forgets. First as in
// training, then as in a prefill.
double KernelTrials::delta_rule() {
  const auto inputs = [&](int64_t tokens) {
    const Tensor rates = to_tensor(std::vector<float>{-1.0F / 128, -2}, at::kCPU);
    return Tensors{draw({tokens, 1, sizes_.delta_key}), draw({tokens, 1, sizes_.delta_key}),
                   draw({tokens, 2, sizes_.delta_value}), draw({tokens, 2}).abs() * rates,
                   draw({tokens, 2}, 0.5).abs().clamp_max(1)};
  };
  const auto named = [](const Tensors& x) {
    return DeltaInputs{x[0], x[1], x[2], x[3].to(at::kFloat), x[4]};
  };
  const Forks forks;
  const ChunkLayout layout(forks.on(backend().device()), forks.parents);
  const double of_training =
      with_gradients([&](const Tensors& x) { return kernels_.delta_rule.run(named(x), layout, {}); },
                     [&](const Tensors& x) {
                       return ops::delta_rule_reference(named(x), forks.on(at::kCPU), forks.parents);
                     },
                     inputs(forks.tokens()));

  const c10::NoGradGuard no_graph;
  const Forks prefill{.lengths = {3, 65}};
  const Tensors x = inputs(prefill.tokens());
  const Tensor expected = draw({2, 2, sizes_.delta_key, sizes_.delta_value}, 0.2);
  const Tensor states = as_it_is(expected);
  const Tensor output =
      kernels_.delta_rule.run({strided(x[0]), strided(x[1]), strided(x[2]), as_it_is(x[3]), on_device(x[4])},
                              ChunkLayout(prefill.on(backend().device())), states);
  const Tensor wanted = ops::delta_rule_reference(named(x), prefill.on(at::kCPU), {}, expected);
  return std::max(of_training, largest_row_error({output, states.flatten(2)}, {wanted, expected.flatten(2)}));
}

double KernelTrials::gated_norm() {
  const Shape shape{5, 3, sizes_.delta_value};
  const Tensors x{draw(shape), draw(shape), draw({sizes_.delta_value})};
  return row_error(kernels_.gated_norm.run(on_device(x[0]), strided(x[1]), as_it_is(x[2]), kNormEpsilon),
                   ops::gated_rms_norm_reference(x[0], x[1], x[2], kNormEpsilon));
}

double KernelTrials::gated_norm_gradients() {
  const Shape shape{23, 3, sizes_.delta_value};
  const Tensors x{draw(shape), draw(shape), draw({sizes_.delta_value}), draw(shape)};
  return largest_row_error(kernels_.gated_norm_gradients.run(on_device(x[0]), strided(x[1]), as_it_is(x[2]),
                                                             kNormEpsilon, on_device(x[3])),
                           ops::gated_norm_gradients_reference(x[0], x[1], x[2], kNormEpsilon, x[3]));
}

}  // namespace onefold
